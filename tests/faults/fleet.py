"""The fleet of the fault run, and a supervisor that restarts whatever dies."""

import contextlib
import json
import signal
import threading
import time

from fleetmeter_transport.spool import SpoolWriter
from tests.faults.processes import Process
from tests.faults.roles import Machine
from tests.support.processes import free_port, wait_until
from tests.support.services.kafka import Cluster
from tests.support.sites import Site, kafka_section

SESSION_TIMEOUT_S = 3
WORKERS = ("worker-1", "worker-2", "worker-3")
APIS = ("api-1", "api-2")
PROXIES = ("proxy-1", "proxy-2")
AT_THE_LEDGER = (*WORKERS, *APIS, "compactor")

_PATIENCE_S = 240
_RESTART_PAUSE_S = 0.5
# A process may fail for a cause that the run gave it, and must then name that in its last line.
_CAUSES = ("the fault run failed this commit", "Kafka", "File too large", "No usable temporary directory")


class Role:
    """A place in the fleet, which one process after another fills. Each has a machine, and so a name, of its own."""

    def __init__(self, name, site):
        self.name, self.site, self.machine = name, site, Machine()
        self.process, self.started_at_s, self.is_wanted = None, 0, True
        # A successor that overlaps with its forerunner takes the other port.
        self.ports = [free_port(), free_port()] if name in (*APIS, *PROXIES) else []

    @property
    def url(self):
        return f"http://127.0.0.1:{self.ports[0]}"

    def configure(self, settings=""):
        common = (self.site.folder / "fleetmeter.toml").read_text()
        (self.site.folder / f"{self.name}.toml").write_text(f'node = "{self.name}"\n{common}{settings}')

    def start(self):
        arguments = [self.name.partition("-")[0], "--config", f"{self.name}.toml"]
        arguments += ["--port", self.ports[0]] if self.ports else []
        self.process, self.started_at_s = Process(arguments, self.site.folder, self.machine), time.monotonic()


class Fleet(contextlib.ExitStack):
    """Three workers, two APIs, two proxies and a compactor. On Kafka also three brokers, and a shipper by itself."""

    def __init__(self, folder, *, kafka):
        super().__init__()
        self.folder, self.kafka = folder, kafka
        # What went wrong in a process, whatever the books say.
        self.complaints = []
        self.spools, self.spooling = {}, threading.Lock()
        self._roles, self._started, self._changing = {}, [], threading.RLock()
        self._ending = threading.Event()

    def __getitem__(self, name):
        return self._roles[name]

    def prepare(self, provider_url):
        self.cluster = self.enter_context(Cluster(self.folder / "brokers")) if self.kafka else None
        kafka = self.cluster and kafka_section(self.cluster, session_timeout_s=SESSION_TIMEOUT_S, partitions=6)
        self.site = Site(self.folder / "ledger", kafka=kafka)
        nodes = (*PROXIES, "shipper") if kafka else PROXIES
        sites = dict.fromkeys(AT_THE_LEDGER, self.site)
        sites |= {name: Site(self.folder / name, kafka=kafka) if kafka else self.site for name in nodes}
        self._roles = {name: Role(name, site) for name, site in sites.items()}
        urls = [f"http://127.0.0.1:{self[name].ports[turn]}" for turn in (0, 1) for name in APIS]
        upstream = f'[[upstream]]\nname = "cloud"\nurl = "{provider_url}"\nlocality = "remote"\n'
        for name, role in self._roles.items():
            role.configure(f"[edge]\nurl = {json.dumps(urls)}\n{upstream}" * (name in PROXIES))
        self.spools = {site: SpoolWriter(site.settings.spool_dir) for site in {sites[name] for name in nodes[1:]}}
        self.callback(self._end_everything)

    def start(self):
        supervisor = threading.Thread(target=self._supervise)
        supervisor.start()
        self.callback(supervisor.join)
        self.callback(self._ending.set)
        for name in self._roles:
            self.ready(name)

    def wait_until(self, condition, what):
        try:
            return wait_until(lambda: self._ending.is_set() or condition(), what, timeout_s=_PATIENCE_S, every_s=0.1)
        except TimeoutError as error:
            outputs = (f"--- {name}\n{process.output[-2000:]}" for name, process in self._started)
            error.add_note("\n".join([*self.complaints, *outputs]))
            raise

    def ready(self, name):
        """The role's process, once it has said that it works."""
        role = self[name]
        self.wait_until(lambda: role.process and role.process.is_ready, f"{name} to start")
        return role.process

    def command(self, *arguments):
        process = Process(arguments, self.site.folder, Machine())
        try:
            self.wait_until(lambda: process.exit_code is not None, arguments[0])
        finally:
            process.kill()
        return process

    def stop(self, process):
        process.send(signal.SIGTERM)
        self.wait_until(lambda: process.exit_code is not None, "a clean stop")

    def start_successor(self, name):
        """Return the process that goes on beside it."""
        forerunner = self.ready(name)
        with self._changing:
            self[name].ports.reverse()
            self._start(self[name])
        self.ready(name)
        return forerunner

    def change_machine(self, name, **changes):
        with self._changing:
            machine = self[name].machine = self[name].machine._replace(**changes)
            for _, process in filter(lambda started: started[0] == name, self._started):
                process.tell(machine)

    @contextlib.contextmanager
    def kept_down(self, *names):
        """Nothing restarts these roles meanwhile."""
        with self._changing:
            for name in names:
                self[name].is_wanted = False
        yield
        for name in names:
            self[name].is_wanted = True

    def coordinator(self):
        """The API that the newest term of the lease names, if it is one of those that run."""
        with contextlib.suppress(OSError, ValueError):
            lease = json.loads(max(self.site.data_dir.glob("ledger/_fleet/lease/*[0-9]")).read_bytes())
            return next((name for name in APIS if self[name].url == lease["url"]), None)

    def newest_log_entry(self):
        return max(self.site.data_dir.glob("ledger/_delta_log/*.json"))

    def close_spools(self):
        while self.spools:
            self.spools.popitem()[1].close()

    def _supervise(self):
        while not self._ending.wait(0.1):
            with self._changing:
                self._bury_the_dead()
                for role in self._roles.values():
                    is_dead = role.process is None or role.process.exit_code is not None
                    if is_dead and role.is_wanted and time.monotonic() > role.started_at_s + _RESTART_PAUSE_S:
                        self._start(role)

    def _start(self, role):
        role.start()
        self._started.append((role.name, role.process))

    def _bury_the_dead(self):
        for name, process in [each for each in self._started if each[1].exit_code is not None]:
            self._started.remove((name, process))
            with (self.folder / "processes.log").open("a") as log:
                log.write(f"--- {time.strftime('%X')} {name} ended with {process.exit_code}\n{process.output}")
            last_line = process.output.rstrip().rpartition("\n")[2]
            is_excused = process.exit_code in (0, -signal.SIGKILL) or any(cause in last_line for cause in _CAUSES)
            if not is_excused or "Traceback" in process.output or "Events may be" in process.output:
                self.complaints.append(f"{name} ended with {process.exit_code}:\n{process.output[-3000:]}")

    def _end_everything(self):
        for _, process in self._started:
            process.kill()
        self._bury_the_dead()
        self.close_spools()
