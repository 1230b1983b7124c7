import os
import pty
import signal
import socket
import subprocess

import httpx
import psutil
import pytest

from fleetmeter_producers.simulated import ServerProfile, SimulatedServer
from tests.support.processes import DEADLINE_S, FLEETMETER, free_port, is_listening, wait_until
from tests.support.proxies import CHAT, in_background
from tests.support.sites import Site, kafka_section


@pytest.fixture(scope="module")
def upstream_url():
    with in_background(SimulatedServer(ServerProfile())) as server:
        yield server.url


def chat(up):
    httpx.post(f"{up.proxy_url}/v1/chat/completions", json=CHAT | {"max_tokens": 2}, timeout=60).raise_for_status()


def children_of(up):
    return {child.cmdline()[5]: child for child in psutil.Process(up.pid).children()}


@pytest.mark.parametrize("on_kafka", [False, True], ids=["embedded", "kafka"])
def test_ctrl_c_stores_the_very_last_call(request, tmp_path, upstream_url, on_kafka):
    site = Site(tmp_path, kafka=kafka_section(request.getfixturevalue("kafka_broker")) if on_kafka else None)
    with site.up(upstream_url) as up:
        chat(up)
        up.wait_until(site.call_count)
        chat(up)
        children = children_of(up)
        assert up.stop() == 0
    assert site.call_count() == 2
    assert children.keys() == {"proxy", "api", "worker"}
    assert not any(child.is_running() for child in children.values())


def test_killed_children_come_back_and_none_outlives_a_killed_supervisor(site, upstream_url):
    with site.up(upstream_url) as up:
        for child in children_of(up).values():
            child.kill()
        for name in ("proxy", "api", "worker"):
            up.wait_for_output(f"{name}: was killed by signal 9; starting it again")
        up.wait_for_url(f"{up.proxy_url}/v1/models")
        up.wait_for_url(f"{up.api_url}/healthz")
        chat(up)
        up.wait_until(site.call_count)

        children = list(children_of(up).values())
        up.send(signal.SIGKILL)
        assert len(children) == 3
        wait_until(lambda: all(map(has_ended, children)), "the children to end")


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_taken_port_gives_one_line(site, upstream_url):
    proxy_port = free_port()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = site.refusal("up", "--upstream", upstream_url, "--proxy-port", proxy_port, "--api-port", port)
    assert f"127.0.0.1:{port}: Address already in use" in line
    assert not is_listening(proxy_port)


def test_an_unreachable_broker_gives_one_line(site, upstream_url):
    broker = f"127.0.0.1:{free_port()}"
    ports = ("--proxy-port", free_port(), "--api-port", free_port())
    for command in (("up", "--upstream", upstream_url, *ports), ("worker",)):
        line = site.refusal("--kafka", broker, *command)
        assert line == f"Error: Cannot reach Kafka at {broker}: connection refused."


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("[kafka]\nserver = 'a:1'", "unknown field `server`"),
        ("[kafka]\nservers = 'kafka'", "'kafka' is not a broker's address"),
        ("node = ", "line 1"),
        ("proxy.port = 0", "fixed ports"),
    ],
)
def test_a_wrong_config_gives_one_line(site, config, cause):
    (site.folder / "fleetmeter.toml").write_text(f"{config}\n")
    assert cause in site.refusal("up")


def test_an_address_beyond_loopback_needs_keys(site):
    assert "Will not listen on 0.0.0.0 without keys" in site.refusal(
        "up", "--host", "0.0.0.0", "--api-port", free_port()
    )


def test_up_says_what_it_found_and_outlives_a_sighup(site, upstream_url):
    ports = ("--proxy-port", free_port(), "--api-port", free_port())
    with site.start("up", "--upstream", upstream_url, "--slots", 9, *ports) as up:
        up.wait_for_output("Ready.")
        assert f"{upstream_url.removeprefix('http://')}: llama.cpp, 9 slots, serving sim" in up.output
        (site.folder / "fleetmeter.toml").write_text(f"[[upstream]]\nname = 'other'\nurl = '{upstream_url}'\n")
        up.send(signal.SIGHUP)
        for role in ("proxy", "api"):
            up.wait_for_output(f"{role}: Reloaded the settings.")
        up.wait_for_output("The settings' upstreams are not used, since --upstream is given.")
        assert up.stop() == 0


def test_the_sighup_of_a_closed_terminal_stops_a_process(site, upstream_url):
    terminal, programs_end = pty.openpty()
    command = [*FLEETMETER, "proxy", "--upstream", upstream_url, "--port", "0"]
    with subprocess.Popen(command, cwd=site.folder, stdin=programs_end, stdout=subprocess.PIPE, text=True) as proxy:
        try:
            next(line for line in proxy.stdout if line.startswith("The proxy is at"))
            os.close(terminal)
            # The kernel hangs a terminal up before it sends the signal.
            wait_until(lambda: not os.isatty(programs_end), "the hang-up")
            proxy.send_signal(signal.SIGHUP)
            assert proxy.wait(DEADLINE_S) == 0
        finally:
            proxy.kill()
            os.close(programs_end)
