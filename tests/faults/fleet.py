"""The processes of the fault run, and the faults that can befall them."""

import contextlib
import functools
import json
import signal
import sys
import time
from pathlib import Path

from fleetmeter_transport.spool import SpoolWriter
from tests.support.processes import Daemon, free_port, wait_until
from tests.support.services import Broker
from tests.support.sites import Site, kafka_section

SESSION_TIMEOUT_S = 2

_CHECKOUT = Path(__file__).parents[2]
_MODEL_SERVER = {"prompt_tps": 100_000, "decode_tps": 1000}


class Fleet(contextlib.ExitStack):
    """Two or three workers, a compactor and a proxy. On Kafka, the proxy and a shipper each have a machine's folder."""

    def __init__(self, folder, random, *, kafka):
        super().__init__()
        self._folder, self._random, self._kafka = folder, random, kafka
        self._starters, self._daemons = {}, {}
        self._workers = ["worker-1", "worker-2"]
        self._spools = {}

    def start(self):
        self.broker = self.enter_context(Broker(self._folder / "broker")) if self._kafka else None
        kafka = self.broker and kafka_section(self.broker, session_timeout_s=SESSION_TIMEOUT_S, partitions=6)
        self.site = Site(self._folder / "ledger", kafka=kafka)
        self.nodes = [Site(self._folder / f"node-{n}", kafka=kafka) for n in (1, 2)] if kafka else [self.site]
        self._spools = {node: SpoolWriter(node.settings.spool_dir) for node in self.nodes}
        self.callback(self._end_everything)

        model_port, proxy_port = free_port(), free_port()
        model = (sys.executable, "-m", "fleetmeter_producers.simulated", json.dumps(_MODEL_SERVER), model_port)
        self.enter_context(Daemon(*model)).wait_for_port(model_port)
        self.proxy_url = f"http://127.0.0.1:{proxy_port}"
        proxy = ("proxy", "--upstream", f"http://127.0.0.1:{model_port}", "--port", proxy_port)
        self._starters = {name: _role("worker", self.site) for name in self._workers}
        self._starters |= {"compactor": _role("compactor", self.site), "proxy": lambda: self.nodes[0].start(*proxy)}
        self._starters |= {"shipper": _role("shipper", self.nodes[-1])} if kafka else {}

    def send(self, records):
        spools = list(self._spools.values())
        for key, lines in records:
            self._random.choice(spools).append(key, lines)

    def wait_until(self, condition, what):
        """Meanwhile restart whatever has died, as a supervisor would."""

        def check():
            for name, start in self._starters.items():
                if name in self._daemons and not self._daemons[name].running:
                    self._bury(name)
                if name not in self._daemons:
                    self._daemons[name] = start()
            return condition()

        try:
            wait_until(check, what, timeout_s=180)
        except TimeoutError as error:
            error.add_note("".join(f"--- {name}\n{daemon.output}" for name, daemon in self._daemons.items()))
            raise

    def running(self, name):
        """A process that has got as far as its first line."""
        self.wait_until(lambda: self._daemons[name].output, f"{name} to start")
        return self._daemons[name]

    def stop_proxy(self):
        """A proxy that has started again has also recorded the calls that were in flight when it was killed."""
        assert self.running("proxy").stop() == 0
        self._bury("proxy")
        del self._starters["proxy"]

    def faults(self):
        everywhere = [self.kill_proxy, self.kill_worker, self.kill_compactor, self.freeze_worker, self.join_or_leave]
        everywhere += [self.fail_commit, self.resend, self.tear_spool_line]
        return everywhere + [self.kill_shipper, self.kill_broker] * self._kafka

    # Each fault lets traffic flow, by calling `traffic.more()`, while it lasts.

    def kill_proxy(self, traffic):
        self.running("proxy").kill()
        traffic.more()

    def kill_shipper(self, traffic):
        self.running("shipper").kill()
        traffic.more()

    def kill_worker(self, traffic):
        """At any moment, or on either side of its commit."""
        if self._random.random() < 0.5:
            self.running(self._random.choice(self._workers)).kill()
            traffic.more()
        else:
            self._order("worker", "die", traffic)

    def kill_compactor(self, traffic):
        self._order("compactor", "die", traffic)

    def fail_commit(self, traffic):
        """Before it is made, or after it, so that the worker cannot tell which."""
        self._order("worker", "fail", traffic)

    def kill_broker(self, traffic):
        self.broker.kill()
        traffic.more()
        self.broker.start()

    def freeze_worker(self, traffic):
        worker = self.running(self._random.choice(self._workers))
        worker.send(signal.SIGSTOP)
        traffic.more()
        time.sleep(SESSION_TIMEOUT_S * 2)
        worker.send(signal.SIGCONT)

    def join_or_leave(self, traffic):
        if "worker-3" in self._workers:
            assert self.running("worker-3").stop() == 0
            self._bury("worker-3")
            self._workers.remove("worker-3")
            del self._starters["worker-3"]
        else:
            self._workers.append("worker-3")
            self._starters["worker-3"] = _role("worker", self.site)
        traffic.more()

    def resend(self, traffic):
        self.send(traffic.earlier_records())
        traffic.more()

    def tear_spool_line(self, traffic):
        """A writer dies part of the way through a record, and its successor sends the record again."""
        node = self._random.choice(self.nodes)
        [(key, lines)] = traffic.earlier_records(1)
        spool = self._spools[node]
        spool.close()
        header = b'{"type":"record","key":"%b","size":%d}\n' % (key.encode(), len(lines))
        with max(spool.partition.glob("*.ndjson")).open("ab") as segment:
            segment.write((header + lines)[: self._random.randrange(1, len(header) + len(lines))])
        self._spools[node] = SpoolWriter(node.settings.spool_dir)
        self.send([(key, lines)])
        traffic.more()

    def _order(self, role, action, traffic):
        order = self.site.folder / f"{role}.{action}-{self._random.choice(['before', 'after'])}.order"
        order.touch()
        traffic.more()
        self.wait_until(lambda: not order.exists(), order.name)

    def _bury(self, name):
        daemon = self._daemons.pop(name)
        daemon.kill()
        # A process may be killed, or fail for a cause that the run gave it, and must say no more than that.
        excused = ("the fault run failed this commit", "Kafka")
        last_line = daemon.output.rstrip().rpartition("\n")[2]
        assert "Traceback" not in daemon.output and "Events may be" not in daemon.output, f"{name}:\n{daemon.output}"
        assert daemon.process.returncode <= 0 or any(cause in last_line for cause in excused), f"{name}: {last_line}"

    def _end_everything(self):
        for daemon in self._daemons.values():
            daemon.kill()
        for spool in self._spools.values():
            spool.close()
        for name in list(self._daemons):
            self._bury(name)


def _role(name, site):
    command = (sys.executable, "-m", "tests.faults.roles", name)
    return functools.partial(Daemon, *command, cwd=site.folder, env={"PYTHONPATH": _CHECKOUT})
