"""The pure rules. Nothing here opens a socket."""

import random
from datetime import timedelta
from decimal import Decimal

import pytest

from fleetmeter_control.alerts.delivery import format_of, url_fault
from fleetmeter_core.alerts.alert import worst_first
from fleetmeter_core.alerts.fleet_rules import Judgement, verdict_symptoms
from fleetmeter_core.alerts.money_rules import BudgetUse, budget_symptoms, spike_symptoms, usual_spend
from fleetmeter_core.alerts.tracker import Tracker
from fleetmeter_core.events.finance import Billing
from fleetmeter_core.policy import SpendLimit
from tests.support.books import utc

BILLING = Billing(currency="USD", timezone="UTC", issuer="Fleetmeter")
NOW = utc("2026-12-01T10:00")


@pytest.mark.parametrize(
    "host",
    """169.254.169.254 169.254.170.2 [fe80::1] [fe80::1%25eth0] [fd00:ec2::254] [fd20:ce::254] 100.100.100.200
    168.63.129.16 192.0.0.192 metadata.google.internal METADATA.Google.Internal. metadata [::ffff:169.254.169.254]
    [64:ff9b::a9fe:a9fe] 2852039166 0xA9FEA9FE 0251.0376.0251.0376 169.254.43518 169.254.169.254. 0.0.0.0 [::]
    224.0.0.1 ops.example.com@169.254.169.254 \uff11\uff16\uff19.254.169.254""".split(),  # noqa: SIM905
)
def test_link_local_and_metadata_addresses_are_refused_however_they_are_spelt(host):
    assert url_fault(f"http://{host}/hook").startswith("its host is a link-local or a metadata address")


@pytest.mark.parametrize(
    "url", ["", "ops.example.com/x", "file:///etc/passwd", "http://", "http://a:99999", "http://a:0", "http://a b/"]
)
def test_what_is_no_web_address_is_refused(url):
    assert url_fault(url) == "it is not an address that begins with https:// or http://."


@pytest.mark.parametrize(
    ("url", "format"),
    [
        ("http://127.0.0.1:9000", "webhook"),
        ("http://[::1]/a", "webhook"),
        ("https://ann:pw@10.0.0.7/a?b=c", "webhook"),
        ("https://hooks.slack.com.example.com/a", "webhook"),
        ("https://Hooks.Slack.com/services/T0/B0/x", "slack"),
    ],
)
def test_other_addresses_are_taken(url, format):
    assert (url_fault(url), format_of(url)) == (None, format)


def observe_budget(tracker, spent, limit=100):
    use = BudgetUse(SpendLimit("acme", None, "total", Decimal(limit)), Decimal(spent), None)
    notices = tracker.observe(["budget_low", "budget_spent"], budget_symptoms(use, BILLING), NOW)
    return [f"{notice.event} {notice.alert.kind}" for notice in notices]


@pytest.mark.parametrize(
    ("spends", "news"),
    [
        pytest.param([79, 75, 79], [], id="under 80 percent"),
        pytest.param([80, 79, 81, 75, 80], ["started budget_low"], id="corrections around the threshold"),
        pytest.param([80, 74], ["started budget_low", "ended budget_low"], id="well below it"),
        pytest.param([0, 100], ["started budget_spent"], id="past both at once"),
    ],
)
def test_a_budget_does_not_flap(spends, news):
    tracker = Tracker()
    assert [item for spent in spends for item in observe_budget(tracker, spent)] == news


def test_a_ban_is_no_alert_and_a_spent_budget_is_listed_once():
    tracker = Tracker()
    assert observe_budget(tracker, 5, limit=0) == []
    observe_budget(tracker, 90)
    observe_budget(tracker, 100)
    assert [alert.kind for alert in worst_first(tracker.open.values())] == ["budget_spent"]


def spike_levels(days, today):
    usual = usual_spend([amount for day in days for amount in day])
    return [symptom.level for symptom in spike_symptoms("acme", today, usual, BILLING)]


def at(hour, amount):
    return [amount * (hour == each) for each in range(24)]


FLAT = [10] * 24


@pytest.mark.parametrize(
    ("days", "today", "levels"),
    [
        pytest.param([FLAT] * 14, [*FLAT[1:], 50], ["raised"], id="three times the usual two hours"),
        pytest.param([FLAT] * 14, [*FLAT[1:], 49], ["lingering"], id="just under"),
        pytest.param([at(9, 50)] * 14, [7] * 24, ["raised"], id="a low rate all day"),
        pytest.param([at(3, 900), *[FLAT] * 6] * 2, at(23, 900), [], id="a weekly job, late"),
        pytest.param([at(3, 900), *[FLAT] * 13], at(23, 900), ["raised"], id="an earlier spike hides nothing"),
        pytest.param([at(9, 0.01)] * 14, at(23, 2), [], id="small change"),
    ],
)
def test_what_is_far_above_the_usual(days, today, levels):
    assert spike_levels(days, today) == levels


def test_noisy_office_hours_are_no_spike():
    chance = random.Random(1)
    hours = [
        40 * chance.lognormvariate(0, 0.4) * (1 if 8 <= hour % 24 < 18 else 0.05) * (1 if hour // 24 % 7 < 5 else 0.1)
        for hour in range(24 * 90)
    ]
    for end in range(15 * 24, len(hours)):
        assert "raised" not in spike_levels([hours[end - 15 * 24 : end - 24]], hours[end - 24 : end])


def test_a_verdict_that_wavers_is_one_alert_and_a_load_is_none():
    tracker, notices = Tracker(), []
    verdicts = ["busy", "prefill_bound", "regressed", "healthy", "throttled", "not_enough_data", "healthy", "regressed"]
    for step, verdict in enumerate(verdicts):
        symptoms = list(verdict_symptoms([Judgement("gpu-1", "smol", verdict, [], "", None)], tracker.open.values()))
        notices += tracker.observe(["bad_verdict"], symptoms, NOW + step * timedelta(minutes=10))
    assert [(notice.event, notice.at) for notice in notices] == [("started", NOW + timedelta(minutes=20))]
