"""What the proxy has found behind it, for people to read."""

from fleetmeter_core.settings import Settings
from fleetmeter_producers.proxy.upstreams import Server

MODELS_NAMED_MAX = 5


def server_summary(server: Server, settings: Settings) -> str:
    upstream, status = server.upstream, server.status()
    if not server.up:
        return f"{upstream.name}: does not answer yet"
    names = [name for deployment in server.models.values() for name in deployment.listed_names]
    more = f" and {len(names) - MODELS_NAMED_MAX} more" if len(names) > MODELS_NAMED_MAX else ""
    kind = status.kind if status.kind != "other" else "unknown kind" if upstream.is_local else "remote"
    slots = f"{status.slots} slot{'s' * (status.slots != 1)}" if status.slots else "no limit of its own"
    if any(map(settings.pool.holds, server.models.values())):
        slots += " from the node's pool" + ("" if upstream.slots else " (--slots or `slots` sets its own)")
    # The names come from the server, and go to a terminal.
    shown = ", ".join(name if name.isprintable() else ascii(name) for name in names[:MODELS_NAMED_MAX])
    return f"{upstream.name}: {kind}, {slots}, serving {shown or 'no listed model'}{more}"
