from fleetmeter_core.events import Locality, Name
from fleetmeter_core.settings.section import Section


class Upstream(Section, kw_only=True, frozen=True):
    name: Name
    url: str
    locality: Locality | None = None


class ProxySettings(Section, kw_only=True, frozen=True):
    host: str = "127.0.0.1"
    port: int = 8400
