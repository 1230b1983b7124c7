"""Serve a simulated model on loopback until stopped, after printing its URL."""

import argparse
import asyncio
import contextlib

import msgspec
import uvloop

from fleetmeter_producers.simulated import ServerProfile, SimulatedServer


async def serve(profile: ServerProfile, port: int) -> None:
    async with SimulatedServer(profile, port=port) as server:
        print(server.url, flush=True)
        await asyncio.Event().wait()


parser = argparse.ArgumentParser(f"python -m {__package__}", description=__doc__)
parser.add_argument(
    "profile", nargs="?", default="{}", help=f"JSON with any of: {', '.join(ServerProfile.__struct_fields__)}"
)
parser.add_argument("port", nargs="?", type=int, default=0, help="default: any that is free")
asked = parser.parse_args()
try:
    with contextlib.suppress(KeyboardInterrupt):
        uvloop.run(serve(msgspec.json.decode(asked.profile, type=ServerProfile), asked.port))
except msgspec.DecodeError as error:
    parser.error(f"profile: {error}")
except (OSError, OverflowError) as error:
    parser.error(f"port: {error}")
