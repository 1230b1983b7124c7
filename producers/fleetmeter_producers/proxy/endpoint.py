"""How an upstream is addressed: its paths, its key and its other headers."""

import hashlib
import os
import re
from urllib.parse import quote, urlsplit

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.settings.proxy import Upstream
from fleetmeter_producers.proxy.http import header_lines
from fleetmeter_producers.proxy.http.client import Origin
from fleetmeter_producers.proxy.http.tunnel import tunnel_to
from fleetmeter_producers.proxy.relay import Destination, Watch


class Endpoint:
    def __init__(self, upstream: Upstream, watch: Watch) -> None:
        key = _variable(upstream, upstream.api_key_env, "key", "api_key_env") if upstream.api_key_env else None
        self.credential = upstream.credential or (
            f"{upstream.name}-{hashlib.sha256(key).hexdigest()[:8]}" if key else upstream.name
        )
        self.destination = _destination(upstream, key, watch)
        self._api_version = upstream.api_version
        path = urlsplit(upstream.url).path.rstrip("/")
        if upstream.is_azure and (not path or (upstream.api_version and "/openai" not in path)):
            path += "/openai"
        # A path with a version in it, such as /v1beta/openai, stands for /v1.
        self._v1 = (path if re.search(r"/v\d", path) else f"{path}/v1").encode()
        self._root = self._v1.removesuffix(b"/v1")

    def target(self, target: bytes, model: str = "") -> bytes:
        """Where the server takes a request that came to the proxy at `target`."""
        if not target.startswith(b"/v1/"):
            return self._root + target
        if self._api_version is None:
            return self._v1 + target[3:]
        path = target[3:].partition(b"?")[0]
        if not path.startswith((b"/responses", b"/models")):
            # A name of dots alone would be read as a step up the path.
            path = b"/deployments/%b%b" % (quote(model if model.strip(".") else "-", safe="").encode(), path)
        return b"%b%b?api-version=%b" % (self._root, path, self._api_version.encode())


def _destination(upstream: Upstream, key: bytes | None, watch: Watch) -> Destination:
    headers = {}
    if key and upstream.is_anthropic:
        headers[b"x-api-key"] = key
    elif key and upstream.is_azure:
        headers[b"api-key"] = key
    elif key:
        headers[b"authorization"] = b"Bearer " + key
    extra = {name.lower().encode(): value.encode() for name, value in upstream.headers.items()}
    for name, variable in upstream.headers_env.items():
        extra[name.lower().encode()] = _variable(upstream, variable, f"header {name}", "headers_env")
    origin = Origin(
        upstream.url,
        connect_timeout_s=upstream.connect_timeout_s,
        ca_file=upstream.ca_file,
        # A tenant that may use local models only must not have its prompts routed out of the site.
        tunnel=None if upstream.is_local else tunnel_to(upstream.url),
    )
    return Destination(
        f"the upstream {upstream.name!r}",
        origin,
        header_lines((headers | extra).items()),
        key,
        upstream.stall_timeout_s,
        upstream.call_timeout_s,
        frozenset(extra),
        watch,
    )


def _variable(upstream: Upstream, variable: str, what: str, setting: str) -> bytes:
    value = os.environ.get(variable, "").strip()
    if not value:
        # The secret itself is sometimes put into the setting, so that is quoted only if it is plainly a name.
        named = variable if re.fullmatch(r"[A-Z]+(_[A-Z]+)+", variable) else f"that its `{setting}` names"
        raise FleetmeterError(f"The upstream {upstream.name!r} has no {what}: the variable {named} is not set.")
    if not (value.isascii() and value.isprintable()):
        raise FleetmeterError(f"The {what} in {variable} holds a character that a header cannot.")
    return value.encode()
