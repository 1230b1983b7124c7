from typing import Annotated

from msgspec import Meta, field

from fleetmeter_core.deployments import Deployment
from fleetmeter_core.settings.section import Section

Positive = Annotated[int, Meta(ge=1, le=1_000_000)]
Whole = Annotated[int, Meta(ge=0, le=1_000_000)]
Percent = Annotated[int, Meta(ge=1, le=100)]
Seconds = Annotated[float, Meta(ge=0, le=86_400)]
HttpUrl = Annotated[str, Meta(pattern=r"^https?://[^/@\s]+(/\S*)?$")]


class PoolSettings(Section, kw_only=True, frozen=True):
    """A node's fixed budget of work, and the queues in front of it and of each server."""

    # Setting either of these puts every local server in the pool, also those whose slots are known.
    stated_units: Positive | None = field(default=None, name="units")
    stated_local_call_units: Positive | None = field(default=None, name="local_call_units")
    remote_call_units: Whole = 0
    # For each server, each pool and each credential.
    queue_length_max: Whole = 1024
    # An upstream may set its own.
    queue_timeout_s: Seconds = 300

    def __post_init__(self) -> None:
        if max(self.local_call_units, self.remote_call_units) > self.units:
            raise ValueError(f"a call cannot take more than the pool's {self.units} units, or none would ever run")

    @property
    def units(self) -> int:
        return self.stated_units or 48

    @property
    def local_call_units(self) -> int:
        return self.stated_local_call_units or 12

    def holds(self, deployment: Deployment) -> bool:
        """Whether a local deployment shares its node's pool, in place of having slots of its own."""
        has_slots = deployment.slots or deployment.server_slots or deployment.model_slots
        return deployment.is_local and bool(self.stated_units or self.stated_local_call_units or not has_slots)

    def slots_of(self, deployment: Deployment) -> int | None:
        """How many calls to the deployment may run at once, if nothing else runs on its node."""
        pooled = self.units // self.local_call_units if self.holds(deployment) else None
        limits = (pooled, deployment.server_slots, deployment.model_slots)
        return deployment.slots or min(filter(None, limits), default=None)


class AimdSettings(Section, kw_only=True, frozen=True):
    """How a remote credential's cap follows its provider's throttle."""

    start: Positive = 16
    # Without one, the cap never grows past `start`.
    ceiling: Positive | None = None
    floor: Positive = 1
    kept_percent: Percent = 70
    repeat_kept_percent: Percent = 50
    repeat_window_s: Seconds = 60
    server_error_step: Whole = 1
    clean_calls: Positive = 10
    recovery_wait_s: Seconds = 30
    recovery_step: Positive = 1
    # A longer retry-after pauses the credential for this long only.
    retry_after_max_s: Seconds = 300

    def __post_init__(self) -> None:
        if not self.floor <= self.start <= self.cap_max:
            raise ValueError(f"start ({self.start}) must lie from floor ({self.floor}) to ceiling ({self.cap_max})")

    @property
    def cap_max(self) -> int:
        return self.ceiling or self.start


class CoordinatorSettings(Section, kw_only=True, frozen=True):
    """How a proxy reaches the coordinator, the part of the API that keeps budgets, caps and the list of nodes."""

    # The address of the API, or of each of several. Without it a proxy uses an API that shares its data folder.
    url: HttpUrl | Annotated[tuple[HttpUrl, ...], Meta(min_length=1)] | None = None
    # The environment variable that holds this node's key.
    key_env: str = "FLEETMETER_NODE_KEY"
    # Where other proxies reach this one. Without it: its port, at the address that it listens on or calls from.
    advertise_url: HttpUrl | None = None
    # Certificates to trust for the API and for other proxies, in place of the system's.
    ca_file: str | None = None
    # A reservation that a live proxy has not renewed for this long is let go.
    hold_lease_s: Annotated[float, Meta(ge=2, le=86_400)] = 30
