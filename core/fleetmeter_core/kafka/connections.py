"""Connections to brokers, whose failures name their cause.

aiokafka's clients say "Unable to bootstrap" for a closed port, a bad certificate and a wrong password alike,
so this works one level below them.
"""

import contextlib
import logging
import os
import socket
import ssl
from collections.abc import Iterator
from typing import Any

from aiokafka import errors
from aiokafka.conn import create_conn

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.settings.kafka import KafkaSettings

REQUEST_TIMEOUT_S = 10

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


class Connections:
    """One connection for each HOST:PORT, opened on first use and again after it has closed."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        self._security = security_options(settings)
        self._open: dict[str, Any] = {}

    async def ask(self, address: str, request: Any) -> Any:
        try:
            if address not in self._open or not self._open[address].connected():
                self._open[address] = await self._connect(address)
            return await self._open[address].send(request)
        except BaseException as error:
            # A late reply would be taken for the answer to the next request.
            if address in self._open:
                self._open.pop(address).close()
            if isinstance(error, OSError | errors.KafkaError):
                raise KafkaUnavailable(f"Cannot reach Kafka at {address}: {self._cause(error)}.") from error
            raise

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    async def _connect(self, address: str) -> Any:
        host, _, port = address.rpartition(":")
        options = {"client_id": "fleetmeter", "request_timeout_ms": REQUEST_TIMEOUT_S * 1000, **self._security}
        return await create_conn(host.strip("[]"), int(port), **options)

    def _cause(self, error: OSError | errors.KafkaError) -> str:
        match error:
            case TimeoutError():
                return f"no answer within {REQUEST_TIMEOUT_S} s"
            case socket.gaierror():
                return "no such host"
            case ssl.SSLCertVerificationError():
                return f"its certificate is not trusted ({error.verify_message}); see `ca_file` under [kafka]"
            case errors.SaslAuthenticationFailed():
                return (
                    f"it refused user {self._settings.username!r} with the password in ${self._settings.password_env}"
                )
            case errors.UnsupportedSaslMechanismError() | errors.IllegalSaslStateError():
                return f"it does not take {self._settings.sasl_mechanism} logins; see `sasl_mechanism` under [kafka]"
            case ssl.SSLError() | ConnectionResetError() | errors.KafkaConnectionError():
                return "it closed the connection; if it is up, check `tls` and `username` under [kafka]"
            case OSError() if error.errno:
                return os.strerror(error.errno).lower()
        return str(error)


def security_options(settings: KafkaSettings) -> dict[str, Any]:
    """The arguments with which aiokafka connects as the settings say."""
    transport = "SSL" if settings.uses_tls else "PLAINTEXT"
    options = {"security_protocol": transport, "ssl_context": _tls_context(settings) if settings.uses_tls else None}
    if settings.username is None:
        return options
    password = os.environ.get(settings.password_env)
    if not password:
        raise FleetmeterError(f"Set ${settings.password_env} to the password of the Kafka user {settings.username!r}.")
    return options | {
        "security_protocol": f"SASL_{transport}",
        "sasl_mechanism": settings.sasl_mechanism,
        "sasl_plain_username": settings.username,
        "sasl_plain_password": password,
    }


def _tls_context(settings: KafkaSettings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.ca_file)
        if settings.cert_file:
            context.load_cert_chain(settings.cert_file, settings.key_file, password="")
    except OSError as error:
        files = ", ".join(filter(None, (settings.ca_file, settings.cert_file, settings.key_file)))
        raise FleetmeterError(f"Cannot load Kafka's certificates from {files}: {error.strerror}.") from error
    return context
