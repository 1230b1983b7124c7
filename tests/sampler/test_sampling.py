"""From a driver, an exporter or a server, through the spool, to the views."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec
import pytest

from fleetmeter_core.settings import Settings
from fleetmeter_producers.sampler import sampling
from fleetmeter_producers.sampler.sources import node_of_own_cards, sources
from fleetmeter_streams.embedded import drain
from fleetmeter_transport.spool import spool_partitions
from tests.support.books import Books
from tests.support.nvml import Card, driver, no_driver
from tests.support.processes import wait_until


def vllm(asked):
    return f"""# TYPE vllm:num_preemptions_total counter
vllm:num_requests_running{{engine="0",model_name="llama"}} 30.0
vllm:num_requests_running{{engine="1",model_name="llama"}} 10.0
vllm:num_requests_waiting{{engine="0",model_name="llama"}} 7.0
vllm:num_requests_waiting_by_reason{{engine="0",model_name="llama",reason="capacity"}} 99.0
vllm:kv_cache_usage_perc{{engine="0",model_name="llama"}} 0.97
vllm:kv_cache_usage_perc{{engine="1",model_name="llama"}} NaN
vllm:num_requests_running{{broken
vllm:num_preemptions_total{{engine="0",model_name="llama"}} {1000 + 2 * asked}
vllm:cache_config_info{{block_size="16",engine="0",num_gpu_blocks="1000"}} 1.0
vllm:cache_config_info{{block_size="16",engine="1",num_gpu_blocks="1000"}} 1.0
"""


def sglang(asked):
    figures = {"num_running_reqs": 40, "num_queue_reqs": 7, "token_usage": 0.97, "max_total_num_tokens": 32_000}
    figures |= {"num_retracted_requests_total": 2 * (asked - 1)} if asked > 1 else {}
    return "".join(
        f'sglang:{name}{{model_name="llama",tp_rank="{rank}"}} {value}\n'
        for name, value in figures.items()
        for rank in (0, 1)
    )


def dcgm(asked):
    figures = {"GPU_UTIL": 80, "POWER_USAGE": 400, "TOTAL_ENERGY_CONSUMPTION": 10**12 + 40_000 * asked}
    figures |= {"FB_USED": 1024, "FB_FREE": 2048, "FB_RESERVED": 1024, "CLOCKS_EVENT_REASONS": 32}
    return "".join(
        f'DCGM_FI_DEV_{name}{{gpu="0",UUID="GPU-d",modelName="NVIDIA L4",Hostname="h",pod="{pod}"}} {value}\n'
        for name, value in figures.items()
        for pod in "ab"
    )


@contextlib.contextmanager
def endpoint(text_of, status=200, **headers):
    """It keeps each request's path and key in `asked`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append((self.path, self.headers["authorization"]))
            text = text_of(len(server.asked))
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def books_of(folder, *upstreams, **sampler):
    listed = [{"name": f"server-{index}", **upstream} for index, upstream in enumerate(upstreams)]
    return Books(folder, node="gpu-1", upstream=listed, sampler={"interval_s": 0.1, **sampler})


def sample(books, until):
    with sampling(lambda: books.settings):
        wait_until(until, "enough readings")
    drain(books.step, lambda: spool_partitions(books.settings.spool_dir))
    assert books.rejects() == []


def test_the_cards_energy_is_that_of_their_counters_or_else_of_their_power(tmp_path):
    new = Card("GPU-new", percent=90, watts=500, reasons=0x4)
    old = Card("GPU-old", percent=50, reasons=0x20, lacks=("GetTotalEnergyConsumption", "GetCurrentClocksEventReasons"))
    with driver(new, Card(lacks=("GetUUID",)), old), endpoint(str, 404) as server:
        books = books_of(tmp_path, {"url": server.url})
        sample(books, lambda: len(new.counted) > 4)
    [(_, joules, _), (_, old_joules, old_seconds)] = books.rows(
        "SELECT gpu, sum(energy_joules), sum(epoch(ended_at - started_at)) FROM gpu_samples GROUP BY 1 ORDER BY 1"
    )
    assert (joules, old_joules) == pytest.approx((new.counted[-1] - new.counted[0], 70 * old_seconds), abs=0.02)
    card = ("NVIDIA H100 80GB HBM3", "nvml")
    steady = (60 * 2**30, 80 * 2**30)
    assert books.rows(
        "SELECT DISTINCT * EXCLUDE (started_at, ended_at, energy_joules) FROM gpu_samples ORDER BY 2"
    ) == [
        ("gpu-1", "GPU-new", *card, 0.9, *steady, 500, 500, 700, 61, "power_cap", 0, 1),
        ("gpu-1", "GPU-old", *card, 0.5, *steady, 70, 500, 700, 61, "thermal", 1, 0),
    ]


def test_a_named_exporter_is_read_in_place_of_the_driver(tmp_path):
    with driver(Card()), endpoint(dcgm) as exporter, endpoint(str, 404) as server:
        books = books_of(tmp_path, {"url": server.url, "node": "big"}, dcgm=[{"url": f"{exporter.url}/metrics"}])
        sample(books, lambda: len(exporter.asked) > 3)
    columns = "node, hardware, utilization, memory_used_bytes, memory_total_bytes, power_watts, throttle_reasons"
    assert books.rows(f"SELECT {columns}, sum(energy_joules) FROM gpu_samples GROUP BY ALL") == [
        ("big", "NVIDIA L4", 0.8, 2**30, 2**32, 400, "thermal", pytest.approx(40 * (len(exporter.asked) - 1)))
    ]


@pytest.mark.parametrize("metrics", [vllm, sglang])
def test_a_servers_load_and_kv_cache_are_read_with_its_key(tmp_path, monkeypatch, metrics):
    monkeypatch.setenv("SERVER_KEY", "secret")
    with no_driver(), endpoint(metrics) as server:
        books = books_of(tmp_path, {"url": f"{server.url}/v1", "api_key_env": "SERVER_KEY"})
        sample(books, lambda: len(server.asked) > 3)
    assert set(server.asked) == {("/metrics", "Bearer secret")}
    assert books.rows(
        "SELECT * EXCLUDE (started_at, ended_at, preemptions), sum(preemptions) FROM server_samples GROUP BY ALL"
    ) == [("gpu-1", "server-0", "llama", 40, 7, 0.97, 32_000, 2 * (len(server.asked) - 1))]


def test_with_nothing_to_read_it_is_silent_and_asks_no_provider_and_no_other_address(tmp_path, caplog):
    with no_driver(), endpoint(vllm) as elsewhere, endpoint(str, 302, location=elsewhere.url) as server:
        books = books_of(tmp_path, {"url": server.url}, {"url": elsewhere.url, "locality": "remote"})
        sample(books, lambda: len(server.asked) > 1)
    assert (elsewhere.asked, caplog.messages, books.settings.spool_dir.exists()) == ([], [], False)


def test_an_exporter_that_gives_nothing_is_named_once(tmp_path, caplog):
    with endpoint(str) as exporter:
        sample(books_of(tmp_path, dcgm=[{"url": exporter.url}]), lambda: len(exporter.asked) > 2)
    assert [exporter.url in message for message in caplog.messages] == [True]


def test_a_frozen_server_holds_up_neither_the_cards_nor_the_end(tmp_path):
    card, thawed = Card(percent=90), threading.Event()
    with driver(card), endpoint(lambda asked: str(thawed.wait())) as server:
        books = books_of(tmp_path, {"url": server.url})
        sample(books, lambda: len(card.counted) > 3 and server.asked)
        thawed.set()
    assert books.value("SELECT count(*) FROM gpu_samples") >= 2


def test_reloaded_settings_take_effect(tmp_path):
    with no_driver(), endpoint(vllm) as first, endpoint(vllm) as second:
        settings = books_of(tmp_path, {"url": first.url}).settings
        with sampling(lambda: settings):
            wait_until(lambda: first.asked, "the first server's reading")
            settings = books_of(tmp_path, {"url": second.url}).settings
            wait_until(lambda: second.asked, "the second server's reading")
            asked = len(first.asked)
            wait_until(lambda: len(second.asked) > 3, "more readings")
    assert len(first.asked) == asked


@pytest.mark.parametrize(
    ("upstreams", "node"),
    [
        pytest.param([{"url": "http://here"}], "proxy", id="a server on this machine"),
        pytest.param([{"url": "http://here", "node": "big"}], "big", id="under another name"),
        pytest.param([{"url": "http://there"}], None, id="a server on another machine"),
        pytest.param([{"url": "http://there", "node": "proxy"}], "proxy", id="a container on this node"),
        pytest.param([{"url": "http://here", "node": name} for name in "ab"], None, id="tunnels to two nodes"),
        pytest.param([{"url": "http://here", "locality": "remote"}], None, id="only a provider"),
    ],
)
def test_the_machines_cards_belong_to_the_node_whose_calls_run_on_it(upstreams, node):
    listed = [{"name": str(index), **upstream} for index, upstream in enumerate(upstreams)]
    assert node_of_own_cards(msgspec.convert({"node": "proxy", "upstream": listed}, Settings), "here".__eq__) == node


def test_it_can_be_turned_off_and_a_bad_url_is_refused():
    listed = {"upstream": [{"name": "a", "url": "http://127.0.0.1:1"}]}
    assert len(sources(msgspec.convert(listed, Settings))) == 2
    assert sources(msgspec.convert(listed | {"sampler": {"enabled": False}}, Settings)) == []
    with pytest.raises(msgspec.ValidationError, match="DCGM exporter's url"):
        msgspec.convert({"sampler": {"dcgm": [{"url": "gpu-1:9400"}]}}, Settings)
