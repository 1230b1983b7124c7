"""The proxy as a process of its own, with the shipper beside it."""

import asyncio
import contextlib
import gc
import resource
import signal

import uvloop

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.settings import Settings
from fleetmeter_producers.proxy.service import Proxy

# A stream takes two sockets, and the usual limit of 1,024 files would stop at 500 streams.
OPEN_FILES_WANTED = 65_536
_HEAP_KEPT_BYTES = 16 * 2**20


def run_proxy(settings: Settings) -> None:
    """Serve until SIGINT or SIGTERM."""
    if not settings.upstream and not settings.coordinator.url:
        raise FleetmeterError(
            "The proxy has no model server. Give --upstream URL, or an [[upstream]] in fleetmeter.toml."
        )
    if settings.kafka.servers:
        from fleetmeter_transport.kafka import security_options

        # A missing password or certificate should stop the proxy before it takes a call.
        security_options(settings.kafka)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES_WANTED if hard == resource.RLIM_INFINITY else min(hard, OPEN_FILES_WANTED)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    # glibc keeps twice the largest block that it has seen freed. Without this it gives back each long prompt's pages,
    # and the next prompt faults them in again.
    bytes(_HEAP_KEPT_BYTES // 2)
    uvloop.run(_serve(settings))


async def _serve(settings: Settings) -> None:
    stop, stop_shipping = asyncio.Event(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    shipping = None
    async with Proxy(settings) as proxy:
        if settings.kafka.servers:
            from fleetmeter_transport.shipper import ship

            shipping = asyncio.create_task(ship(settings, stop_shipping))
            # It ends early only with an error that no retry mends.
            shipping.add_done_callback(lambda _: stop.set())
        # The modules live for good, and a collection that went through them would hold every stream up.
        gc.freeze()
        print(f"The proxy is at {proxy.url}", flush=True)
        await stop.wait()
    # Only now are the last calls in the spool.
    stop_shipping.set()
    if shipping:
        await shipping
