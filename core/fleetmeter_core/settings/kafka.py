from fleetmeter_core.settings.section import Section


class KafkaSettings(Section, kw_only=True, frozen=True):
    # HOST:PORT, or several with commas between them. Without any, the worker reads the spool directly.
    servers: str | None = None
    topic: str = "fleetmeter.events"
