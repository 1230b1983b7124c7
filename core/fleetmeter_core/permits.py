"""What a proxy and the coordinator say to each other about limits on requests, tokens and calls at once."""

from typing import Literal, NamedTuple

from fleetmeter_core.coordination import Message, Seconds
from fleetmeter_core.events.fields import Count, Name, Tokens

PERMITS_PATH = "/edge/permits"


class Permit(Message, kw_only=True):
    """A call that counts toward limits. Saying it twice counts it once."""

    id: Name
    tenant: Name
    key_id: Name | None = None
    # How long ago it began, so that no two clocks are compared.
    age_s: Seconds = 0
    ended: bool = False
    # Until it is `counted`, the input is a guess, and the output is the most that the request allows, if it says.
    counted: bool = False
    input_tokens: Tokens = 0
    output_tokens: Tokens | None = None


class Headroom(NamedTuple):
    limit: int
    remaining: int
    # Until all of the limit is free again.
    reset_s: float


class Denial(Message, kw_only=True):
    """The limit that a call would pass. Of several, the one with the longest wait."""

    # Such as "Tenant acme" or "Key fm_3fa09c41d2".
    subject: str
    kind: Literal["rpm", "tpm", "concurrency"]
    limit: int
    wait_s: float
    requests: Headroom | None = None
    tokens: Headroom | None = None


class PermitRequest(Message, kw_only=True):
    proxy: Name
    # How many proxies a coordinator last told it of. With 0, it has no past for a new coordinator to wait for.
    proxies: Count = 0
    # Calls that were let in already, and have changed or may be news.
    reported: list[Permit] = []  # noqa: RUF012
    asked: list[Permit] = []  # noqa: RUF012
    # Now and then, all of the proxy's calls that have not ended. This mends whatever a lost message left behind.
    running: list[Name] | None = None


class PermitReply(Message, kw_only=True):
    # The coordinator does not know this proxy's earlier calls.
    report_all: bool = False
    # False while a new coordinator is still hearing from the proxies. The rest is then empty.
    decided: bool = False
    proxies: int = 0
    # By the permit's id. The other calls that were asked for may go ahead.
    denials: dict[str, Denial] = {}  # noqa: RUF012
    # By the permit's id: how long a call that is part of a burst waits before it looks for a slot.
    delays_s: dict[str, float] = {}  # noqa: RUF012
    # In reply to `running`: each subject's requests in the last minute, over the fleet.
    requests: dict[str, int] | None = None
