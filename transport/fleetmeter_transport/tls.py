"""TLS contexts from the files that the settings name."""

import ssl

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.settings.listener import ListenerSettings


class Certificate:
    """What a port presents. It can be renewed while the port is open, and connections that are open go on."""

    def __init__(self, listener: ListenerSettings) -> None:
        self.context = _server_context(listener)
        self._current = self.context
        self.context.sni_callback = self._present_current

    def renew(self, new: Certificate) -> None:
        self._current = new.context

    def _present_current(self, connection: ssl.SSLSocket | ssl.SSLObject, name: str | None, _: object) -> None:
        connection.context = self._current


def certificate_of(listener: ListenerSettings) -> Certificate | None:
    return Certificate(listener) if listener.cert_file else None


def client_context(ca_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise FleetmeterError(f"Cannot read the certificates in {ca_file}: {error.strerror}.") from error


def _server_context(listener: ListenerSettings) -> ssl.SSLContext:
    assert listener.cert_file
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # Without a password of its own, OpenSSL would ask the terminal for that of an encrypted key.
        context.load_cert_chain(listener.cert_file, listener.key_file, password="")
    except OSError as error:
        files = " and ".join(filter(None, (listener.cert_file, listener.key_file)))
        is_content = isinstance(error, ssl.SSLError)
        cause = "a certificate and its own unencrypted key are needed, as PEM" if is_content else error.strerror
        raise FleetmeterError(f"Cannot use {files} for TLS: {cause}.") from error
    return context
