import asyncio

import aiohttp
import pytest

from tests.support.proxies import RunningProxy, ScriptedServer


@pytest.fixture(autouse=True)
def nothing_crashed(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if record.exc_info]


@pytest.fixture
async def server():
    async with ScriptedServer() as server:
        yield server


@pytest.fixture
async def other():
    async with ScriptedServer() as server:
        yield server


@pytest.fixture
async def proxy(tmp_path, server):
    async with RunningProxy(tmp_path, server.url) as proxy:
        yield proxy


@pytest.fixture
async def http():
    async with aiohttp.ClientSession(auto_decompress=False, connector=aiohttp.TCPConnector(limit=0)) as session:
        yield session


@pytest.fixture
def never():
    return asyncio.Event()
