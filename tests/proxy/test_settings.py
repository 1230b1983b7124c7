import socket

import msgspec
import pytest

from fleetmeter_core.addresses import locality_of
from tests.support.processes import fleetmeter
from tests.support.proxies import proxy_settings

LOCAL = "localhost 127.9.0.1 10.1.2.3 172.16.0.1 172.31.255.255 192.168.1.1 100.64.0.1 ::1 fd00::1 ::ffff:10.0.0.1"
LOCAL += " box.local BOX.Local. gpu.corp.internal gpu-1"
REMOTE = (
    "api.openai.com 172.15.0.1 172.32.0.1 100.128.0.1 192.169.0.1 2001:db8::1 local.example.com 10.0.0.1.example.com"
)


@pytest.mark.parametrize(("hosts", "locality"), [(LOCAL, "local"), (REMOTE, "remote")])
def test_the_address_says_local_or_remote(hosts, locality):
    assert {host: locality_of(host) for host in hosts.split()} == dict.fromkeys(hosts.split(), locality)


def test_the_provider_is_local_or_the_upstreams_name():
    upstreams = (
        "http://[::1]:8080",
        "https://example.com/v1",
        {"url": "https://example.com", "locality": "local", "node": "b"},
    )
    assert [each.provider_name for each in proxy_settings("data", *upstreams).upstream] == [
        "local",
        "upstream-2",
        "local",
    ]


@pytest.mark.parametrize(
    ("upstreams", "cause"),
    [
        (["127.0.0.1:8080"], "write it like http://"),
        (["http://127.0.0.1:port"], "Port could not be cast"),
        (["http://me:secret@gpu-1"], "^an upstream's url cannot hold a password or a query; name its key"),
        ([{"url": "http://gpu-1", "slots": 0}], "slots"),
        (["http://gpu-1", "http://gpu-2"], r"several hosts \(gpu-1, gpu-2\)"),
        ([{"name": "a", "url": "http://gpu-1"}] * 2, "two upstreams are named 'a'"),
    ],
)
def test_a_wrong_upstream_is_named(upstreams, cause):
    with pytest.raises(msgspec.ValidationError, match=cause):
        proxy_settings("data", *upstreams)


def test_two_servers_on_this_machine_need_no_nodes():
    assert len(proxy_settings("data", "http://localhost:1", "http://127.0.0.1:2").upstream) == 2


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("", "has no model server"),
        ('upstream = [{{name = "a", url = "http://127.0.0.1:{port}"}}]', "Address already in use"),
        ('upstream = [{{name = "a", url = "http://127.0.0.1:{port}", api_key_env = "NO_SUCH_KEY"}}]', "NO_SUCH_KEY is"),
    ],
)
def test_a_proxy_that_cannot_start_says_why_in_one_line(config, cause, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        (tmp_path / "fleetmeter.toml").write_text(config.format(port=port))
        done = fleetmeter("proxy", "--port", port, cwd=tmp_path, check=False)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and cause in line
