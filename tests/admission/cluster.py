"""A fleet of real processes on Kafka, in front of a mock provider that allows only so many calls at once."""

import asyncio
import contextlib
import random
import time
from bisect import bisect_right
from collections import Counter
from datetime import datetime

import aiohttp

from tests.support.processes import fleetmeter_daemon, free_port
from tests.support.proxies import CHAT, ScriptedServer, chat_reply, json_reply


class Provider(ScriptedServer):
    def __init__(self, calls_max, call_s):
        super().__init__()
        # When each call came, and how many were in flight before it.
        self.starts = []
        self._served = self.refused = 0
        self._calls_max, self.call_s = calls_max, call_s

    async def _play(self, request, received, reply):
        self.starts.append((time.time(), self.in_flight - 1))
        if self._served >= self._calls_max:
            self.refused += 1
            return await super()._play(
                request, received, json_reply({"error": {"code": "rate_limit_exceeded"}}, status=429)
            )
        self._served += 1
        try:
            await asyncio.sleep(self.call_s)
        finally:
            self._served -= 1
        return await super()._play(request, received, chat_reply())


class Cluster(contextlib.AsyncExitStack):
    """An API, a worker and three proxies. `settings` is TOML for all of them. With no broker, nothing is booked."""

    def __init__(self, folder, broker, provider, settings=""):
        super().__init__()
        self.folder = folder
        self._api_port, self._proxy_ports = free_port(), [free_port() for _ in range(3)]
        self.api = f"http://127.0.0.1:{self._api_port}"
        self.proxies = [f"http://127.0.0.1:{port}" for port in self._proxy_ports]
        self._books_calls = broker is not None
        kafka = f'[kafka]\nservers = "{broker.address}"\ntopic = "{broker.new_topic_name()}"\n' if broker else ""
        self._shared = f"{kafka}{settings}\n"
        self._upstream = f'[[upstream]]\nname = "cloud"\nurl = "{provider.url}"\nlocality = "remote"\n'
        folder.mkdir(exist_ok=True)
        (folder / "fleetmeter.toml").write_text(self._shared)

    async def __aenter__(self):
        await super().__aenter__()
        async with contextlib.AsyncExitStack() as stack:
            self.http = await stack.enter_async_context(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))
            api = stack.enter_context(fleetmeter_daemon("api", "--port", self._api_port, cwd=self.folder))
            if self._books_calls:
                stack.enter_context(fleetmeter_daemon("worker", cwd=self.folder))
            proxies = [stack.enter_context(self._proxy(port)) for port in self._proxy_ports]
            await asyncio.to_thread(api.wait_for_url, f"{self.api}/v1/nodes")
            for daemon, url in zip(proxies, self.proxies, strict=True):
                await asyncio.to_thread(daemon.wait_for_url, f"{url}/v1/models")
                assert await self.chat(url, "warm-up") == 200
            async with asyncio.timeout(90):
                while self._books_calls and sum(row["calls"] for row in await self.get("/v1/usage")) < len(proxies):
                    await asyncio.sleep(0.1)
            self.push_async_exit(stack.pop_all())
        return self

    def _proxy(self, port):
        (home := self.folder / f"node-{port}").mkdir()
        coordinator = f'[edge]\nurl = "{self.api}"\n'
        (home / "fleetmeter.toml").write_text(f'node = "node-{port}"\n{self._shared}{coordinator}{self._upstream}')
        return fleetmeter_daemon("proxy", "--port", port, cwd=home)

    async def get(self, path):
        async with self.http.get(self.api + path) as reply:
            return (await reply.json())["data"]

    async def chat(self, proxy, tenant="acme", **fields):
        headers = {"X-Fleetmeter-Tenant": tenant}
        async with self.http.post(f"{proxy}/v1/chat/completions", json=CHAT | fields, headers=headers) as reply:
            await reply.read()
            return reply.status

    @contextlib.asynccontextmanager
    async def clients(self, count):
        """Clients that call without a break, and after a 429 wait as the SDKs do: 0.5 s, doubling, with jitter."""

        async def client(number):
            failures, jitter = 0, random.Random(number)
            while True:
                statuses[status := await self.chat(self.proxies[number % len(self.proxies)])] += 1
                failures = 0 if status == 200 else failures + 1
                if failures:
                    await asyncio.sleep(0.25 * 2**failures * jitter.uniform(0.75, 1))
                # The third failure raises an error in the SDK, and the agent starts afresh.
                failures %= 3

        statuses = Counter()
        tasks = [asyncio.create_task(client(number)) for number in range(count)]
        try:
            yield statuses
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def cap_changes(self):
        rows = await self.get("/v1/caps?history=true")
        return [(datetime.fromisoformat(row["changed_at"]).timestamp(), row["cap"], row["reason"]) for row in rows]


def seconds_after_cut_of_starts_over_cap(starts, changes):
    """For each call that started with the fleet at its cap, how long after the last cut that was."""
    times = [at for at, _, _ in changes]
    cuts = [at for at, _, reason in changes if reason != "recovery"]
    return [
        at - cuts[bisect_right(cuts, at) - 1]
        for at, in_flight in starts
        if cuts and at >= cuts[0] and in_flight >= changes[bisect_right(times, at) - 1][1]
    ]
