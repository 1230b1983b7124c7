"""The LiteLLM proxy, in an environment of its own, since it pins many libraries that Fleetmeter also uses."""

import contextlib
import json

from tests.support.processes import Daemon, free_port, run
from tests.support.services.downloads import DOWNLOAD_TIMEOUT_S, cached, conda_program

VERSION = "1.116.0"
# Without the requests that it would make to the internet.
OFFLINE = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY_DISABLED": "true", "LITELLM_MODE": "PRODUCTION"}
_FOR_SPANS = ("opentelemetry-sdk", "opentelemetry-exporter-otlp-proto-http")


def program():
    def install(folder):
        run(conda_program("python"), "-m", "venv", folder)
        packages = (f"litellm[proxy]=={VERSION}", *_FOR_SPANS)
        run(folder / "bin" / "pip", "install", "--quiet", *packages, timeout_s=DOWNLOAD_TIMEOUT_S)

    return cached(f"litellm-{VERSION}", install) / "bin" / "litellm"


@contextlib.contextmanager
def litellm_proxy(folder, config, env):
    """Run it with these settings, and give it as a Daemon with a `url`. It is ready once that answers."""
    port = free_port()
    (folder / "litellm.yaml").write_text(json.dumps(config))
    command = (program(), "--config", "litellm.yaml", "--host", "127.0.0.1", "--port", port)
    with Daemon(*command, cwd=folder, env=OFFLINE | env) as daemon:
        daemon.url = f"http://127.0.0.1:{port}"
        yield daemon
