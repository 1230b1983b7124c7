"""Naming the cause when Kafka fails, and naming it once."""

import contextlib
import logging
import os
import socket
import ssl
from collections.abc import Iterator

from aiokafka import errors
from aiokafka.conn import create_conn
from aiokafka.protocol.metadata import MetadataRequest

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.settings.kafka import KafkaSettings
from fleetmeter_transport.kafka.security import security_options

_PROBE_TIMEOUT_S = 2

log = logging.getLogger(__name__)
# It logs every failed attempt, thousands in a short outage. `Outage` says it once.
logging.getLogger("aiokafka").setLevel(logging.CRITICAL)


class KafkaUnavailable(FleetmeterError):
    """Kafka cannot do it now. Trying again later is safe."""


class Outage:
    """Logs an outage once for each cause, and once more at its end."""

    def __init__(self, who: str) -> None:
        self._who = who
        self._causes: set[str] = set()

    @contextlib.contextmanager
    def watching(self, failures: tuple[type[Exception], ...] = (KafkaUnavailable,)) -> Iterator[None]:
        """Leave the block early at a failure."""
        try:
            yield
        except failures as error:
            if str(error) not in self._causes:
                self._causes.add(str(error))
                log.warning("%s The %s keeps trying, and loses nothing.", error, self._who)

    def ended(self) -> None:
        if self._causes:
            self._causes.clear()
            log.warning("The %s is working again.", self._who)


async def explain(settings: KafkaSettings, error: Exception) -> str:
    """aiokafka's clients say "Unable to bootstrap" for a closed port, a bad certificate and a wrong password alike.

    So this makes a bare connection to each server, whose error tells them apart.
    """
    if isinstance(error, errors.BrokerResponseError):
        detail = f" ({error.args[0]})" if error.args else ""
        return f"Kafka answers {error.message} for topic {settings.topic}{detail}."
    causes = [await _why_unreachable(settings, server) for server in settings.server_list]
    if all(causes):
        return f"Cannot reach Kafka at {settings.server_list[0]}: {causes[0]}."
    return (
        f"Kafka at {settings.servers} does not serve topic {settings.topic} now. "
        "If that lasts, check that its brokers are up and that their advertised.listeners can be reached from here."
    )


async def _why_unreachable(settings: KafkaSettings, server: str) -> str | None:
    host, _, port = server.rpartition(":")
    options = {"request_timeout_ms": _PROBE_TIMEOUT_S * 1000, **security_options(settings)}
    try:
        with contextlib.closing(await create_conn(host.strip("[]"), int(port), **options)) as connection:
            # A broker that wants a login hangs up only at the first real request.
            await connection.send(MetadataRequest([]))
    except (OSError, errors.KafkaError) as error:
        return _cause(settings, error)
    return None


def _cause(settings: KafkaSettings, error: Exception) -> str:
    match error:
        case TimeoutError():
            return "it does not answer"
        case socket.gaierror():
            return "no such host"
        case ssl.SSLCertVerificationError():
            return f"its certificate is not trusted ({error.verify_message}); see `ca_file` under [kafka]"
        case errors.SaslAuthenticationFailed():
            return f"it refused user {settings.username!r} with the password in ${settings.password_env}"
        case errors.UnsupportedSaslMechanismError() | errors.IllegalSaslStateError():
            return f"it does not take {settings.sasl_mechanism} logins; see `sasl_mechanism` under [kafka]"
        case ssl.SSLError() | ConnectionResetError() | errors.KafkaConnectionError():
            return "it closed the connection; if it is up, check `tls` and `username` under [kafka]"
        case OSError() if error.errno:
            return os.strerror(error.errno).lower()
    return str(error)
