"""The faults. Several go on at once, so each claims the parts of the fleet that it needs to itself."""

import contextlib
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from fleetmeter_transport.spool import SpoolWriter
from tests.faults.fleet import APIS, AT_THE_LEDGER, PROXIES, SESSION_TIMEOUT_S, WORKERS

_DAY_S = 86_400
_CLOCK_JUMPS_S = (-400 * _DAY_S, -3 * _DAY_S, -7200, 7200, 3 * _DAY_S, 400 * _DAY_S)
_TORN_FILES = ("_delta_log/*.checkpoint.parquet", "_delta_log/_last_checkpoint", "_fleet/lease/*", "_fleet/*.json")


class Kind(NamedTuple):
    strike: Callable
    # How many there are in a full deck. Those that are slow, or stop much of the fleet, are rarer.
    share: int
    # It befalls one of these, which it claims, along with `claims`.
    targets: tuple[str, ...]
    claims: tuple[str, ...]
    needs_kafka: bool

    @property
    def name(self):
        return self.strike.__name__


KINDS = []


def fault(share, *, on=(), claims=(), needs_kafka=False):
    return lambda strike: KINDS.append(Kind(strike, share, on, claims, needs_kafka))


@fault(12, on=PROXIES)
def kill_proxy(run, dice, name):
    _kill(run, name)


@fault(6, on=WORKERS)
def kill_worker(run, dice, name):
    _kill(run, name)


@fault(8, on=("shipper",), needs_kafka=True)
def kill_shipper(run, dice, name):
    _kill(run, name)


@fault(4, claims=APIS)
def kill_coordinator(run, dice):
    _kill(run, _coordinator(run))


@fault(1, claims=("brokers",), needs_kafka=True)
def kill_broker(run, dice):
    broker = dice.choice(run.fleet.cluster.brokers)
    broker.kill()
    broker.start()


@fault(4, claims=("worker's order",))
def kill_worker_at_commit(run, dice):
    _order(run, dice, "worker", "die")


@fault(2, claims=("compactor's order",))
def kill_compactor_at_commit(run, dice):
    _order(run, dice, "compactor", "die")


@fault(4, claims=("worker's order",))
def fail_commit(run, dice):
    """Before it is made, or after it, so that the worker cannot tell which."""
    _order(run, dice, "worker", "fail")


@fault(8, on=WORKERS)
def freeze_worker(run, dice, name):
    with _frozen(run.fleet.ready(name)):
        time.sleep(SESSION_TIMEOUT_S * dice.uniform(1, 2))


@fault(3, claims=APIS)
def freeze_coordinator(run, dice):
    """Until the other has taken over, and granted money."""
    name = _coordinator(run)
    with _frozen(run.fleet.ready(name)):
        run.fleet.wait_until(lambda: run.fleet.coordinator() not in (name, None), "a takeover")
        time.sleep(dice.uniform(0, 2))


@fault(2, claims=("brokers",), needs_kafka=True)
def freeze_broker(run, dice):
    with _frozen(dice.choice(run.fleet.cluster.brokers).daemon):
        time.sleep(dice.uniform(1, 8))


@fault(3, on=WORKERS)
def leave_and_join(run, dice, name):
    process = run.fleet.ready(name)
    with run.fleet.kept_down(name):
        run.fleet.stop(process)
        time.sleep(dice.uniform(0, 2))
    run.fleet.ready(name)


@fault(9, on=(*PROXIES, *APIS, *WORKERS))
def overlap_restart(run, dice, name):
    forerunner = run.fleet.start_successor(name)
    time.sleep(dice.uniform(0, 1))
    run.fleet.stop(forerunner)


@fault(36, claims=("clocks",))
def jump_clock(run, dice):
    """And back. One machine's at a time, since the fleet goes by what most of them say."""
    name = dice.choice((*PROXIES, *APIS, *WORKERS))
    run.fleet.change_machine(name, clock_offset_s=dice.choice(_CLOCK_JUMPS_S))
    time.sleep(dice.choice((0.6, 0.8, 1, 1.5, 2, 6)))
    run.fleet.change_machine(name, clock_offset_s=0)


@fault(20, on=PROXIES)
def fill_node_disk(run, dice, name):
    run.fleet.ready(name)
    began_at_s = time.monotonic()
    _fill_disks(run, [name], dice.uniform(0.5, 1.5))
    run.fleet.wait_until(lambda: not run.clients.call(name), f"{name} to serve again")
    run.full_disks.append((name, began_at_s, time.monotonic()))


@fault(2, claims=(*AT_THE_LEDGER, "backup"))
def fill_ledger_disk(run, dice):
    _fill_disks(run, AT_THE_LEDGER, dice.uniform(2, 6))


@fault(2, claims=("backup",))
def restore(run, dice):
    """While all else runs. The backup is from the restore before, so the ledger goes back a long way."""
    with run.reader.going_back(lambda: int(run.fleet.newest_log_entry().stem)):
        run.insist("restore", "backup")
    run.insist("backup", "backup")


@fault(2, claims=(*AT_THE_LEDGER, "backup"))
def tear_ledger_files(run, dice):
    """A power cut where the ledger is leaves part of the log entry that was being written, and of two other files."""
    ledger = run.fleet.site.data_dir / "ledger"

    def part_of(path):
        return path.read_bytes()[: int(path.stat().st_size * dice.uniform(0, 0.9))]

    with run.fleet.kept_down(*AT_THE_LEDGER):
        for name in AT_THE_LEDGER:
            run.fleet[name].process.kill()
        newest = run.fleet.newest_log_entry()
        newest.with_stem(f"{int(newest.stem) + 1:020}").write_bytes(part_of(newest))
        for pattern in dice.sample(_TORN_FILES, 2):
            if path := max(ledger.glob(pattern), default=None):
                path.write_bytes(part_of(path))
    for name in AT_THE_LEDGER:
        run.fleet.ready(name)


@fault(36)
def tear_spool_line(run, dice):
    """A writer dies part of the way through a record, and its successor sends the record again."""
    spools = run.fleet.spools
    with run.fleet.spooling:
        site = dice.choice(list(spools))
        [(key, lines)] = run.generated.earlier_records(1)
        spools[site].close()
        header = b'{"type":"record","key":"%b","size":%d}\n' % (key.encode(), len(lines))
        with max(spools[site].partition.glob("*.ndjson")).open("ab") as segment:
            segment.write((header + lines)[: dice.randrange(1, len(header) + len(lines))])
        spools[site] = SpoolWriter(site.settings.spool_dir)
        spools[site].append(key, lines)


@fault(36)
def resend(run, dice):
    run.spool(lambda: run.generated.earlier_records(20))


def _kill(run, name):
    run.fleet.ready(name).kill()
    time.sleep(0.2)
    run.fleet.ready(name)


def _coordinator(run):
    for name in APIS:
        run.fleet.ready(name)
    return run.fleet.wait_until(run.fleet.coordinator, "a coordinator")


def _order(run, dice, role, action):
    order = run.fleet.site.folder / f"{role}.{action}-{dice.choice(['before', 'after'])}.order"
    order.touch()
    run.fleet.wait_until(lambda: not order.exists(), order.name)


def _fill_disks(run, names, seconds):
    for name in names:
        run.fleet.change_machine(name, disk_is_full=True)
    time.sleep(seconds)
    for name in names:
        run.fleet.change_machine(name, disk_is_full=False)


@contextlib.contextmanager
def _frozen(process):
    process.send(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send(signal.SIGCONT)
