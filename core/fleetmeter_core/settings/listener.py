from fleetmeter_core.settings.section import Section


class ListenerSettings(Section, kw_only=True, frozen=True):
    """What the proxy's table and the API's have in common."""

    host: str = "127.0.0.1"
    # PEM files. With a certificate the port speaks TLS only. The key may be in the certificate's file.
    cert_file: str | None = None
    key_file: str | None = None

    def __post_init__(self) -> None:
        if self.key_file and not self.cert_file:
            raise ValueError("a `key_file` needs a `cert_file`")

    @property
    def scheme(self) -> str:
        return "https" if self.cert_file else "http"
