"""Users and tags in events."""

import pytest

from fleetmeter_streams import maintenance
from fleetmeter_warehouse.kinds import summary_kinds
from tests.support.books import call, price, timing


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ({"user": 42}, "user: Expected `str | null`, got `int`"),
        ({"user": ""}, "user: Expected `str` of length >= 1"),
        ({"tags": ["a"]}, "tags: Expected `object | null`, got `array`"),
        ({"tags": {"a b": "c"}}, "tags: Expected `str` matching regex"),
        ({"tags": {"a": "c" * 257}}, "length <= 256"),
        ({"tags": {str(number): "x" for number in range(21)}}, "length <= 20"),
        ({"tags": 1, "user": 2}, "tags: Expected"),
    ],
)
def test_a_label_that_cannot_be_used_never_costs_the_call(books, labels, cause):
    event = call(output_tokens=10**6, key_id="kept", **labels)
    books.store(price(per_million_output=2), event, timing(event, queued_ms=3))
    assert books.rows("SELECT cost, key_id, user, tags, queued_ms FROM calls") == [(2, "kept", None, None, 3)]
    [(reason, _, fields)] = books.rejects()
    assert cause in reason and reason.endswith("The call was stored without that label")
    assert fields["id"] == event["id"]


def test_a_repeat_may_lack_labels_or_order_its_tags_otherwise_but_not_change_them(books):
    plain = call()
    labelled = plain | {"user": "ada", "tags": {"a": "1", "b": "2"}}
    books.store(labelled)
    assert books.store(plain, labelled | {"tags": {"b": "2", "a": "1"}}, labelled | {"tags": {}}).repeated == 3
    [reject] = books.store(labelled | {"tags": {"a": "3"}}).rejects
    assert reject.reason.startswith("already stored with tags=")
    assert books.rows("SELECT user, tags FROM calls") == [("ada", {"a": "1", "b": "2"})]


def test_the_summaries_do_not_grow_with_the_users(books, monkeypatch):
    books.store(*(call(user=f"user-{number}", tags={"n": str(number)}) for number in range(100_000)))
    monkeypatch.setattr(maintenance, "QUIET_MS", 0)
    books.step.settle()
    assert books.rows("SELECT count(DISTINCT user), count(DISTINCT tags['n']) FROM calls") == [(100_000, 100_000)]
    assert max(file.rows for kind in summary_kinds() for file in books.snapshot().files(kind.name)) == 1
