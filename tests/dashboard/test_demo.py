import re
import socket
from pathlib import Path

import httpx
from playwright.sync_api import expect

from tests.support.processes import fleetmeter, fleetmeter_daemon, free_port, is_listening


def test_it_prints_usage_and_leaves_the_users_own_things_alone(tmp_path):
    (tmp_path / "fleetmeter.toml").write_text("not even TOML")
    (temporary := tmp_path / "tmp").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        theirs = {"FLEETMETER_DATA": tmp_path / "books", "FLEETMETER_KAFKA": f"127.0.0.1:{port}", "TMPDIR": temporary}
        done = fleetmeter("demo", "--exit", "--proxy-port", port, "--api-port", port, cwd=tmp_path, env=theirs)

    stored, live, total = (
        int(re.search(pattern, done.stdout)[1].replace(",", ""))
        for pattern in (r"history: ([\d,]+) calls", r"Sent (\d+) live calls", r"Total: ([\d,]+) calls")
    )
    assert done.stdout.startswith("Simulated data")
    assert (total, done.stderr) == (stored + live, "")
    assert re.search(r"local/qwen3-coder on l4-1: first token .* decode \d+\.\d tok/s", done.stdout)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["fleetmeter.toml", "tmp"]


def test_every_page_has_something_to_say(tmp_path, new_tab):
    port = free_port()
    arguments = ("demo", "--api-port", port, "--proxy-port", free_port())
    with fleetmeter_daemon(*arguments, cwd=tmp_path, env={"TMPDIR": tmp_path}) as demo:
        demo.wait_for_output("Ctrl-C", timeout_s=300)
        dashboard = new_tab(f"http://127.0.0.1:{port}").open("overview")
        page = dashboard.page
        expect(page.locator("#banner")).to_contain_text("Simulated data")
        expect(dashboard.tile("Nodes up")).to_have_text("5 of 5")
        expect(dashboard.panel("Needs attention")).to_contain_text("northwind")
        for name, settings, charts in (
            ("overview", {}, 1),
            ("fleet", {}, 5),
            ("node", {"node": "l4-1"}, 5),
            ("cost", {}, 2),
            ("tenant", {"tenant": "acme"}, 1),
            ("limits", {}, 2),
            ("calls", {}, 0),
            ("pipeline", {}, 0),
            ("capacity", {}, 2),
        ):
            assert (name, dashboard.open(name, **settings).problems()) == (name, [])
            assert (name, page.locator(".state").all_inner_texts()) == (name, [])
            expect(page.locator(".frame svg")).to_have_count(charts)
            assert (name, dashboard.serious_faults()) == (name, [])

        verdicts = zip(
            *(page.locator(f".finding .spread {part}").all_inner_texts() for part in ("h3", ".badge")), strict=True
        )
        assert dict(verdicts) == {"l4-1": "Too small", "h200-2": "Busy", "h200-1": "Healthy", "a100-1": "Healthy"}
        flagged = [row["Node and model"] for row in dashboard.rows("Retries") if "Stopped" in row["Cache on retry"]]
        assert set(flagged) == {"a100-1 | gpt-oss-20b"}

        page.get_by_label("Agents").fill("20")
        page.get_by_label("Against a cloud model").fill("cloudco/atlas-large")
        with page.expect_response("**/v1/size?*") as asked:
            page.get_by_role("button", name="Work it out").click()
        [plan] = asked.value.json()["data"]
        expect(dashboard.tile("A month")).to_have_text(f"${float(plan['monthly_cost']):,.2f}")
        expect(dashboard.tile("On cloudco/atlas-large")).to_be_visible()
        page.close()

        def calls():
            return httpx.get(f"{dashboard.url}/v1/usage", timeout=60).json()["total"]["calls"]

        before = calls()
        demo.wait_until(lambda: calls() > before, "more live calls")
        data = Path(re.search(r"--data (\S+)", demo.output)[1])
        assert data.exists()
        assert demo.stop() == 0
        assert not data.exists()
        assert not is_listening(port)
        assert "Traceback" not in demo.output
