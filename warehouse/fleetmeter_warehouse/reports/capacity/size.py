"""How many nodes a workload needs, and what they cost."""

import math
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from decimal import Decimal
from typing import Literal

from msgspec.structs import replace

from fleetmeter_core.capacity.question import Question
from fleetmeter_core.capacity.simulation import ABANDONED_AT_SHARE, Agents, Arrivals, SimulatedCall, p95
from fleetmeter_core.capacity.sizer import POOL_NODES_MAX, SPEED_DOUBT, Plan, Sizer, Target, Workload, varied
from fleetmeter_core.events.capacity import Profile
from fleetmeter_core.events.finance import HOURS_PER_MONTH, NodeCost
from fleetmeter_core.history import node_cost_at
from fleetmeter_core.price_book import Scope, rates_of
from fleetmeter_core.tariff import Circumstances, charge, from_picos
from fleetmeter_warehouse.reports.capacity.hardware import Hardware
from fleetmeter_warehouse.reports.capacity.queries import DEFAULT_SPAN, recorded_range
from fleetmeter_warehouse.reports.capacity.recorded import Recorded
from fleetmeter_warehouse.reports.ranges import BadParameter, TimeRange, quoted
from fleetmeter_warehouse.reports.reader import Reader

# A rate by the month comes back from its hourly one only to about this many places.
COST_PLACES = 6
# For agents that nothing is known of: a coding agent's step.
DEFAULT_REQUEST = SimulatedCall(prompt_tokens=8000, cached_tokens=7000, output_tokens=300)
DEFAULT_SPREAD = 0.5
DEFAULT_RETRY_RATE = 0.02
# Without a target, the first token may take this long, or twice what it takes on an idle node if that is longer.
DEFAULT_FIRST_TOKEN_S = 2


@dataclass(frozen=True)
class Sizing:
    model: str
    hardware: str | None
    quantization: str | None
    speeds_from: Literal["profile", "calls"]
    nodes: int
    nodes_low: int
    nodes_high: int | None
    slots: int
    gpus: int
    gpus_low: int
    gpus_high: int | None
    kv_cache_tokens: int | None
    meets_target: bool
    target_first_token_s: float | None
    queued_p95_ms: float
    first_token_p95_ms: float
    latency_p50_ms: float
    latency_p95_ms: float
    calls_per_second: float
    output_tps: float
    utilization: float
    gpu_utilization: float
    per_gpu_hour: Decimal | None
    monthly_cost: Decimal | None
    monthly_cost_low: Decimal | None
    monthly_cost_high: Decimal | None
    calls_per_month: int
    cloud_model: str | None
    cloud_monthly_cost: Decimal | None
    break_even_calls_per_month: int | None
    assumptions: list[str]
    beyond_measured: list[str]


def size(reader: Reader, period: TimeRange, question: Question) -> Sizing:
    _check(question)
    return _Study(reader, period, question).sizing()


def _check(question: Question) -> None:
    for option in fields(question):
        value, low, high = getattr(question, option.name), option.metadata["ge"], option.metadata["le"]
        if value is not None and low is not None and not (value == value and low <= value <= high):
            raise BadParameter(option.name, f"must be from {low:,} to {high:,}.")
    if question.agents and question.growth:
        raise BadParameter("growth", "it scales recorded traffic, so it cannot go with agents.")
    if question.think_s is not None and not question.agents:
        raise BadParameter("think_s", "it needs agents.")
    if (question.prompt_tokens is None) != (question.output_tokens is None):
        raise BadParameter("prompt_tokens", "it goes with the output tokens. Give both or neither.")
    if question.prompt_tokens is None and (question.cached_tokens or question.spread):
        raise BadParameter("prompt_tokens", "cached tokens and a spread need it, and the output tokens.")
    if (question.cached_tokens or 0) > (question.prompt_tokens or 0):
        raise BadParameter("cached_tokens", "they are part of the prompt tokens, so there cannot be more of them.")


class _Study:
    """Each step notes what it took for granted."""

    def __init__(self, reader: Reader, period: TimeRange, question: Question) -> None:
        self._reader, self._question = reader, question
        self._assumptions: list[str] = []
        self._beyond: list[str] = []
        self._now = datetime.now(UTC)
        self._recorded = Recorded(reader, period, question.model, question.node)
        # A server that was only probed has samples and no calls.
        since = recorded_range(reader.snapshot, period)[0] if self._recorded.calls else self._now - DEFAULT_SPAN
        self._hardware = Hardware(reader, since, period.until or self._now)
        profile, self._speeds_from = self._speeds()
        self._profile = replace(profile, kv_cache_tokens=self._kv_cache_tokens(profile))
        self._workload = self._find_workload()

    def sizing(self) -> Sizing:
        profile, workload = self._profile, self._workload
        cloud_per_call = self._cloud_cost_per_call()
        self._check_calls_fit()
        sizer = Sizer(profile, workload, self._reader.check_not_stopped)
        target = self._target(sizer)
        plan = self._plan(sizer, target)
        low, high = (plan.nodes, plan.nodes) if self._question.nodes else sizer.node_range(target, plan)
        self._note_limits(plan)
        gpus, per_gpu_hour = self._price()
        cost, cost_low, cost_high = (
            None
            if per_gpu_hour is None or nodes is None
            else round(per_gpu_hour * gpus * nodes * HOURS_PER_MONTH, COST_PLACES)
            for nodes in (plan.nodes, low, high)
        )
        calls_per_month = self._calls_per_month(plan)
        found = plan.prediction
        return Sizing(
            model=profile.model,
            hardware=profile.hardware,
            quantization=profile.quantization,
            speeds_from=self._speeds_from,
            nodes=plan.nodes,
            nodes_low=low,
            nodes_high=high,
            slots=plan.slots,
            gpus=math.ceil(gpus * plan.nodes),
            gpus_low=math.ceil(gpus * low),
            gpus_high=high and math.ceil(gpus * high),
            kv_cache_tokens=profile.kv_cache_tokens,
            meets_target=plan.meets_target,
            target_first_token_s=target.first_token_s if math.isfinite(target.first_token_s) else None,
            queued_p95_ms=round(found.queued_p95_s * 1000, 1),
            first_token_p95_ms=round(found.first_token_p95_s * 1000, 1),
            latency_p50_ms=round(found.latency_p50_s * 1000, 1),
            latency_p95_ms=round(found.latency_p95_s * 1000, 1),
            calls_per_second=round(found.calls_per_second, 4),
            output_tps=round(found.output_tps, 2),
            utilization=round(found.utilization, 3),
            gpu_utilization=round(found.gpu_utilization, 3),
            per_gpu_hour=per_gpu_hour,
            monthly_cost=cost,
            monthly_cost_low=cost_low,
            monthly_cost_high=cost_high,
            calls_per_month=calls_per_month,
            cloud_model=self._question.against,
            cloud_monthly_cost=None if cloud_per_call is None else cloud_per_call * calls_per_month,
            break_even_calls_per_month=math.ceil(cost / cloud_per_call)
            if cloud_per_call and cost is not None
            else None,
            assumptions=self._assumptions,
            beyond_measured=self._beyond,
        )

    def _speeds(self) -> tuple[Profile, Literal["profile", "calls"]]:
        question, recorded = self._question, self._recorded
        wanted = {"node": question.node, "hardware": question.hardware, "quantization": question.quantization}
        if question.speeds_from != "calls":
            for profile in reversed(self._reader.snapshot.controls(Profile)):
                if all(
                    value in (None, getattr(profile, name))
                    for name, value in (wanted | {"model": recorded.model}).items()
                ):
                    self._assumptions.append(f"Speeds are those of the probe of {profile.when:%Y-%m-%d %H:%M} UTC.")
                    return profile, "profile"
        stack = recorded.busiest_node(**wanted) if question.speeds_from != "profile" else None
        if stack and (measured := recorded.profile(*stack)):
            self._assumptions.append(f"Speeds are those of the calls recorded on {measured.node}.")
            return measured, "calls"
        named = [f"{name} {quoted(value)}" for name, value in ({"model": recorded.model} | wanted).items() if value]
        raise BadParameter(
            "model",
            f"no {question.speeds_from or 'profile or recorded calls'} with prompt and decode speeds for "
            f"{', '.join(named) or 'any model'}. `fleetmeter probe URL` measures a server.",
        )

    def _kv_cache_tokens(self, profile: Profile) -> int | None:
        sampled = [cache.tokens for cache in self._hardware.kv_caches(profile.node, profile.model) if cache.tokens]
        tokens = self._question.kv_cache_tokens or profile.kv_cache_tokens or min(sampled, default=None)
        self._assumptions.append(
            f"A node's KV cache holds {tokens:,} tokens, and a running call takes all of its own, shared or not."
            if tokens
            else "The size of the KV cache is not known, so a node is taken to hold a call in every slot."
        )
        return tokens

    def _find_workload(self) -> Workload:
        question, recorded = self._question, self._recorded
        peak = recorded.peak(self._profile.levels[-1])
        source: Agents | Arrivals
        if question.agents:
            source = Agents(question.agents, question.think_s or 0)
            pause = f"pause about {source.think_s:g} s" if source.think_s else "do not pause"
            self._assumptions.append(f"{source.count:,} agents work around the clock, and {pause} between calls.")
        elif peak:
            growth = question.growth or 1
            source = Arrivals([gap_s / growth for gap_s in peak.gaps_s])
            self._assumptions.append(
                f"Traffic is the busiest {len(peak.requests):,} recorded calls, from {peak.began_at:%Y-%m-%d %H:%M} "
                f"UTC, replayed at {growth:g} times their pace."
            )
        else:
            problem = f"the range holds no traffic of {quoted(self._profile.model)} to replay, so say how many agents."
            raise BadParameter("agents", problem)
        if peak and not question.prompt_tokens:
            self._assumptions.append("Prompts, cache hits, replies and retries are those of the busiest recorded hour.")
            return Workload(peak.requests, source, self._retry_rate(0))
        return Workload(self._described_requests(), source, self._retry_rate(DEFAULT_RETRY_RATE))

    def _described_requests(self) -> list[SimulatedCall]:
        question = self._question
        request, spread = DEFAULT_REQUEST, DEFAULT_SPREAD
        if question.prompt_tokens and question.output_tokens:
            request = SimulatedCall(question.prompt_tokens, question.cached_tokens or 0, question.output_tokens)
            spread = question.spread or 0
        self._assumptions.append(
            f"A call has {request.prompt_tokens:,} prompt tokens, {request.cached_tokens:,} of them cached, and "
            f"{request.output_tokens:,} reply tokens" + (f", give or take {spread:.0%}." if spread else ".")
        )
        return varied(request, spread)

    def _retry_rate(self, default: float) -> float:
        rate = default if self._question.retry_rate is None else self._question.retry_rate
        if rate:
            trial = self._profile.retry
            cost = f"{trial.cost_ratio:.0%} of a cold prompt, as probed" if trial else "a whole cold prompt"
            self._assumptions.append(
                f"{rate:.1%} of requests are given up {ABANDONED_AT_SHARE:.0%} into their prompt. A retry costs {cost}."
            )
        return rate

    def _check_calls_fit(self) -> None:
        held, needed = self._profile.kv_cache_tokens, p95([each.kv_cache_tokens for each in self._workload.requests])
        if held and needed > held:
            problem = f"calls reach {needed:,} tokens, and a node's KV cache holds {held:,}. No number of nodes helps."
            raise BadParameter("kv_cache_tokens", problem)

    def _target(self, sizer: Sizer) -> Target:
        question, alone = self._question, sizer.unloaded()
        target = Target(question.first_token_s or math.inf, question.latency_s or math.inf)
        if not question.first_token_s and not question.latency_s:
            target = Target(max(DEFAULT_FIRST_TOKEN_S, math.ceil(2 * alone.first_token_p95_s)))
            self._assumptions.append(f"With no target given, it is a p95 first token of {target.first_token_s:g} s.")
        for name, limit_s, alone_s in (
            ("first_token_s", target.first_token_s, alone.first_token_p95_s),
            ("latency_s", target.latency_s, alone.latency_p95_s),
        ):
            if alone_s > limit_s and not question.nodes:
                problem = (
                    f"no number of these nodes meets {limit_s:g} s: with a node to itself, p95 is {alone_s:.3g} s."
                )
                raise BadParameter(name, problem)
        return target

    def _plan(self, sizer: Sizer, target: Target) -> Plan:
        question = self._question
        slot_choices = [question.slots] if question.slots else sizer.slot_choices()
        if question.nodes:
            return sizer.best_on(target, question.nodes, slot_choices)
        plan = sizer.smallest(target, slot_choices)
        if plan is None:
            raise BadParameter("first_token_s", "no fleet of a plausible size meets the target. Allow more time.")
        self._assumptions.append(f"The range is for nodes {SPEED_DOUBT:.0%} faster and slower than measured.")
        return plan

    def _note_limits(self, plan: Plan) -> None:
        profile = self._profile
        fewest, most = profile.levels[0].concurrency, profile.levels[-1].concurrency
        if plan.nodes > 1:
            pools = f", in pools of {POOL_NODES_MAX}" if plan.nodes > POOL_NODES_MAX else ""
            self._assumptions.append(f"Nodes share a queue{pools}, and a call's cache hit is the same on any of them.")
        if plan.slots > most:
            self._beyond.append(f"Speeds were measured up to {most} at once. Past that, the total is taken to stay.")
        if plan.slots < fewest:
            self._beyond.append(f"Speeds were measured from {fewest} at once. Fewer are taken to be no faster.")
        prompt_tokens = p95([request.prompt_tokens for request in self._workload.requests])
        if prompt_tokens > profile.prompt_tokens_max:
            self._beyond.append(
                f"Prompts reach {prompt_tokens:,} tokens, and the longest measured had {profile.prompt_tokens_max:,}."
                + ("" if profile.kv_cache_tokens else f" Check that memory holds {plan.slots} of them.")
            )
        if plan.prediction.kv_cache_waits:
            self._assumptions.append("Some calls wait for KV cache, so more memory would let a node run more of them.")
        if (self._question.growth or 1) > 1:
            self._beyond.append(
                "More traffic than was recorded is taken to have the same sizes, bursts and cache hits."
            )

    def _price(self) -> tuple[Decimal, Decimal | None]:
        question, profile = self._question, self._profile
        node = profile.node
        costs = self._reader.snapshot.controls(NodeCost)
        if not any(cost.node == node for cost in costs) and profile.hardware:
            node, *_ = self._recorded.busiest_node(hardware=profile.hardware) or [node]
        known = node_cost_at(costs, node, self._now) if node else None
        own = self._hardware.own_gpus(node, profile.model, self._recorded.upstream(node), self._now) or profile.gpus
        whole_node = known.gpus if known else len(self._hardware.card_names(node)) or 1
        gpus = Decimal(str(question.gpus or own or whole_node))
        per_gpu_hour = question.per_gpu_hour
        if known and per_gpu_hour is None:
            per_gpu_hour = known.per_hour / Decimal(str(known.gpus))
        if per_gpu_hour is None:
            self._assumptions.append("No GPU price was given and the node has none, so the cost is unknown.")
            return gpus, None
        cards = "1 GPU" if gpus == 1 else f"{gpus.normalize():,f} GPUs"
        self._assumptions.append(f"A node has {cards}, paid for {HOURS_PER_MONTH} hours a month.")
        return gpus, round(per_gpu_hour, 12)

    def _calls_per_month(self, plan: Plan) -> int:
        per_second = plan.prediction.calls_per_second
        if not self._question.agents:
            per_second = self._recorded.calls / self._recorded.span_s() * (self._question.growth or 1)
        return round(per_second * HOURS_PER_MONTH * 3600)

    def _cloud_cost_per_call(self) -> Decimal | None:
        if (against := self._question.against) is None:
            return None
        provider, _, model = against.partition("/")
        book, requests, picos = self._reader.snapshot.price_book, self._workload.requests, 0
        for prompt, cached, output, _ in requests:
            used = {"input_tokens": prompt - cached, "cached_tokens": cached, "output_tokens": output, "calls": 1}
            tariff = book.tariff(Scope(provider, model), Circumstances(self._now, prompt))
            cost, unrated = charge(used, rates_of(tariff, used, is_local=False))
            if unrated:
                remedy = "Name it as PROVIDER/MODEL, priced by `fleetmeter provider model`."
                raise BadParameter("against", f"{quoted(against)} has no price. {remedy}")
            picos += cost
        self._assumptions.append(f"{against} is charged by the token, for the same tokens and cache hits.")
        return from_picos(picos // len(requests))
