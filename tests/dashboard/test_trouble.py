"""Real processes and servers fail, one after another, while a page is open."""

import contextlib
import subprocess

import httpx
from playwright.sync_api import expect

from tests.support.processes import fleetmeter_daemon, free_port
from tests.support.proxies import ScriptedServer, chat_reply, in_background, json_reply, proxy_process

NO_MONEY = json_reply({"error": {"code": "insufficient_quota", "message": "Top up."}}, status=429)
SETTINGS = """
node = "gpu-1"

[[upstream]]
name = "llama"
url = "{local}"
slots = 4

[[upstream]]
name = "empty"
url = "{empty}"
locality = "remote"
provider = "cloud"
credential = "empty"

[[upstream]]
name = "narrow"
url = "{narrow}"
locality = "remote"
provider = "cloud"
credential = "narrow"
slots = 2
"""


@contextlib.asynccontextmanager
async def answering(model, reply):
    """A server binds itself to the loop that runs when it is made, which must not be Playwright's."""
    async with ScriptedServer(models=(model,)) as server:
        server.reply = reply
        yield server


def test_from_the_first_call_to_a_dead_proxy(tmp_path, new_tab):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as local_stack:
        start = stack.enter_context
        urls = {
            "local": local_stack.enter_context(in_background(answering("a-local", chat_reply()))).url,
            "empty": start(in_background(answering("large", NO_MONEY))).url,
            "narrow": start(in_background(answering("mini", chat_reply()))).url,
        }
        (tmp_path / "fleetmeter.toml").write_text(SETTINGS.format(**urls))
        api = start(fleetmeter_daemon("api", "--port", port, cwd=tmp_path))
        worker = start(fleetmeter_daemon("worker", cwd=tmp_path))
        proxy = start(proxy_process(cwd=tmp_path))
        api.wait_for_url(f"{url}/v1/nodes")
        dashboard = new_tab(url).open("fleet")
        page, outages = dashboard.page, dashboard.page.locator("#outages")

        def chat(model):
            body = {"model": model, "messages": [{"role": "user", "content": "Hi"}]}
            httpx.post(f"{proxy.url}/v1/chat/completions", json=body, timeout=60)

        def comes_to_say(locator, text, meanwhile=lambda: None):
            def says():
                meanwhile()
                dashboard.refresh()
                page.wait_for_timeout(500)
                return any(text in said for said in locator.all_inner_texts())

            api.wait_until(says, f"the page to say {text!r}")

        # The call that the first screen offers works as it stands, and then the filters fill.
        first_call = dashboard.panel("Make the first call").locator("pre")
        comes_to_say(first_call, "a-local")
        subprocess.run(["sh", "-c", first_call.inner_text()], check=True, capture_output=True, timeout=60)
        comes_to_say(page.get_by_label("Tenant", exact=True), "acme")
        expect(first_call).to_be_hidden()

        chat("large")
        chat("mini")
        comes_to_say(dashboard.go_to("Limits").panel("Credentials"), "Out of money")
        standing = {row["Credential"]: (row["State"], row["Calls at once"]) for row in dashboard.rows("Credentials")}
        assert standing == {"empty": ("Out of money", "0 of 16"), "narrow": ("Set to 2 slots", "2 of 2")}

        worker.kill()
        local_stack.close()
        comes_to_say(outages, "Model server gpu-1/llama is down", meanwhile=lambda: chat("a-local"))
        expect(outages).to_contain_text("No worker is running", timeout=30_000)
        assert dashboard.go_to("Pipeline").tile("Pipeline").inner_text() == "Stopped"
        assert dashboard.serious_faults() == []
        assert dashboard.go_to("Fleet").tile("Nodes up").inner_text() == "0 of 1"
        assert "llama is down" in dashboard.column("Nodes and models", "Now")[0]

        # A selection holds the table still, and the page says so.
        table = dashboard.panel("Nodes and models")
        table.get_by_text("a-local").dblclick()
        proxy.kill()
        comes_to_say(page.locator(".tiles"), "1 silent")
        expect(table.get_by_text("Paused")).to_be_visible()
        expect(page.locator("#freshness")).to_contain_text("Paused")
        page.evaluate("getSelection().empty()")
        comes_to_say(table, "Silent")

        api.stop()
        start(fleetmeter_daemon("api", "--port", port, cwd=tmp_path)).wait_for_url(f"{url}/healthz")
        expect(dashboard.open("fleet").page.locator(".tiles")).to_contain_text("1 silent")
        expect(outages).to_contain_text("Proxy gpu-1:")
