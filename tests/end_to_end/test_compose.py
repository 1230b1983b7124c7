"""docker-compose.yml without a Docker engine: each service's own command, as a process on this machine."""

import contextlib
import json
import os
import re
import signal
import sys
from pathlib import Path

import httpx

from fleetmeter_producers.simulated import ServerProfile, SimulatedServer
from tests.support.processes import Daemon, free_port, run
from tests.support.proxies import CHAT, in_background
from tests.support.services import Broker, conda_program

CHECKOUT = Path(__file__).parents[2]


def compose_services():
    printed = run(conda_program("docker-compose"), "config", "--format", "json", cwd=CHECKOUT).stdout
    return json.loads(printed.replace("$$", "$"))["services"]


class Containers(contextlib.ExitStack):
    """What Docker would do, by rewriting text: a mount becomes a folder, and an address a free port on loopback."""

    def __init__(self, folder, model_url):
        super().__init__()
        self.services = compose_services()
        self.ports = {port: free_port() for port in ("3000", "8400", "8401", "9090", "9092", "9093")}
        self.ports["8080"] = model_url.rpartition(":")[2]
        self._folder = folder
        programs = (Path(sys.executable).parent, conda_program("prometheus").parent)
        self._path = os.pathsep.join([*map(str, programs), os.environ["PATH"]])

    def url(self, port):
        return f"http://127.0.0.1:{self.ports[port]}"

    def start_kafka(self):
        # The image turns KAFKA_LOG_DIRS into log.dirs, and so on.
        environment = self._environment("kafka").items()
        properties = {name[6:].lower().replace("_", "."): value for name, value in environment if name != "PATH"}
        self.enter_context(Broker(self._folder / "broker", properties=properties))

    def start(self, name, *entrypoint):
        command = self._words(name, [*entrypoint, *self.services[name]["command"]])
        return self.enter_context(Daemon(*command, cwd=self._folder, env=self._environment(name)))

    def exec(self, name, *command, check=True):
        return run(*self._words(name, command), cwd=self._folder, env=self._environment(name), check=check)

    def is_healthy(self, name):
        kind, *command = self.services[name]["healthcheck"]["test"]
        assert kind == "CMD"
        return self.exec(name, *command, check=False).returncode == 0

    def _words(self, name, words):
        self._copy_bound_files(name)
        return [self._localise(name, word) for word in words]

    def _environment(self, name):
        environment = self.services[name].get("environment", {})
        return {key: self._localise(name, value) for key, value in environment.items()} | {"PATH": self._path}

    def _mounts(self, name):
        mounts = {}
        for mount in self.services[name]["volumes"]:
            if mount["type"] == "volume":
                mounts[mount["target"]] = self._folder / f"volume-{mount['source']}"
                mounts[mount["target"]].mkdir(exist_ok=True)
            else:
                mounts[mount["target"]] = self._folder / f"bound-{Path(mount['source']).name}"
        return mounts

    def _copy_bound_files(self, name):
        for mount in self.services[name]["volumes"]:
            if mount["type"] == "bind":
                source = Path(mount["source"])
                for file in source.iterdir() if source.is_dir() else [source]:
                    copy = self._mounts(name)[mount["target"]] / file.relative_to(source)
                    if not copy.exists():
                        copy.parent.mkdir(exist_ok=True)
                        copy.write_text(self._localise(name, file.read_text()))

    def _localise(self, name, text):
        hosts = "|".join([*self.services, r"host\.docker\.internal"])
        text = re.sub(rf"\b({hosts})(?=:\d{{4}}\b)|0\.0\.0\.0", "127.0.0.1", text)
        text = re.sub(rf"\b({'|'.join(self.ports)})\b", lambda port: str(self.ports[port[0]]), text)
        text = re.sub(r"scrape_interval: \w+", "scrape_interval: 3s", text)
        mounts = self._mounts(name)
        return re.sub(rf"(?<![\w/.])({'|'.join(mounts)})\b", lambda target: str(mounts[target[0]]), text)


def test_every_service_that_stays_up_restarts_and_has_a_health_check_and_a_volume():
    services = compose_services()
    assert services.pop("keys")["restart"] == "no"
    assert services.keys() >= {"kafka", "worker", "api", "proxy", "prometheus"}
    for service in services.values():
        assert service["restart"] == "unless-stopped"
        assert service["healthcheck"]["test"]
        assert "volume" in {mount["type"] for mount in service["volumes"]}
        assert {port["host_ip"] for port in service.get("ports", [])} <= {"127.0.0.1"}


def test_the_services_meter_a_call_with_keys_and_prometheus_sees_it(tmp_path):
    with in_background(SimulatedServer(ServerProfile())) as model, Containers(tmp_path, model.url) as containers:
        containers.start_kafka()
        assert containers.start("keys").wait() == 0
        api, worker = containers.start("api"), containers.start("worker")
        prometheus = containers.start("prometheus", "prometheus")
        key = containers.exec("api", "fleetmeter", "key", "create", "--tenant", "acme").stdout.strip()
        api.wait_until(lambda: containers.is_healthy("api"), "a healthy API")
        proxy = containers.start("proxy")
        proxy.wait_until(lambda: containers.is_healthy("proxy"), "a healthy proxy")

        chat_url, usage_url = f"{containers.url('8400')}/v1/chat/completions", f"{containers.url('8401')}/v1/usage"
        assert httpx.post(chat_url, json=CHAT).status_code == httpx.get(usage_url).status_code == 401
        headers = {"Authorization": f"Bearer {key}"}
        reply = httpx.post(chat_url, json=CHAT | {"max_tokens": 3}, headers=headers, timeout=60).raise_for_status()
        [row] = worker.wait_until(lambda: httpx.get(usage_url, headers=headers, timeout=60).json()["data"], "the call")
        assert (row["tenant"], row["calls"]) == ("acme", 1)
        assert row["input_tokens"] == reply.json()["usage"]["prompt_tokens"]

        def scraped_jobs():
            result = httpx.get(f"{containers.url('9090')}/api/v1/query", params={"query": "up == 1"}).json()
            return {series["metric"]["job"] for series in result["data"]["result"]}

        prometheus.wait_for_url(f"{containers.url('9090')}/-/ready")
        prometheus.wait_until(lambda: scraped_jobs() >= {"fleetmeter-api", "fleetmeter-proxy"}, "both scrapes")
        assert containers.is_healthy("worker")
        assert [daemon.stop(signal.SIGTERM) for daemon in (proxy, api, worker)] == [0, 0, 0]
