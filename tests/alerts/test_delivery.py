"""What a receiver gets, and how often."""

import socket
from datetime import timedelta

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from fleetmeter_control.alerts import delivery
from fleetmeter_control.alerts.files import Endpoint
from fleetmeter_control.operations.alerts import remove_receiver
from fleetmeter_control.operations.erasure import forget_user
from fleetmeter_core.alerts.alert import Alert
from fleetmeter_core.alerts.tracker import Notice
from tests.support.books import utc
from tests.support.fleets import budget
from tests.support.receivers import LoopbackReceiver


def overspend(rig, *jobs):
    rig.store(*(event for job in jobs for event in (budget(1, job=job), rig.spending(2, job=job))))


async def test_a_webhook_is_signed_with_its_secret(rig, receiver):
    overspend(rig, "éjszakai")
    await rig.run(2)
    [message], webhook = receiver.taken, Webhook(receiver.added.secret)
    assert webhook.verify(message.body, message.headers)["data"]["job"] == "éjszakai"
    with pytest.raises(WebhookVerificationError):
        webhook.verify(message.body.replace(b"acme", b"acne"), message.headers)


async def test_neither_a_restart_nor_a_second_api_sends_it_again(rig, receiver):
    overspend(rig, "a")
    await rig.run(2)
    rig.restart()
    await rig.run(4)
    second, its_monitor = rig.start_api(is_leading=False)
    overspend(rig, "b")
    await rig.run(4)
    assert [alert.job for alert in await its_monitor.open_alerts()] == ["a", "b"]
    rig.apis[0][0].is_leading, second.is_leading = False, True
    await rig.run(4)
    rig.store(budget(None, job="a"))
    await rig.run(4)
    assert receiver.news == ["started budget_spent", "started budget_spent", "ended budget_spent"]
    assert receiver.taken[0].json["data"]["id"] == receiver.taken[2].json["data"]["id"]


async def test_a_receiver_that_is_down_gets_all_in_order_later_and_delays_no_other(rig, receiver, caplog):
    receiver.answer = lambda body: (503, {})
    with LoopbackReceiver() as other:
        rig.add(other)
        overspend(rig, "a")
        await rig.run(4)
        rig.store(budget(None, job="a"))
        await rig.run(120, 4)
    assert other.news == ["started budget_spent", "ended budget_spent"]
    assert 6 <= len(receiver.attempts) <= 9
    assert caplog.text.count("It answered 503.") == 1 and "s3cret" not in caplog.text
    rig.restart()
    receiver.answer = lambda body: (200, {})
    await rig.run(60, 20)
    assert receiver.news == other.news
    assert len({attempt.headers["webhook-id"] for attempt in receiver.attempts}) == 2


async def test_retry_after_is_heeded_and_a_message_is_given_up_after_three_days(rig, receiver, caplog):
    receiver.answer = lambda body: (429, {"Retry-After": "300"})
    overspend(rig, "a")
    await rig.run(400, 50)
    assert receiver.attempts[1].at - receiver.attempts[0].at == 300
    rig.now += timedelta(days=3)
    await rig.run(2)
    assert len(receiver.attempts) == 2 and "will never get 1 message" in caplog.text


async def test_a_message_that_is_refused_holds_up_no_other(rig, receiver):
    receiver.answer = lambda body: (400 if b"job a " in body else 200, {})
    overspend(rig, "a", "b")
    await rig.run(4)
    assert [message.json["data"]["job"] for message in receiver.taken] == ["b"]


async def test_a_redirect_is_not_followed(rig, receiver, caplog):
    with LoopbackReceiver() as elsewhere:
        receiver.answer = lambda body: (307, {"Location": elsewhere.url})
        overspend(rig, "a")
        await rig.run(2)
    assert elsewhere.attempts == [] and "redirects are not followed" in caplog.text


async def test_a_new_receiver_is_told_what_is_open_and_a_removed_one_nothing(rig, receiver):
    overspend(rig, "a")
    await rig.run(2)
    with LoopbackReceiver() as new:
        rig.add(new)
        rig.perform(remove_receiver, id=receiver.added.id)
        rig.store(budget(None, job="a"))
        await rig.run(2)
    assert (receiver.news, new.news) == (["started budget_spent"], ["started budget_spent", "ended budget_spent"])


async def test_a_forgotten_user_leaves_the_alerts_and_the_messages_that_wait(rig, receiver):
    receiver.answer = lambda body: (503, {})
    rig.store(budget(1, user="kim-1042"), rig.spending(2, user="kim-1042"))
    await rig.run(2)
    rig.perform(forget_user, user="kim-1042")
    receiver.answer = lambda body: (200, {})
    await rig.run(4)
    assert receiver.taken and not any(b"kim-1042" in message.body for message in receiver.taken)
    assert b"kim-1042" not in rig.apis[0][0].state.read("alerts.json")


async def test_slack_gets_a_burst_in_few_messages_and_names_stay_text(rig):
    with LoopbackReceiver() as slack:
        rig.add(slack, format="slack")
        overspend(rig, "<!channel>\n<https://example.com|*pay*>", "&" * 512, *(f"job-{n}" for n in range(28)))
        await rig.run(2)
    messages = [message.json for message in slack.taken]
    assert [len(message["blocks"]) for message in messages] == [20, 10]
    texts = [block["text"] for message in messages for block in message["blocks"]]
    assert all(text["type"] == "plain_text" and len(text["text"]) <= 3000 for text in texts)
    assert not any(b"<" in message.body or message.json["mrkdwn"] for message in slack.taken)
    assert any("job &lt;!channel&gt; &lt;https://example.com|*pay*&gt; of tenant" in text["text"] for text in texts)


async def test_a_failure_is_named_without_the_url(monkeypatch):
    async def failure(url):
        now = utc("2026-12-01T10:00")
        notice = Notice("started", now, Alert(kind="test", id="1", severity="warning", text="", since=now))
        return (await delivery.deliver(Endpoint(url, "whsec_AAAA"), "webhook", [notice])).text

    with socket.socket() as mute:
        mute.bind(("127.0.0.1", 0))
        url = f"http://localhost:{mute.getsockname()[1]}/s3cret"
        assert await failure(url) == "It takes no connection."
        mute.listen()
        with monkeypatch.context() as impatient:
            impatient.setattr(delivery, "TIMEOUT_S", 0.05)
            assert await failure(url) == "It did not answer within 0.05 s."
        # Loopback plays the forbidden address, to show that what a name resolves to is judged too.
        monkeypatch.setattr(delivery, "is_off_limits", lambda host: host in ("127.0.0.1", "::1"))
        assert (await failure(url)).startswith("Its host is a link-local or a metadata address")
