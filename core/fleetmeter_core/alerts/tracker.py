"""When a symptom becomes an alert, and when that ends."""

import hashlib
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from fleetmeter_core.alerts.alert import Alert, AlertKind, AlertTopic, Level, Symptom
from fleetmeter_core.erasure import Forgotten


class Delays(NamedTuple):
    """How long a symptom must last before its alert starts, and be gone before it ends."""

    start_s: float = 0
    end_s: float = 0


# A sum of money does not flicker, so the kinds that are left out start and end at once.
DELAYS: dict[AlertKind, Delays] = {
    "budget_forecast": Delays(0, 20),
    "spend_spike": Delays(0, 900),
    "node_down": Delays(10, 20),
    "server_down": Delays(6, 20),
    "out_of_money": Delays(0, 20),
    "bad_verdict": Delays(0, 900),
    "pipeline_stuck": Delays(8, 20),
}
# An alert that comes back within this time must then be gone for as long, so a crash loop makes two alerts.
RELAPSE = timedelta(minutes=15)
# Longer than a weekend, in which a faulty node may get no calls to be judged by.
UNKNOWN_MAX = timedelta(days=3)


class Notice(msgspec.Struct, frozen=True):
    """That an alert has started or ended."""

    event: Literal["started", "ended"]
    at: datetime
    alert: Alert

    @property
    def id(self) -> str:
        return f"msg_{self.alert.id}_{self.event}"


class Tracker:
    """Only `open` need outlive a process. The next one starts the delays anew."""

    def __init__(self, open_alerts: Iterable[Alert] = ()) -> None:
        self.open = {alert.topic: alert for alert in open_alerts}
        # Each topic's level, which is None once its symptom is gone, and since when it has had that.
        self._levels: dict[AlertTopic, tuple[Level | None, datetime]] = {}
        self._ended_at: dict[AlertTopic, datetime] = {}
        self._relapsed: set[AlertTopic] = set()

    def observe(self, kinds: Sequence[AlertKind], symptoms: Iterable[Symptom], now: datetime) -> list[Notice]:
        """`symptoms` are all that there are of these kinds. Alerts of other kinds stay as they are."""
        present = {symptom.topic: symptom for symptom in symptoms}
        known = (topic for topic in (*self.open, *self._levels) if topic.kind in kinds)
        self._ended_at = {topic: at for topic, at in self._ended_at.items() if now - at <= RELAPSE}
        notices = (self._judge(topic, present.get(topic), now) for topic in dict.fromkeys([*known, *present]))
        return [notice for notice in notices if notice]

    def forget(self, forgotten: Forgotten) -> None:
        """A forgotten user's budget goes on under a stand-in, and so does its alert."""
        alerts = [without_forgotten(alert, forgotten) for alert in self.open.values()]
        self.open = {alert.topic: alert for alert in alerts}

    def _judge(self, topic: AlertTopic, symptom: Symptom | None, now: datetime) -> Notice | None:
        level, delays = symptom.level if symptom else None, DELAYS.get(topic.kind, Delays())
        earlier, since = self._levels.pop(topic, (level, now))
        since = min(since, now) if earlier == level else now
        if alert := self.open.get(topic):
            needed = RELAPSE if delays.end_s and topic in self._relapsed else timedelta(seconds=delays.end_s)
            if level in (None, "unknown") and now - since >= (UNKNOWN_MAX if level else needed):
                self._ended_at[topic] = now
                self._relapsed.discard(topic)
                return Notice("ended", now, self.open.pop(topic))
            self.open[topic] = replace(alert, text=symptom.text) if symptom else alert
            self._levels[topic] = level, since
        elif symptom and level == "raised":
            self._levels[topic] = level, since
            if (now - since).total_seconds() >= delays.start_s:
                id_ = hashlib.sha256(msgspec.json.encode([topic, since])).hexdigest()[:16]
                alert = Alert(**asdict(topic), id=id_, severity=symptom.severity, text=symptom.text, since=since)
                self.open[topic] = alert
                if topic in self._ended_at:
                    self._relapsed.add(topic)
                return Notice("started", now, alert)
        return None


def without_forgotten(alert: Alert, forgotten: Forgotten) -> Alert:
    stand_in = forgotten.stand_in(alert.user)
    return replace(alert, user=stand_in, text=forgotten.text(alert.text)) if stand_in else alert
