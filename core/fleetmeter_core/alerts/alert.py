"""An alert, and the symptom that it comes from."""

from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Literal, NamedTuple

import msgspec

from fleetmeter_core.events.fields import doc

AlertKind = Literal[
    "budget_low",
    "budget_spent",
    "budget_forecast",
    "spend_spike",
    "node_down",
    "server_down",
    "out_of_money",
    "bad_verdict",
    "pipeline_stuck",
    "unpriced_calls",
    "test",
]
Severity = Literal["critical", "warning"]
# Only a raised symptom starts an alert. A lingering one, which is just under its threshold, keeps it open, and so
# does an unknown one, for which there is nothing to judge by.
type Level = Literal["raised", "lingering", "unknown"]


class AlertTopic(msgspec.Struct, frozen=True, kw_only=True):
    """What an alert is about. A topic has one open alert at most."""

    kind: AlertKind
    node: str | None = None
    server: str | None = None
    model: str | None = None
    tenant: str | None = None
    job: str | None = None
    user: str | None = None
    key_id: str | None = None
    detail: Annotated[str | None, doc("What else tells it from others of its kind, such as a budget's period")] = None


class Symptom(NamedTuple):
    topic: AlertTopic
    level: Level
    severity: Severity
    text: str


class Alert(AlertTopic, frozen=True, kw_only=True):
    id: Annotated[str, doc("The same from its start to its end")]
    severity: Severity
    text: str
    since: datetime

    @property
    def topic(self) -> AlertTopic:
        return AlertTopic(**{name: getattr(self, name) for name in AlertTopic.__struct_fields__})

    def unjudged(self) -> Symptom:
        return Symptom(self.topic, "unknown", self.severity, self.text)


def worst_first(alerts: Iterable[Alert]) -> list[Alert]:
    """Then newest first. A spent budget's earlier warnings are left out, as they say nothing more."""
    by_topic = {alert.topic: alert for alert in alerts}
    shown = (
        alert
        for topic, alert in by_topic.items()
        if topic.kind not in ("budget_low", "budget_forecast")
        or msgspec.structs.replace(topic, kind="budget_spent") not in by_topic
    )
    return sorted(shown, key=lambda alert: (alert.severity != "critical", -alert.since.timestamp(), alert.text))
