"""The symptoms in nodes, servers, verdicts and the pipeline."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from fleetmeter_core.alerts.alert import Alert, AlertTopic, Severity, Symptom
from fleetmeter_core.capacity.evidence import Verdict
from fleetmeter_core.coordination import ServerStatus

# Events that wait and do not move for this long are a symptom.
STANDSTILL_S = 10

# `busy` and `prefill_bound` are not among them: they describe a node's load, which any sound one has at times.
_SLOW_VERDICTS = {"throttled", "short_of_kv_cache", "slower_than_identical", "too_small", "oversubscribed", "regressed"}


class NodeFacts(Protocol):
    @property
    def node(self) -> str: ...
    @property
    def alive(self) -> bool: ...
    @property
    def servers(self) -> Sequence[ServerStatus]: ...


class RoleFacts(Protocol):
    @property
    def role(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def state(self) -> str: ...


class Judgement(NamedTuple):
    """The part of a diagnosis that an alert tells."""

    node: str
    model: str
    verdict: Verdict
    also: Sequence[Verdict]
    reason: str
    advice: str | None


def node_symptoms(nodes: Sequence[NodeFacts], open_alerts: Iterable[Alert]) -> Iterator[Symptom]:
    for node in nodes:
        if not node.alive:
            text = f"Node {node.node} is down: its proxy has stopped reporting."
            yield Symptom(AlertTopic(kind="node_down", node=node.node), "raised", "critical", text)
        for server in node.servers:
            if server.state == "down":
                topic = AlertTopic(kind="server_down", node=node.node, server=server.upstream)
                text = f"Server {server.upstream} of node {node.node} is down: its proxy cannot reach it."
                yield Symptom(topic, "raised", "critical", text)
    # A silent proxy says nothing of its servers, which is not to say that they are back.
    silent = {node.node for node in nodes if not node.alive}
    yield from (alert.unjudged() for alert in open_alerts if alert.kind == "server_down" and alert.node in silent)


def process_symptoms(roles: Iterable[RoleFacts]) -> Iterator[Symptom]:
    """Only a warning, since another may be doing its work. If none is, the pipeline's alert follows."""
    for role in roles:
        if role.role in ("worker", "api") and role.name and role.state == "down":
            topic = AlertTopic(kind="node_down", detail=f"{role.role} {role.name}")
            yield Symptom(topic, "raised", "warning", f"The {role.role.replace('api', 'API')} {role.name} has died.")


def empty_account_symptom(credential: str) -> Symptom:
    text = f"The provider of credential {credential} refuses its calls, since the account is out of money."
    return Symptom(AlertTopic(kind="out_of_money", detail=credential), "raised", "critical", text)


def pipeline_symptoms(stalled_s: float, *, kafka_is_down: bool, roles: Iterable[RoleFacts]) -> Iterator[Symptom]:
    """One alert, whatever the cause. An idle pipeline is not stuck."""
    shippers = [role.name for role in roles if (role.role, role.state) == ("shipper", "stalled")]
    if kafka_is_down:
        cause = "Kafka is unavailable."
    elif stalled_s >= STANDSTILL_S:
        cause = "they wait, and do not move. Is a worker running?"
    elif shippers:
        cause = f"the shipper of {shippers[0]} has stalled."
    else:
        return
    text = f"Events are not reaching the ledger: {cause}"
    yield Symptom(AlertTopic(kind="pipeline_stuck"), "raised", "critical", text)


def verdict_symptoms(judgements: Iterable[Judgement], open_alerts: Iterable[Alert]) -> Iterator[Symptom]:
    """A node that gets too few calls to be judged has not recovered. The causes of slowness share one alert."""
    judged = set()
    for node, model, verdict, also, reason, advice in judgements:
        if verdict != "not_enough_data":
            judged.add((node, model))
        text = f"{model} on {node} has the verdict {verdict}. {reason} {advice or ''}".strip()
        if verdict == "failing":
            yield _verdict_symptom(node, model, "failing", "critical", text)
        if verdict in _SLOW_VERDICTS:
            yield _verdict_symptom(node, model, "slow", "warning", text)
        elif slow := next((other for other in also if other in _SLOW_VERDICTS), None):
            text = f"{model} on {node} has the verdict {slow}. `fleetmeter diagnose` has the figures."
            yield _verdict_symptom(node, model, "slow", "warning", text)
    for alert in open_alerts:
        if alert.kind == "bad_verdict" and (alert.node, alert.model) not in judged:
            yield alert.unjudged()


def _verdict_symptom(node: str, model: str, detail: str, severity: Severity, text: str) -> Symptom:
    return Symptom(AlertTopic(kind="bad_verdict", node=node, model=model, detail=detail), "raised", severity, text)
