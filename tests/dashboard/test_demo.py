import re
import socket
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.processes import answers, fleetmeter_daemon


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """Started among a user's own settings, data folder, Kafka and ports. `.ci/run` tries `--exit`, from a wheel."""
    folder = tmp_path_factory.mktemp("demo")
    (folder / "fleetmeter.toml").write_text("not even TOML")
    (temporary := folder / "tmp").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        theirs = {"FLEETMETER_DATA": folder / "books", "FLEETMETER_KAFKA": f"127.0.0.1:{port}", "TMPDIR": temporary}
        with fleetmeter_daemon("demo", "--proxy-port", port, "--api-port", port, cwd=folder, env=theirs) as demo:
            demo.wait_for_output("Ctrl-C", timeout_s=300)
            yield demo
            url = dashboard_of(demo)
            assert Path(re.search(r"--data (\S+)", demo.output)[1]).is_relative_to(temporary)
            assert demo.stop() == 0
    assert not answers(url)
    assert "Traceback" not in demo.output
    assert sorted(path.name for path in folder.rglob("*")) == ["fleetmeter.toml", "tmp"]


def dashboard_of(demo):
    return re.search(r"Dashboard +(\S+)", demo.output)[1]


def test_it_prints_usage_and_keeps_calling(demo):
    stored, live, total = (
        int(re.search(pattern, demo.output)[1].replace(",", ""))
        for pattern in (r"history: ([\d,]+) calls", r"Sent (\d+) live calls", r"Total: ([\d,]+) calls")
    )
    assert demo.output.startswith("Simulated data")
    assert total == stored + live
    assert re.search(r"local/qwen3-coder on l4-1: first token .* decode \d+\.\d tok/s", demo.output)
    usage = f"{dashboard_of(demo)}/v1/usage"
    demo.wait_until(lambda: httpx.get(usage, timeout=60).json()["total"]["calls"] > total, "more live calls")


def test_every_page_has_something_to_say(demo, new_tab):
    dashboard = new_tab(dashboard_of(demo)).open("overview")
    page = dashboard.page
    expect(page.locator("#banner")).to_contain_text("Simulated data")
    expect(dashboard.tile("Nodes up")).to_have_text("5 of 5")
    expect(dashboard.panel("Needs attention")).to_contain_text("northwind")
    # Each troubled node is named once. Whether that is by an alert depends on the time of day.
    first_screen = page.locator("#panels").inner_text()
    assert "h200-2" in first_screen and first_screen.count("Choose a smaller model") == 1
    roles = httpx.get(f"{dashboard.url}/v1/roles").json()["data"]
    assert [role["name"].partition(":")[0] for role in roles if role["role"] == "proxy"] == ["gateway"]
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
