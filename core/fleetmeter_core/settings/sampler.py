from typing import Annotated

from msgspec import Meta

from fleetmeter_core.events.fields import Name
from fleetmeter_core.settings.proxy import upstreams_at
from fleetmeter_core.settings.section import Section


class DcgmExporter(Section, kw_only=True, frozen=True):
    # With or without /metrics.
    url: str
    # Default: the node of the local upstream on the same host, or else the proxy's own.
    node: Name | None = None

    def __post_init__(self) -> None:
        try:
            upstreams_at([self.url])
        except ValueError:
            raise ValueError("write a DCGM exporter's url like http://127.0.0.1:9400, with no password") from None


class SamplerSettings(Section, kw_only=True, frozen=True):
    enabled: bool = True
    # How much time one sample covers while a GPU or a server works.
    interval_s: Annotated[float, Meta(ge=0.1, le=300)] = 30
    dcgm: tuple[DcgmExporter, ...] = ()
