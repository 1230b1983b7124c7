from typing import Annotated

from msgspec import Meta

from fleetmeter_core.settings.admission import HttpUrl
from fleetmeter_core.settings.listener import ListenerSettings


class ApiSettings(ListenerSettings, kw_only=True, frozen=True):
    port: Annotated[int, Meta(ge=1, le=65_535)] = 8401
    # Where other APIs reach this one. Without it: its port, at the address that it listens on, or its machine's.
    advertise_url: HttpUrl | None = None
    # A line shown across every page of the dashboard.
    banner: str | None = None
    # A report that passes one of these is stopped and refused. The commands have no such limits.
    report_timeout_s: Annotated[float, Meta(gt=0, le=3_600)] = 30
    report_rows_max: Annotated[int, Meta(ge=1)] = 100_000
    # Shared by the reports that run at once.
    report_memory_mb_max: Annotated[int, Meta(ge=64)] = 1_024
    reports_at_once: Annotated[int, Meta(ge=1, le=256)] = 4
