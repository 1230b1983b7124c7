"""A real API with its coordinator on a port, and proxies that report to it."""

import asyncio
import contextlib
import threading
from decimal import Decimal
from unittest import mock

import aiohttp
import msgspec

from fleetmeter_api.app import create_app
from fleetmeter_api.server import listen, serve
from fleetmeter_control.operations.publish_policy import put_in_force
from fleetmeter_streams.embedded import drain
from fleetmeter_transport.spool import spool_partitions
from tests.support.books import Books, mint_key
from tests.support.processes import DEADLINE_S, free_port
from tests.support.proxies import CHAT, RunningProxy, eventually


def budget(limit, **fields):
    return {"type": "budget", "tenant": "acme", "limit": limit, **fields}


def remote(server, **fields):
    """A mock on loopback that plays a cloud provider."""
    return {"url": server.url, "name": "cloud", "locality": "remote", **fields}


class Answer(msgspec.Struct):
    status: int
    body: object

    @property
    def message(self):
        return self.body["error"]["message"]


class Fleet(contextlib.AsyncExitStack):
    """No worker runs, as if Kafka were down, until `book()` brings the spools to the ledger."""

    def __init__(self, folder, **sections):
        super().__init__()
        self.folder, self.sections = folder, sections
        self.books = Books(folder / "api", **sections)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.proxies = []
        self._serving = None

    async def __aenter__(self):
        await super().__aenter__()
        self.http = await self.enter_async_context(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))
        # An API looks for its stop only twice a second, which each test would wait for.
        self.enter_context(mock.patch("fleetmeter_api.server._TICK_S", 0.02))
        self.push_async_callback(self.stop_coordinator)
        return self

    async def start_coordinator(self):
        self.app = create_app(self.books.settings)
        stop, ready = threading.Event(), threading.Event()
        thread = threading.Thread(target=serve, args=(self.app, listen("127.0.0.1", self.port), stop, ready.set))
        thread.start()
        self._serving = thread, stop
        await eventually(ready.is_set)

    async def stop_coordinator(self):
        if self._serving:
            (thread, stop), self._serving = self._serving, None
            stop.set()
            await asyncio.to_thread(thread.join)

    async def add_proxy(self, *upstreams, node=None, **sections):
        """A proxy with a data folder of its own, which the coordinator and every other proxy know of."""
        node = node or f"node-{len(self.proxies) + 1}"
        sections = self.sections | sections | {"edge": self.sections.get("edge", {}) | {"url": self.url}}
        proxy = RunningProxy(self.folder / node, *upstreams, node=node, **sections)
        await proxy.__aenter__()
        self.proxies.append(proxy)
        self.push_async_callback(self.stop_proxy, proxy)
        if self._serving:
            await eventually(self._all_acquainted)
        return proxy

    async def stop_proxy(self, proxy):
        if proxy in self.proxies:
            self.proxies.remove(proxy)
            await proxy.__aexit__(None, None, None)

    async def decide(self, *events):
        """Store control events, as a command does."""
        assert not self.books.store(*events).rejects
        await asyncio.to_thread(put_in_force, self.books.settings, self.books.snapshot())

    async def key(self, role="tenant", tenant=None):
        key, secret = mint_key(role, tenant=tenant)
        await self.decide(key)
        return secret

    def book(self):
        drain(
            self.books.step,
            lambda: [partition for spool in self.folder.glob("*/spool") for partition in spool_partitions(spool)],
        )

    async def chat(self, proxy, *, tenant="acme", job=None, key=None, headers=None, **fields):
        named = {"X-Fleetmeter-Tenant": tenant, "X-Fleetmeter-Job": job, "Authorization": key and f"Bearer {key}"}
        headers = {name: value for name, value in named.items() if value} | (headers or {})
        async with self.http.post(f"{proxy.url}/v1/chat/completions", json=CHAT | fields, headers=headers) as reply:
            return Answer(reply.status, await reply.json())

    def begin(self, count, proxy, **fields):
        return [asyncio.create_task(self.chat(proxy, **fields)) for _ in range(count)]

    async def get(self, path, key=None):
        async with self.http.get(self.url + path, headers={"Authorization": f"Bearer {key}"} if key else {}) as reply:
            return (await reply.json()).get("data")

    async def balance(self):
        """The only budget's spend, once nothing is held."""
        async with asyncio.timeout(DEADLINE_S):
            while Decimal((row := (await self.get("/v1/budgets"))[0])["held"]):
                await asyncio.sleep(0.02)
        return Decimal(row["spent"])

    def _all_acquainted(self):
        admissions = [proxy.admission for proxy in self.proxies]
        deployments = sum(len(admission.pools.deployments) for admission in admissions)
        return all(
            admission.link.in_touch
            and len(admission.pools.deployments) + len(admission.peers.deployments) >= deployments
            for admission in admissions
        )


async def statuses(calls):
    return sorted(answer.status for answer in await asyncio.gather(*calls))
