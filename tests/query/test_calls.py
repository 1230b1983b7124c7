import pytest

from tests.query.fleet import TENANTS, client_of, compaction, get
from tests.support.books import call

ORDERS = {
    "newest": "ended_at DESC, node DESC, id DESC",
    "oldest": "ended_at, node, id",
    "slowest": "seconds DESC NULLS LAST, ended_at DESC, node DESC, id DESC",
    "costliest": "cost DESC NULLS LAST, ended_at DESC, node DESC, id DESC",
}


def pages(api, **parameters):
    cursor = None
    while True:
        page = get(api, "calls", cursor=cursor, **parameters)
        yield [row["id"] for row in page["data"]]
        if (cursor := page["next_cursor"]) is None:
            return


@pytest.mark.parametrize("sort", ORDERS)
def test_the_pages_hold_each_call_once_in_order(api, fleet, sort):
    where = "job = 'chat' AND node = 'gpu-1' AND ended_at >= '2026-10-23 12:30:00' AND ended_at < '2026-10-26'"
    expected = [id for (id,) in fleet.rows(f"SELECT id FROM calls WHERE {where} ORDER BY {ORDERS[sort]}")]
    found = pages(api, sort=sort, limit=45, job="chat", node="gpu-1", since="2026-10-23T12:30", until="2026-10-26")
    assert len(expected) > 200
    assert [id for page in found for id in page] == expected


@pytest.mark.parametrize("sort", ["newest", "costliest"])
def test_paging_through_ties_is_not_upset_by_new_calls_or_compaction(books, sort):
    books.store(*(call(id=f"tied-{number}") for number in range(6)))
    seen = []
    with client_of(books) as api:
        for page in pages(api, limit=2, sort=sort):
            seen.append(page)
            books.store(call(ended_at="2026-12-01T11:00:00Z"))
            compaction(books)
    assert seen == [["tied-5", "tied-4"], ["tied-3", "tied-2"], ["tied-1", "tied-0"]]


def test_search_takes_text_as_it_is_in_any_case(api):
    def found(search, column):
        return {row[column] for row in get(api, "calls", search=search, limit=20)["data"]}

    assert found("rEVIEW", "job") == {"Review-7"}
    assert found("'BRIEN \"", "tenant") == {TENANTS[2]}
    assert found("%", "id") == found("{call}", "id") == set()


def test_one_call_has_every_column_of_the_view(api, fleet):
    [(id, cost)] = fleet.rows("SELECT id, cost FROM calls WHERE cost > 0 LIMIT 1")
    [row] = get(api, "calls", id=id)["data"]
    assert list(row) == [name for name, *_ in fleet.rows("DESCRIBE calls")]
    assert (row["id"], row["cost"]) == (id, f"{cost:f}")


def test_a_cursor_belongs_to_its_order(api):
    cursor = get(api, "calls", limit=1)["next_cursor"]
    answer = api.get("/v1/calls", params={"cursor": cursor, "sort": "oldest"})
    assert (answer.status_code, answer.json()["detail"]) == (422, "cursor: it is from a page with sort=newest.")
