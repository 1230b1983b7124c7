"""What `size` takes from recorded calls: a node's speeds, and the traffic at its busiest."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np
from msgspec.structs import replace

from fleetmeter_core.capacity.simulation import SimulatedCall
from fleetmeter_core.capacity.speeds import LEVEL_CALLS_MIN, token_seconds
from fleetmeter_core.events.capacity import CONCURRENCY_MAX, Level, Profile
from fleetmeter_core.times import from_microseconds
from fleetmeter_warehouse.reports.capacity.queries import CallWindow, fetch_file_groups, recorded_range
from fleetmeter_warehouse.reports.capacity.rates import FittedServer, fitted_servers, start_of_last_calls
from fleetmeter_warehouse.reports.file_groups import added_up
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.rollups import HOUR_US

PEAK_CALLS_MAX = 3000
# A level with less of a node's calls is a rare moment, and no count of slots to plan on.
LEVEL_SHARE_MIN = 0.01
# Fitted rates that miss the measured speeds by more than this, on average, do not describe the server.
FIT_ERROR_MAX = 0.2

_LEVEL_SUMS = ("calls", "prompt_tokens", "prompt_s", "decode_tokens", "decode_s")


@dataclass(frozen=True)
class Peak:
    """The densest run of calls in the hour that held the most work."""

    began_at: datetime
    requests: list[SimulatedCall]
    gaps_s: list[float]


class Recorded:
    """One model's local calls in a range: of the model that is named, or else of the one with the most on `node`."""

    def __init__(self, reader: Reader, period: TimeRange, model: str | None, node: str | None = None) -> None:
        self._reader = reader
        self._since, self._until = recorded_range(reader.snapshot, period)
        hours = list(
            reader.rows_of(fetch_file_groups(reader, "hours", TimeRange(self._since, self._until), model=model))
        )
        self.model = model or _heaviest((it["model"], it["calls"]) for it in hours if node in (None, it["node"]))
        self._hours = [hour for hour in hours if hour["model"] == self.model]
        self.calls = sum(hour["calls"] for hour in self._hours)

    def span_s(self, hour: int | None = None) -> float:
        """From the first call to the last, or the part of that which is in one hour. It is at least a second."""
        first_us: int = min(each["first_us"] for each in self._hours)
        last_us: int = max(each["last_us"] for each in self._hours)
        if hour is not None:
            first_us, last_us = max(first_us, hour * HOUR_US), min(last_us, (hour + 1) * HOUR_US)
        return max((last_us - first_us) / 1e6, 1)

    def busiest_node(self, **wanted: str | None) -> tuple[str, str | None, str | None] | None:
        """Of those with the wanted node, hardware and quantization, the one that measured the most speeds."""
        return _heaviest(
            ((hour["node"], hour["hardware"], hour["quantization"]), hour["speed_calls"])
            for hour in self._hours
            if hour["speed_calls"] and all(value in (None, hour[name]) for name, value in wanted.items())
        )

    def profile(self, node: str, hardware: str | None, quantization: str | None) -> Profile | None:
        """None if the calls measured no prompt speed."""
        assert self.model
        stack: dict[str, Any] = {"model": self.model, "node": node, "hardware": hardware, "quantization": quantization}
        period = TimeRange(self._since, self._until)
        parts = fetch_file_groups(self._reader, "levels", period, concurrency_max=CONCURRENCY_MAX, **stack)
        rows = added_up([parts.drop_columns("prompt_tokens_max")], _LEVEL_SUMS).sort_by("concurrency").to_pylist()
        prompt_s = sum(row["prompt_s"] or 0 for row in rows)
        calls_min = max(LEVEL_CALLS_MIN, LEVEL_SHARE_MIN * sum(row["calls"] for row in rows))
        rows_with_speed = [row for row in rows if row["decode_s"] and row["decode_tokens"]]
        if not prompt_s or not rows_with_speed:
            return None
        overall_prompt_tps = sum(row["prompt_tokens"] or 0 for row in rows) / prompt_s
        levels = (
            Level(
                concurrency=row["concurrency"],
                prompt_tps=row["prompt_tokens"] / row["prompt_s"] if row["prompt_s"] else overall_prompt_tps,
                decode_tps=row["decode_tokens"] / row["decode_s"],
            )
            for row in [row for row in rows_with_speed if row["calls"] >= calls_min] or rows_with_speed
        )
        hours = [hour for hour in self._hours if all(hour[name] == value for name, value in stack.items())]
        newest = max(hours, key=lambda hour: hour["last_us"])
        longest = max(parts["prompt_tokens_max"].to_pylist())
        measured = Profile(**stack, levels=tuple(levels), prompt_tokens_max=longest, gpus=newest["server_gpus"])
        start_us = start_of_last_calls((hour["first_us"], hour["calls"]) for hour in hours)
        window = CallWindow(node, self.model, from_microseconds(start_us), from_microseconds(newest["last_us"]))
        [server] = fitted_servers(self._reader, [window])
        return _by_work(measured, server) if server and _describes(server, rows_with_speed) else measured

    def upstream(self, node: str | None) -> str | None:
        """The one that ran most of the calls on that node."""
        return _heaviest((hour["upstream"], hour["calls"]) for hour in self._hours if hour["node"] == node)

    def peak(self, speeds: Level) -> Peak | None:
        """None if no call has token counts."""
        hour = _heaviest(
            (hour["hour"], hour["prompt_tokens"] / speeds.prompt_tps + hour["output_tokens"] / speeds.decode_tps)
            for hour in self._hours
        )
        if hour is None:
            return None
        start, end = from_microseconds(hour * HOUR_US), from_microseconds((hour + 1) * HOUR_US)
        period = TimeRange(max(start, self._since), min(end, self._until))
        calls = fetch_file_groups(self._reader, "arrivals", period, model=self.model)
        calls = calls.sort_by([(name, "ascending") for name in ("arrived_s", "prompt_tokens", "output_tokens")])
        if not len(calls):
            return None
        arrived_s = calls["arrived_s"].to_numpy()
        count = min(len(calls), PEAK_CALLS_MAX)
        first = int(np.argmin(arrived_s[count - 1 :] - arrived_s[: len(calls) - count + 1]))
        gaps_s = np.diff(arrived_s[first : first + count]).tolist()
        # The run is replayed in a loop. If it is the whole hour's, the hour's idle time comes between two rounds.
        rest_s = self.span_s(hour) - sum(gaps_s) if count == len(calls) else 0
        gaps_s.insert(0, max(rest_s, sum(gaps_s) / max(count - 1, 1)))
        requests = [SimulatedCall(**row) for row in calls.slice(first, count).drop_columns("arrived_s").to_pylist()]
        return Peak(from_microseconds(int(arrived_s[first] * 1e6)), requests, gaps_s)


def _describes(server: FittedServer, levels: list[dict[str, Any]]) -> bool:
    """It does not where the ledger has only some of the calls, or where many of them wait inside the server."""
    if not (server.rates.steps and server.rates.prompt):
        return False
    errors = [
        math.log(
            token_seconds(server.work, server.rates, level["concurrency"]) * level["decode_tokens"] / level["decode_s"]
        )
        for level in levels
    ]
    return bool(abs(np.average(errors, weights=[level["calls"] for level in levels])) <= FIT_ERROR_MAX)


def _by_work(measured: Profile, server: FittedServer) -> Profile:
    """Measured speeds hold the stalls and the contexts of the recorded calls. These hold for calls of any size."""
    rates = server.rates
    counts = sorted({1, *(level.concurrency for level in measured.levels)})
    return replace(
        measured,
        levels=tuple(
            Level(concurrency=count, prompt_tps=1 / rates.prompt / count, decode_tps=1 / rates.steps)
            for count in counts
        ),
        prompt_drag=rates.attention / rates.prompt,
        decode_drag=rates.context / rates.steps,
        prefill_stall=1,
    )


def _heaviest[Key](weights: Iterable[tuple[Key, float]]) -> Key | None:
    totals: defaultdict[Key, float] = defaultdict(float)
    for key, weight in weights:
        totals[key] += weight
    return max(sorted(totals, key=str), key=totals.__getitem__, default=None)
