import os
import ssl
from typing import Any

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.settings.kafka import KafkaSettings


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
