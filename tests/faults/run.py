"""Calls go through faults in a seeded order, and the books must end up equal to plain records of them.

Most calls are generated, and written to spools as a proxy would write them. Beside them, clients make real calls
through the proxies from start to end, and spend one budget after another.
"""

import itertools
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import NamedTuple

from fleetmeter_control.operations.store import LedgerWriter
from fleetmeter_core.events.admission import Budget
from fleetmeter_core.events.prices import Price
from tests.faults import judge
from tests.faults.clients import LIMIT, PER_OUTPUT_TOKEN, SPENT, Clients, Provider
from tests.faults.faults import KINDS, Kind
from tests.faults.fleet import PROXIES, Fleet
from tests.faults.reader import Reader
from tests.faults.traffic import PER_MILLION_INPUT, PER_MILLION_OUTPUT, PER_SECOND, Generated

_PAUSE_MAX_S = 0.3
# A fault may pass this many earlier ones that wait for their part of the fleet.
_OVERTAKEN_MAX = 60
# Faults strike during the recovery from earlier ones, but must not pile up on a pipeline that has stopped.
_UNRECOVERED_MAX = 100
_VALID_FROM = datetime(2026, 1, 1, tzinfo=UTC)


class Fault(NamedTuple):
    kind: Kind
    target: tuple[str, ...]
    seed: float

    @property
    def claims(self):
        return {*self.target, *self.kind.claims}


def fault_run(folder, *, kafka, call_count, fault_count, seed, log, only=()):
    """Raise AssertionError if the books are wrong, and otherwise say what was done."""
    started_at_s, dice = time.monotonic(), random.Random(seed)
    kinds = [kind for kind in KINDS if (kafka or not kind.needs_kafka) and (not only or kind.name in only)]
    faults = _deal(kinds, fault_count or len(kinds), dice)
    counts = Counter(fault.kind.name for fault in faults)
    with Provider() as provider, ThreadPoolExecutor(32) as threads, Fleet(folder, kafka=kafka) as fleet:
        fleet.prepare(provider.url)
        run = Run(fleet, Generated(seed, call_count), dice, tenant_count=150 + len(faults) // 2)
        run.strike(faults, threads, lambda line: log(f"{time.monotonic() - started_at_s:6.1f} s  {line}"))
        wrongs = run.finish(provider, torn_count=counts["tear_spool_line"])
    wrongs += fleet.complaints

    clients = run.clients
    report = (
        f"{call_count:,} generated calls and {len(clients.answered):,} real ones went through {len(faults):,} faults "
        f"of seed {seed} in {time.monotonic() - started_at_s:.0f} s, and spent {clients.spent_count} budgets. "
        f"A reader looked {run.reader.look_count} times. Not served: {_listed(clients.refusals())}. "
        f"Faults: {_listed(counts)}."
    )
    assert not wrongs, "\n".join([f"Wrong: {report}", *wrongs])
    return f"Right: {report}"


def _deal(kinds, count, dice):
    """One of each kind, and then each by its share."""
    deck = [kind for kind in kinds for _ in range(kind.share)]
    dice.shuffle(deck)
    dealt = list(itertools.islice(itertools.chain(kinds, itertools.cycle(deck)), count))
    dice.shuffle(dealt)
    return [Fault(kind, (dice.choice(kind.targets),) if kind.targets else (), dice.random()) for kind in dealt]


def _listed(counts):
    return ", ".join(f"{name}: {count}" for name, count in sorted(counts.items()))


class Run:
    def __init__(self, fleet, generated, dice, *, tenant_count):
        self.fleet, self.generated, self._dice = fleet, generated, dice
        # Each with its proxy, and from when to when.
        self.full_disks = []
        tenants = [f"team-{number}" for number in range(tenant_count)]
        by_token = {"per_million_input": PER_MILLION_INPUT, "per_million_output": PER_MILLION_OUTPUT}
        changes = (
            Price(provider="cloud", model="sim", per_million_output=PER_OUTPUT_TOKEN * 10**6, valid_from=_VALID_FROM),
            Price(provider="local", model="by-token", **by_token, valid_from=_VALID_FROM),
            Price(provider="local", model="by-second", per_second=PER_SECOND * 3, valid_from=_VALID_FROM),
            *(Budget(tenant=tenant, limit=LIMIT) for tenant in tenants),
        )
        with LedgerWriter(fleet.site.settings, "test") as writer:
            writer.store_changes(changes)
        fleet.start()
        self.insist("backup", "backup")
        self.clients = Clients(lambda proxy: fleet[proxy].url, tenants)
        self.reader = Reader(fleet.site.data_dir / "fleetmeter.duckdb", generated.call_count)
        for helper in (self.clients, self.reader):
            helper.start()
            fleet.callback(helper.stop)
        fleet.wait_until(lambda: self.clients.spent_count, "a budget to be spent")

    def strike(self, faults, threads, log):
        total, waiting, striking, sent_counts = len(faults), list(faults), {}, [0] * _UNRECOVERED_MAX
        # The right price comes late, so that calls are priced again amid the faults.
        waiting.insert(total // 2, Fault(Kind(_correct_price, 0, (), ("backup",), False), (), 0))

        def strike_one(number, fault):
            began_at_s = time.monotonic()
            fault.kind.strike(self, random.Random(fault.seed), *fault.target)
            log(f"{number} {' '.join([fault.kind.name, *fault.target])} took {time.monotonic() - began_at_s:.1f} s")

        def next_fault():
            for done in [future for future in striking if future.done()]:
                done.result()
                del striking[done]
            claimed = {claim for fault in striking.values() for claim in fault.claims}
            for fault in waiting[:_OVERTAKEN_MAX]:
                if not fault.claims & claimed:
                    return fault
                claimed |= fault.claims
            return None

        for number in range(1, total + 2):
            self.fleet.wait_until(lambda: self.reader.has_seen(sent_counts[-_UNRECOVERED_MAX]), "the pipeline")
            sent_counts.append(self.generated.call_count * number // (total + 1))
            self.spool(lambda: self.generated.records(sent_counts[-1] - self.generated.sent_count))
            time.sleep(self._dice.uniform(0, _PAUSE_MAX_S))
            waiting.remove(fault := self.fleet.wait_until(next_fault, "earlier faults to end"))
            striking[threads.submit(strike_one, number, fault)] = fault
        self.fleet.wait_until(lambda: next_fault() or not striking, "the last faults to end")

    def spool(self, records):
        with self.fleet.spooling:
            for number, record in enumerate(records()):
                spools = list(self.fleet.spools.values())
                spools[number % len(spools)].append(*record)

    def insist(self, *command):
        """Run a command again, as an operator would, for as long as it finds Kafka in trouble."""

        def succeeds():
            process = self.fleet.command(*command)
            last_line = process.output.rstrip().rpartition("\n")[2]
            is_excused = "Kafka" in last_line and "Traceback" not in process.output
            assert process.exit_code == 0 or is_excused, f"{command[0]} failed:\n{process.output}"
            return process.exit_code == 0

        self.fleet.wait_until(succeeds, command[0])

    def finish(self, provider, *, torn_count):
        """Stop the traffic, let the rest be stored, and return all that is wrong."""
        fleet, site = self.fleet, self.fleet.site
        refusal_count = self.clients.refusals()[SPENT]
        fleet.wait_until(lambda: self.clients.refusals()[SPENT] > refusal_count, "budgets to be kept after the faults")
        self.clients.stop()
        fleet.close_spools()
        nodes = (*PROXIES, "shipper") if fleet.kafka else PROXIES
        with fleet.kept_down(*nodes):
            for name in nodes:
                fleet.stop(fleet[name].process)
                if fleet.kafka:
                    fleet[name].site.ship()
            self.insist("worker", "--drain")
            self.reader.stop()
            rows, verified = site.rows(judge.LIVE_CALLS), fleet.command("verify")
        return [
            *self.reader.complaints,
            *judge.wrong_sums(site, self.generated),
            *judge.wrong_calls(rows, provider.served, self.clients.answered),
            *judge.passed_budgets(rows, self.clients),
            *judge.wrong_rejects(site, torn_count),
            *judge.wrong_refusals(self.clients.unserved, self.full_disks),
            *([f"verify says: {verified.output}"] if verified.exit_code else []),
        ]


def _correct_price(run, dice):
    """Without Kafka, a change lasts only if it is in the backup."""
    run.insist("provider", "model", "local", "by-second", "--per-second", PER_SECOND, "--from", _VALID_FROM.date())
    run.insist("backup", "backup")
