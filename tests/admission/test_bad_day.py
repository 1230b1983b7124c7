"""Three replicas behind two proxies, under steady load, while things go wrong in turn."""

import asyncio
import itertools
import signal
import sys
from collections import Counter
from pathlib import Path

import aiohttp
import trustme
from msgspec.structs import replace

from fleetmeter_producers.proxy import health, service, upstreams
from tests.support.processes import Daemon, fleetmeter_daemon, free_port
from tests.support.proxies import CHAT, RunningProxy, begin, certificate, eventually, trusting


class Replica:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        folder.mkdir()
        (folder / "served").touch()

    async def start(self, stack):
        command = (sys.executable, "-m", "tests.admission.replica", self.port, self.folder)
        self.process = stack.enter_context(Daemon(*command, cwd=Path(__file__).parents[2]))
        await asyncio.to_thread(self.process.wait_for_port, self.port)

    def served(self):
        """The output tokens of each call, which no two calls have in common."""
        return [int(line) for line in (self.folder / "served").read_text().split()]

    async def serves_more(self):
        before = len(self.served())
        await eventually(lambda: len(self.served()) > before + 5)


async def test_no_call_fails_and_the_ledger_equals_the_servers_counts(fleet, tmp_path, monkeypatch):
    monkeypatch.setattr(service, "HEARTBEAT_S", 0.05)
    monkeypatch.setattr(health, "REST_FIRST_S", 0.1)
    monkeypatch.setattr(upstreams, "DISCOVERY_TIMEOUT_S", 1)
    monkeypatch.setattr(upstreams, "ASK_AGAIN_S", upstreams.ASK_AGAIN_S | {"silent": 0.1, "down": 0.1})
    victim, neighbour, far = replicas = [Replica(tmp_path / f"replica-{number}") for number in range(3)]
    await asyncio.gather(*(replica.start(fleet) for replica in replicas))
    first = await fleet.add_proxy(victim.url, neighbour.url)
    second = await fleet.add_proxy(far.url, proxy={"shutdown_grace_s": 60, "shutdown_notice_s": 1})
    in_rotation, numbers, answers, stop = [first, second], itertools.count(1), Counter(), asyncio.Event()

    async def client():
        while not stop.is_set():
            number = next(numbers)
            body = CHAT | {"max_tokens": number, "stream": number % 3 == 0}
            async with await begin(fleet.http, in_rotation[number % len(in_rotation)], body) as reply:
                answers[reply.status, b"Done." in await reply.read()] += 1

    async def load_balancer():
        while (await fleet.http.get(second.url + "/readyz")).status == 200:
            await asyncio.sleep(0.05)
        in_rotation.remove(second)

    async def recovers_from(state):
        await eventually(lambda: first.upstreams.servers["upstream-1"].health.state in state)
        await neighbour.serves_more()

    tasks = [asyncio.create_task(load_balancer()), *(asyncio.create_task(client()) for _ in range(12))]
    await victim.serves_more()
    victim.process.kill()
    await recovers_from(["down"])
    await victim.start(fleet)
    await victim.serves_more()

    victim.process.send(signal.SIGSTOP)
    await recovers_from(["down"])
    await eventually(lambda: not first.upstreams.servers["upstream-1"].has_calls)
    victim.process.send(signal.SIGCONT)
    await victim.serves_more()

    (victim.folder / "sick").touch()
    await recovers_from(["resting"])
    (victim.folder / "sick").unlink()
    await victim.serves_more()

    await first.reload(
        replace(first.settings, upstream=tuple(replace(each, slots=2) for each in first.settings.upstream))
    )
    await far.serves_more()
    await fleet.stop_proxy(second)
    await victim.serves_more()
    stop.set()
    await asyncio.gather(*tasks)

    assert list(answers) == [(200, True)]
    fleet.book()
    billed = fleet.books.rows("SELECT output_tokens FROM calls WHERE sent_at IS NOT NULL ORDER BY 1")
    assert [tokens for (tokens,) in billed] == list(range(1, answers.total() + 1))
    served = Counter(tokens for replica in replicas for tokens in replica.served())
    failed = dict(fleet.books.rows("SELECT status, count(*) FROM calls WHERE outcome = 'error' GROUP BY 1"))
    assert (set(served), set(failed)) == (set(range(1, answers.total() + 1)), {500, 502, 504})
    # A server may finish a call as it is killed, or as it thaws. That attempt is on record, and is not billed.
    assert served.total() - len(served) <= failed[502] + failed[504]
    assert [row["node"] for row in await fleet.get("/v1/nodes")] == ["node-1"]


async def test_tls_to_the_api_and_between_proxies(tmp_path, server):
    authority, port = trustme.CA(), free_port()
    tls, url = certificate(tmp_path, authority), f"https://127.0.0.1:{port}"
    (tmp_path / "fleetmeter.toml").write_text('[api]\ncert_file = "cert.pem"\nkey_file = "key.pem"\n')
    edge = {"ca_file": str(tmp_path / "ca.pem")}
    with fleetmeter_daemon("api", "--port", port, cwd=tmp_path) as api:
        await asyncio.to_thread(api.wait_for_output, url)
        async with (
            RunningProxy(tmp_path / "fleetmeter-data", server.url, proxy=tls, edge=edge) as beside_the_api,
            RunningProxy(tmp_path / "entry", node="entry", proxy=tls, edge=edge | {"url": url}) as entry,
            aiohttp.ClientSession() as http,
        ):
            await eventually(lambda: entry.admission.peers.deployments)
            assert (await begin(http, entry, ssl=trusting(authority))).status == 200
            certificate(tmp_path, renewed := trustme.CA())
            api.send(signal.SIGHUP)
            await asyncio.to_thread(api.wait_for_output, "Reloaded")
            assert (await http.get(url + "/v1/nodes", ssl=trusting(renewed))).status == 200
    assert len(beside_the_api.calls()) == 1
