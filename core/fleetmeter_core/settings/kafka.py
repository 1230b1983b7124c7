import re
from typing import Annotated, Literal

from msgspec import Meta

from fleetmeter_core.events.fields import Name
from fleetmeter_core.settings.section import Section

_SERVER = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w-]{1,63}(\.[\w-]{1,63})*\.?):(?P<port>\d{1,5})", re.ASCII)

KafkaName = Annotated[str, Meta(pattern=r"^[a-zA-Z0-9._-]{1,240}\Z")]


class KafkaSettings(Section, kw_only=True, frozen=True):
    # HOST:PORT, or several with commas between them. Without any, the worker reads the spool directly.
    servers: str | None = None
    topic: KafkaName = "fleetmeter.events"
    # For a topic that Fleetmeter creates. No more workers than this can share it.
    partitions: Annotated[int, Meta(ge=1, le=1000)] = 12
    # The default is made of the topic and the ledger's id, so that two ledgers never share out one topic.
    group: KafkaName | None = None
    # How long a dead worker's partitions wait for another.
    session_timeout_s: Annotated[float, Meta(ge=1, le=300)] = 10
    # On unless told otherwise wherever a certificate or a user is named, so that no password travels in the clear.
    tls: bool | None = None
    ca_file: str | None = None
    # The client's own certificate, and its key if that is in another file.
    cert_file: str | None = None
    key_file: str | None = None
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = "SCRAM-SHA-512"
    username: Name | None = None
    password_env: Name = "FLEETMETER_KAFKA_PASSWORD"

    def __post_init__(self) -> None:
        for server in self.server_list:
            match = _SERVER.fullmatch(server)
            if not match or not 0 < int(match["port"]) < 2**16:
                raise ValueError(f"{server!r} is not a broker's address; write HOST:PORT, such as 127.0.0.1:9092")
        if self.key_file and not self.cert_file:
            raise ValueError("`key_file` needs its `cert_file`")
        if self.tls is False and (self.ca_file or self.cert_file):
            raise ValueError("a certificate is named, but `tls` is false")

    @property
    def server_list(self) -> list[str]:
        return [server.strip() for server in self.servers.split(",")] if self.servers else []

    @property
    def uses_tls(self) -> bool:
        return bool(self.ca_file or self.cert_file or self.username) if self.tls is None else self.tls

    def log_name(self, partition: int) -> str:
        """What the ledger calls a partition."""
        return f"kafka/{self.topic}/{partition}"
