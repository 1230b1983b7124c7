from fleetmeter_core.settings.section import Section


class PoolSettings(Section, kw_only=True, frozen=True):
    units: int = 48


class AimdSettings(Section, kw_only=True, frozen=True):
    start: int = 16


class EdgeSettings(Section, kw_only=True, frozen=True):
    url: str | None = None
