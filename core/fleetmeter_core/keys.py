"""Keys, and who may use a listener that has none."""

import hashlib
import re
from collections.abc import Mapping
from functools import lru_cache

from fleetmeter_core.addresses import is_loopback
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.refusal import Refusal

# Names in lower case.
Headers = Mapping[bytes, bytes]

# A page that rebinds its own name to loopback sends that name as Host. Nobody can rebind an address or these names.
_FIXED_HOST = re.compile(rb"([\d.]+|\[[\da-f:.]+\]|([\w-]+\.)*localhost\.?|host\.docker\.internal)(:\d+)?", re.I)


def key_id_from(random_hex: str) -> str:
    return f"fm_{random_hex[:10]}"


def secret_from(key_id: str, random_hex: str) -> str:
    """It starts with the id, so a leaked one shows what to revoke."""
    return f"{key_id}_{random_hex[:48]}"


def without_secret(id_or_secret: str) -> str:
    """What to name a key by in an address, which may be logged."""
    return found[1] if (found := re.fullmatch(r"(fm_[0-9a-f]{10})_[0-9a-f]{48}", id_or_secret)) else id_or_secret


def digest_of(secret: bytes) -> str:
    # A secret is 192 random bits, so a slow or salted hash would add nothing.
    return hashlib.sha256(secret).hexdigest()


def presented_secrets(headers: Headers) -> list[bytes]:
    """OpenAI's and Ollama's clients send a bearer token, and Anthropic's send x-api-key, or both."""
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    found = (token.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"").strip())
    return [secret for secret in found if secret]


def refuse_web_pages(headers: Headers, *, allow_own_pages: bool) -> None:
    """Without keys, loopback is the only lock, and any page in the operator's browser is on the inside of it."""
    host, origin = headers.get(b"host"), headers.get(b"origin")
    if host is not None and not _is_fixed_host(host):
        message = "Without keys Fleetmeter answers only to localhost or its address. Use one, or create a key."
        raise Refusal(403, "host_not_allowed", message)
    foreign_origin = origin is not None and not (allow_own_pages and origin.partition(b"://")[2] == host)
    if foreign_origin or headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site"):
        raise Refusal(403, "web_page", "A web page cannot use Fleetmeter without a key. See `fleetmeter key create`.")


def check_may_listen(host: str, *, keyed: bool) -> None:
    if not keyed and not is_loopback(host):
        raise FleetmeterError(
            f"Will not listen on {host or 'every address'} without keys, since anyone who can reach it could use it. "
            "Run `fleetmeter key create --role admin` first, or listen on 127.0.0.1."
        )


@lru_cache(maxsize=64)
def _is_fixed_host(host: bytes) -> bool:
    return _FIXED_HOST.fullmatch(host) is not None
