"""The proxy as a process of its own, with the shipper beside it."""

import asyncio
import contextlib
import gc
import resource
import signal
from collections.abc import Callable

import uvloop

from fleetmeter_core.clock import Pulse
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.settings import Settings
from fleetmeter_producers.proxy.service import Proxy
from fleetmeter_producers.proxy.summary import server_summary
from fleetmeter_producers.sampler import sampling
lazy from fleetmeter_transport.kafka import security_options
lazy from fleetmeter_transport.shipper import ship

# A stream takes two sockets, and the usual limit of 1,024 files would stop at 500 streams.
OPEN_FILES_WANTED = 65_536
_HEAP_KEPT_BYTES = 16 * 2**20


# Applies new settings, from any other thread, and returns a line about each server.
Reload = Callable[[Settings], list[str]]


def run_proxy(settings: Settings, on_ready: Callable[[str, list[str], Reload], None]) -> None:
    """Serve until SIGINT or SIGTERM. `on_ready` gets the proxy's address and a line about each server."""
    _check_has_servers(settings)
    if settings.kafka.servers:
        # A missing password or certificate should stop the proxy before it takes a call.
        security_options(settings.kafka)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES_WANTED if hard == resource.RLIM_INFINITY else min(hard, OPEN_FILES_WANTED)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    # glibc keeps twice the largest block that it has seen freed. Without this it gives back each long prompt's pages,
    # and the next prompt faults them in again.
    bytes(_HEAP_KEPT_BYTES // 2)
    uvloop.run(_serve(settings, on_ready))


def _check_has_servers(settings: Settings) -> None:
    if not settings.upstream and not settings.coordinator.url:
        raise FleetmeterError(
            "The proxy has no model server. Give --upstream URL, or an [[upstream]] in fleetmeter.toml."
        )


async def _summaries(proxy: Proxy) -> list[str]:
    await proxy.upstreams.ask([server for server in proxy.upstreams.servers.values() if server.up is None])
    return [server_summary(server, proxy.settings) for server in proxy.upstreams.servers.values()]


async def _reload(proxy: Proxy, settings: Settings) -> list[str]:
    _check_has_servers(settings)
    await proxy.reload(settings)
    return await _summaries(proxy)


async def _serve(settings: Settings, on_ready: Callable[[str, list[str], Reload], None]) -> None:
    loop, proxy = asyncio.get_running_loop(), Proxy(settings)
    stop, stop_shipping = asyncio.Event(), asyncio.Event()
    # Service managers may send SIGTERM more than once, so only a further Ctrl-C cuts the drain short.
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.add_signal_handler(signal.SIGINT, lambda: (proxy.hurry if stop.is_set() else stop).set())
    shipping = None
    with contextlib.ExitStack() as outlasting_the_proxy:
        async with proxy:
            # Only now has the proxy learned the fleet's time, by which samples are dated.
            outlasting_the_proxy.enter_context(sampling(lambda: proxy.settings))
            if settings.kafka.servers:
                pulse = proxy.admission.link.shipper = Pulse()
                shipping = asyncio.create_task(ship(settings, stop_shipping, pulse=pulse))
                # It ends early only with an error that no retry mends.
                shipping.add_done_callback(lambda _: stop.set())
            # The modules live for good, and a collection that went through them would hold every stream up.
            gc.freeze()
            on_ready(
                proxy.url,
                await _summaries(proxy),
                lambda new: asyncio.run_coroutine_threadsafe(_reload(proxy, new), loop).result(),
            )
            await stop.wait()
            if shipping and shipping.done():
                shipping.result()
    # Only now are the last calls and samples in the spool.
    stop_shipping.set()
    if shipping:
        await shipping
