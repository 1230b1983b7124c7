"""The contenders of the proxy benchmark. Each is one worker on loopback, in front of the same mock."""

import contextlib
import json
import secrets
import time
from dataclasses import dataclass, field

import psutil

from benchmarks.proxy.mock import MODEL
from tests.support import processes
from tests.support.processes import Daemon, fleetmeter_daemon, free_port, run
from tests.support.services import litellm as litellm_service
from tests.support.services.downloads import DOWNLOAD_TIMEOUT_S, cached, conda_program

PORTKEY_VERSION = "1.15.2"
SLOTS = 4096

# Portkey has no option for the address to listen on.
_LOOPBACK_JS = """
const { Server } = require("net");
const listen = Server.prototype.listen;
Server.prototype.listen = function (port, ...rest) {
  return listen.call(this, Number(port.port ?? port), "127.0.0.1", ...rest.filter((x) => typeof x === "function"));
};
"""

_NGINX_CONF = """
user {user} {group}; daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
  access_log off; keepalive_requests 1000000; client_body_buffer_size 1m;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  upstream mock {{ server {mock}; keepalive 64; keepalive_requests 1000000; }}
  server {{
    listen 127.0.0.1:{port};
    location / {{
      proxy_pass http://mock; proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
    }}
  }}
}}
"""


@dataclass
class Contender:
    name: str
    url: str
    pid: int | None = None
    headers: dict = field(default_factory=dict)
    start_s: float | None = None
    calls: int = 0

    def cpu_s(self):
        """Of the process and its children, from Linux's clock for each, which is finer than /proc's ticks."""
        return sum(time.clock_gettime(~process.pid << 3 | 2) for process in self._processes())

    def memory_mb(self):
        return sum(process.memory_info().rss for process in self._processes()) / 1e6

    def _processes(self):
        process = psutil.Process(self.pid)
        return [process, *process.children(recursive=True)]


@contextlib.contextmanager
def _started(name, port, health_path, command, *, cwd, env=None, headers=None):
    began, url = time.monotonic(), f"http://127.0.0.1:{port}"
    with Daemon(*command, cwd=cwd, env=env) as daemon:
        daemon.wait_for_url(url + health_path)
        yield Contender(name, url, daemon.pid, headers or {}, time.monotonic() - began)


def _bearer(key):
    return {"authorization": f"Bearer {key}"}


@contextlib.contextmanager
def fleetmeter(folder, mock_url):
    """With keys on, and a coordinator to send heartbeats to."""
    port, api_port = free_port(), free_port()
    (folder / "fleetmeter.toml").write_text(f'[[upstream]]\nname = "mock"\nurl = "{mock_url}"\nslots = {SLOTS}\n')
    key = processes.fleetmeter("key", "create", "--tenant", "acme", cwd=folder).stdout.strip()
    with fleetmeter_daemon("api", "--port", api_port, cwd=folder) as api:
        api.wait_for_port(api_port)
        command = (*processes.FLEETMETER, "proxy", "--port", port)
        with _started("Fleetmeter", port, "/healthz", command, cwd=folder, headers=_bearer(key)) as contender:
            yield contender


def llama_swap(folder, mock_url, *, program):
    """With a key, as Fleetmeter has, and without the copies of prompts and replies that it keeps by default."""
    port, key = free_port(), secrets.token_hex(32)
    peers = {"mock": {"proxy": mock_url, "models": [MODEL]}}
    config = {"peers": peers, "apiKeys": [key], "captureBuffer": 0, "logLevel": "warn"}
    (folder / "llama-swap.yaml").write_text(json.dumps(config))
    command = (program, "-config", "llama-swap.yaml", "-listen", f"127.0.0.1:{port}")
    return _started("llama-swap", port, "/health", command, cwd=folder, headers=_bearer(key))


def litellm(folder, mock_url):
    port, key = free_port(), f"sk-{secrets.token_hex(32)}"
    model = {"model": f"openai/{MODEL}", "api_base": f"{mock_url}/v1", "api_key": "none"}
    (folder / "litellm.yaml").write_text(json.dumps({"model_list": [{"model_name": MODEL, "litellm_params": model}]}))
    command = (litellm_service.program(), "--config", "litellm.yaml", "--host", "127.0.0.1", "--port", port)
    # As its guide to production has it.
    env = litellm_service.OFFLINE | {"LITELLM_MASTER_KEY": key, "LITELLM_LOG": "ERROR"}
    return _started("LiteLLM", port, "/health/liveliness", command, cwd=folder, env=env, headers=_bearer(key))


def portkey(folder, mock_url):
    def install(prefix):
        options = ("--prefix", prefix, "--ignore-scripts", "--no-audit")
        run("npm", "install", *options, f"@portkey-ai/gateway@{PORTKEY_VERSION}", timeout_s=DOWNLOAD_TIMEOUT_S)

    port, installed = free_port(), cached(f"portkey-{PORTKEY_VERSION}", install)
    (folder / "loopback.cjs").write_text(_LOOPBACK_JS)
    script = installed / "node_modules" / "@portkey-ai" / "gateway" / "build" / "start-server.js"
    command = ("node", "--require", "./loopback.cjs", script, f"--port={port}", "--headless")
    headers = {"x-portkey-provider": "openai", "x-portkey-custom-host": f"{mock_url}/v1"}
    return _started("Portkey", port, "/", command, cwd=folder, env={"NODE_ENV": "production"}, headers=headers)


def nginx(folder, mock_url):
    port = free_port()
    owner = {"user": folder.owner(), "group": folder.group()}
    (folder / "nginx.conf").write_text(_NGINX_CONF.format(port=port, mock=mock_url.removeprefix("http://"), **owner))
    command = (conda_program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr")
    return _started("nginx", port, "/v1/models", command, cwd=folder)


# Those that are installed when first used.
PEERS = {"litellm": litellm, "portkey": portkey, "nginx": nginx}
