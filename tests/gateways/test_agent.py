import threading

from fleetmeter.runtime.agent import run_agent
from fleetmeter_core.errors import FleetmeterError
from tests.gateways.senders import Intake
from tests.sampler.test_sampling import endpoint, vllm
from tests.support.nvml import Card, driver
from tests.support.processes import free_port
from tests.support.sites import Site


def test_it_samples_the_cards_with_no_server_named_and_outlasts_the_api(tmp_path, monkeypatch):
    monkeypatch.setattr("fleetmeter.runtime.agent._SEND_INTERVAL_S", 0.05)
    intake, stop, tries = Intake(tmp_path, sampler={"interval_s": 0.1}), threading.Event(), []

    def send(lines):
        tries.append(lines)
        if len(tries) == 1:
            raise FleetmeterError("The API did not answer.")
        intake.post("/v1/events", lines)
        stop.set()

    with driver(Card("GPU-a", percent=90)):
        run_agent(intake.settings, stop, send)
    assert tries[1].startswith(tries[0])
    assert intake.drained().rows("SELECT DISTINCT node, gpu, utilization FROM gpu_samples") == [("api-1", "GPU-a", 0.9)]


def test_the_command_sends_a_servers_metrics_to_an_api(tmp_path):
    books, node, port = Site(tmp_path / "books"), Site(tmp_path / "node", sampler={"interval_s": 0.2}), free_port()
    with books.start("up", "--api-port", port) as up, endpoint(vllm) as server:
        up.wait_for_output("Ready.")
        with node.start(
            "agent", "--node", "gpu-7", "--upstream", server.url, "--api", f"http://127.0.0.1:{port}"
        ) as agent:
            rows = agent.wait_until(
                lambda: books.rows("SELECT DISTINCT node, running_calls FROM server_samples"), "a sample"
            )
            assert agent.stop() == 0
    assert rows == [{"node": "gpu-7", "running_calls": 40}]
    assert not node.data_dir.exists()
