import pytest

from tests.support.edges import Fleet
from tests.support.proxies import ScriptedServer


@pytest.fixture
async def fleet(tmp_path):
    async with Fleet(tmp_path) as fleet:
        await fleet.start_edge()
        yield fleet


@pytest.fixture
async def server():
    async with ScriptedServer() as server:
        yield server
