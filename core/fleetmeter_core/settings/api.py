from fleetmeter_core.settings.section import Section


class ApiSettings(Section, kw_only=True, frozen=True):
    host: str = "127.0.0.1"
    port: int = 8401
