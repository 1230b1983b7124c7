"""What fleetmeter.toml can say."""

import platform
from functools import cache
from importlib.resources import files as package_files
from pathlib import Path
from typing import Annotated
from zoneinfo import ZoneInfo

import msgspec
from msgspec import Meta

from fleetmeter_core.events.traffic import Name
from fleetmeter_core.settings.admission import AimdSettings, CoordinatorSettings, PoolSettings
from fleetmeter_core.settings.api import ApiSettings
from fleetmeter_core.settings.kafka import KafkaSettings
from fleetmeter_core.settings.proxy import ProxySettings, Upstream, check_upstreams
from fleetmeter_core.settings.section import Section


@cache
def time_zone(name: str) -> ZoneInfo:
    """From the tzdata package. The system's rules may be older than DuckDB's, and then a day would have two starts."""
    package = package_files("tzdata")
    if name not in (package / "zones").read_text("ascii").split():
        raise ValueError(f"{name!r} is not a time zone; use a name such as UTC or Europe/Budapest")
    with (package / "zoneinfo" / name).open("rb") as rules:
        return ZoneInfo.from_file(rules, name)


class LedgerSettings(Section, kw_only=True, frozen=True):
    # s3://BUCKET/PREFIX. Without it the ledger is in the data folder.
    url: Annotated[str, Meta(pattern="^s3://[^/]+")] | None = None


class BillingSettings(Section, kw_only=True, frozen=True):
    currency: Annotated[str, Meta(pattern="^[A-Z]{3}$")] = "USD"
    timezone: str = "UTC"
    # Who issues the statements.
    issuer: Name = "Fleetmeter"

    def __post_init__(self) -> None:
        time_zone(self.timezone)

    @property
    def zone(self) -> ZoneInfo:
        return time_zone(self.timezone)


# The very object that settings hold when they have no [billing] table.
DEFAULT_BILLING = BillingSettings()


class Settings(Section, kw_only=True, frozen=True):
    data: str = "fleetmeter-data"
    node: Name = msgspec.field(default_factory=platform.node)
    upstream: tuple[Upstream, ...] = ()
    proxy: ProxySettings = ProxySettings()
    api: ApiSettings = ApiSettings()
    coordinator: CoordinatorSettings = msgspec.field(default=CoordinatorSettings(), name="edge")
    pool: PoolSettings = PoolSettings()
    aimd: AimdSettings = AimdSettings()
    kafka: KafkaSettings = KafkaSettings()
    ledger: LedgerSettings = LedgerSettings()
    billing: BillingSettings = DEFAULT_BILLING

    def __post_init__(self) -> None:
        check_upstreams(self.upstream)

    @property
    def data_dir(self) -> Path:
        return Path(self.data).absolute()

    @property
    def spool_dir(self) -> Path:
        return self.data_dir / "spool"

    @property
    def billing_note(self) -> Path:
        """Where the data folder remembers the last [billing] table that it was used with."""
        return self.data_dir / "billing.json"
