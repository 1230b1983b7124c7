"""The calls that the fault run generates, and their plain sums. Nothing here uses the product's arithmetic."""

import random
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from decimal import Decimal

PER_MILLION_INPUT = Decimal("0.15")
PER_MILLION_OUTPUT = Decimal("0.6")
PER_SECOND = Decimal("0.0004")

_CALLS_PER_RECORD = (1, 1, 1, 5, 100)
_START = datetime(2026, 6, 1, 22, tzinfo=UTC)
_LATE_SHARE = 0.01
_RESENDABLE_MAX = 5000


def token_cost(input_tokens, output_tokens):
    return (input_tokens * PER_MILLION_INPUT + output_tokens * PER_MILLION_OUTPUT) / 1_000_000


class Generated:
    """Calls numbered from 0, in records of mixed sizes. They cross a midnight, and some come a day late."""

    def __init__(self, seed, call_count):
        self.call_count, self.sent_count = call_count, 0
        self._random = random.Random(seed)
        self._spacing = timedelta(hours=4) / call_count
        self._sums = defaultdict(Counter)
        self._resendable = []

    def records(self, call_count):
        goal = self.sent_count + call_count
        while self.sent_count < goal:
            node = f"gpu-{self._random.randrange(16)}"
            size = min(self._random.choice(_CALLS_PER_RECORD), goal - self.sent_count)
            record = node, "".join(self._call(node) for _ in range(size)).encode()
            self._remember(record)
            yield record

    def earlier_records(self, count):
        """From any time since the start."""
        return self._random.choices(self._resendable, k=count)

    def totals(self):
        """By tenant and model: calls, input tokens, output tokens and cost."""
        totals = {}
        for (tenant, model), sums in self._sums.items():
            cost = token_cost(sums["input"], sums["output"]) if model == "by-token" else sums["ms"] * PER_SECOND / 1000
            totals[tenant, model] = (sums["calls"], sums["input"], sums["output"], cost)
        return totals

    def _remember(self, record):
        if len(self._resendable) < _RESENDABLE_MAX:
            self._resendable.append(record)
        elif self._random.random() < 0.05:
            self._resendable[self._random.randrange(_RESENDABLE_MAX)] = record

    def _call(self, node):
        number, draw = self.sent_count, self._random.randrange
        self.sent_count += 1
        tenant, model = f"tenant-{draw(7)}", ("by-token", "by-second")[draw(2)]
        input_tokens, output_tokens, duration_ms = draw(8000), draw(1000), draw(30_000)
        ended_at = _START + self._spacing * number - timedelta(days=self._random.random() < _LATE_SHARE)
        sent_at = ended_at - timedelta(milliseconds=duration_ms)
        sums = self._sums[tenant, model]
        sums["calls"] += 1
        sums["input"] += input_tokens
        sums["output"] += output_tokens
        sums["ms"] += duration_ms
        return (
            f'{{"type":"call","id":"{number}","node":"{node}","provider":"local","model":"{model}","tenant":"{tenant}",'
            f'"sent_at":"{sent_at.isoformat()}","ended_at":"{ended_at.isoformat()}",'
            f'"input_tokens":{input_tokens},"output_tokens":{output_tokens}}}\n'
            f'{{"type":"timing","id":"{number}","queued_ms":{draw(50)},"decode_tps":{draw(10, 90)}}}\n'
        )
