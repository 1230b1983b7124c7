"""Calls go through faults in a seeded order, and the ledger must end up equal to a plain sum of them.

Most calls are generated, and written to the nodes' spools as a proxy would write them. Beside them, a client makes
real calls through a real proxy from start to end.
"""

import itertools
import random
import time
from collections import Counter
from datetime import UTC, datetime

from fleetmeter_control.operations.store import LedgerWriter
from fleetmeter_core.events.prices import Price
from fleetmeter_streams.step import GAP_REASON
from tests.faults.fleet import Fleet
from tests.faults.reader import Reader
from tests.faults.traffic import (
    LIVE_TENANT,
    PER_MILLION_INPUT,
    PER_MILLION_OUTPUT,
    PER_SECOND,
    Client,
    Generated,
    token_cost,
)

_PAUSE_MAX_S = 1
_RESENT_RECORDS = 200


class Traffic:
    """Hands the generated calls out in equal portions: one before each fault, and one during it."""

    def __init__(self, fleet, seed, call_count, fault_count):
        self.generated = Generated(seed, call_count)
        self._fleet = fleet
        self._goals = (call_count * portion // (2 * fault_count) for portion in itertools.count(1))

    def more(self):
        self._fleet.send(self.generated.records(next(self._goals) - self.generated.sent_count))

    def earlier_records(self, count=_RESENT_RECORDS):
        return self.generated.earlier_records(count)


def fault_run(folder, *, kafka, call_count, fault_count, seed, log):
    """Raise AssertionError if the books are wrong, and otherwise say what was done."""
    started_at_s = time.monotonic()
    dice = random.Random(seed)
    with Fleet(folder, dice, kafka=kafka) as fleet:
        fleet.start()
        faults = list(itertools.islice(itertools.cycle(fleet.faults()), fault_count))
        dice.shuffle(faults)
        traffic = Traffic(fleet, seed, call_count, fault_count)
        _set_prices(fleet.site, PER_SECOND * 3)
        client, reader = Client(fleet.proxy_url), Reader(fleet.site.data_dir / "fleetmeter.duckdb", call_count)
        for thread in (client, reader):
            thread.start()
            fleet.callback(thread.stopping.set)

        sent_before = 0
        for number, fault in enumerate(faults, 1):
            # A fault may strike during the recovery from the one before, but not pile up on a dead pipeline.
            fleet.wait_until(lambda count=sent_before: reader.has_seen(count) and client.answered, "the pipeline")
            sent_before = traffic.generated.sent_count
            traffic.more()
            time.sleep(dice.uniform(0, _PAUSE_MAX_S))
            log(f"{time.monotonic() - started_at_s:6.1f} s  fault {number} of seed {seed}: {fault.__name__}")
            fault(traffic)
            if number == fault_count // 2:
                # The right price comes late, so that calls are priced again amid the faults.
                _set_prices(fleet.site, PER_SECOND)

        client.stopping.set()
        client.join()
        fleet.stop_proxy()
        if kafka:
            # The proxy's machine may still hold what it had no time to ship.
            fleet.nodes[0].ship()
        fleet.wait_until(lambda: reader.has_seen(call_count), "every call")
        fleet.wait_until(lambda: client.answered.keys() <= _live_calls(fleet.site).keys(), "every live call")
        reader.stopping.set()
        reader.join()
        assert reader.has_seen(call_count)
        counts = Counter(fault.__name__ for fault in faults)
        _judge(fleet.site, traffic.generated, client, torn_count=counts["tear_spool_line"])

    cost = sum(total[-1] for total in traffic.generated.totals().values())
    return (
        f"Right: {call_count:,} generated calls costing {cost} and {len(client.answered):,} real ones went through "
        f"{fault_count} faults in {time.monotonic() - started_at_s:.0f} s. A reader looked {reader.look_count} times. "
        f"Faults: {', '.join(f'{count} {name}' for name, count in sorted(counts.items()))}."
    )


def _set_prices(site, per_second):
    scope = {"provider": "local", "valid_from": datetime(2026, 1, 1, tzinfo=UTC)}
    by_token = {"per_million_input": PER_MILLION_INPUT, "per_million_output": PER_MILLION_OUTPUT}
    prices = [Price(model=model, **by_token, **scope) for model in ("by-token", "sim")]
    with LedgerWriter(site.settings, "test") as writer:
        writer.store_changes([*prices, Price(model="by-second", per_second=per_second, **scope)])


def _live_calls(site):
    calls = site.rows(
        f"SELECT job, outcome, input_tokens, output_tokens, cost FROM calls WHERE tenant = '{LIVE_TENANT}'"
    )
    by_job = {call.pop("job"): call for call in calls}
    assert len(by_job) == len(calls), "A live call was stored twice"
    return by_job


def _judge(site, generated, client, *, torn_count):
    stored = site.rows(
        "SELECT tenant, model, count(*), sum(input_tokens), sum(output_tokens), sum(cost) "
        f"FROM calls WHERE tenant != '{LIVE_TENANT}' GROUP BY ALL"
    )
    totals = {(tenant, model): tuple(sums) for tenant, model, *sums in map(dict.values, stored)}
    assert totals == generated.totals(), f"The ledger has {totals}, and the plain sum {generated.totals()}"

    assert not client.refused, f"The proxy refused calls: {client.refused}"
    live = _live_calls(site)
    for job, tokens in client.answered.items():
        assert tuple(live[job].values()) == ("ok", *tokens, token_cost(*tokens)), f"{job} got {tokens}: {live[job]}"

    reasons = site.column("SELECT reason FROM rejects")
    assert len(reasons) >= torn_count, f"{torn_count} lines were torn, but the rejects are {reasons}"
    assert not [reason for reason in reasons if GAP_REASON in reason or "other contents" in reason], reasons
    site.run("verify", timeout_s=300)
