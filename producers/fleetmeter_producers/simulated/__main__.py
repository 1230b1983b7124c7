"""Serve until stopped, after printing the URL: python -m fleetmeter_producers.simulated '{"slots": 2}' [PORT]"""

import asyncio
import contextlib
import sys

import msgspec
import uvloop

from fleetmeter_producers.simulated import Profile, SimulatedServer


async def serve(profile: str = "{}", port: str = "0") -> None:
    async with SimulatedServer(msgspec.json.decode(profile, type=Profile), port=int(port)) as server:
        print(server.url, flush=True)
        await asyncio.Event().wait()


with contextlib.suppress(KeyboardInterrupt):
    uvloop.run(serve(*sys.argv[1:]))
