from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import msgspec
import pytest

from fleetmeter_control.operations import keys
from fleetmeter_core.keys import digest_of
from fleetmeter_core.policy import policy_of
from tests.administration.apis import serving
from tests.support.books import call, mint_key, ndjson
from tests.support.processes import wait_until


def works(holder):
    return holder.send("GET /v1/viewer").status_code == 200


def from_now(text):
    return datetime.fromisoformat(text) - datetime.now(UTC)


def listed(asker, **query):
    return {row["id"]: row for row in asker("GET /v1/keys", **query)["data"]}


def test_a_key_has_what_was_asked_for_and_its_secret_is_nowhere_in_the_books(admin, books):
    asked = {"tenant": "labels", "user": "kim", "tags": {"env": "prod"}, "models": ["qwen*"], "rpm": 60}
    made = admin("POST /v1/keys", expires="90d", **asked)
    row = listed(admin)[made["id"]]
    assert row.items() >= asked.items()
    assert timedelta(days=89, hours=23) < from_now(row["expires_at"]) < timedelta(days=90)
    assert admin.holder_of(made)("GET /v1/viewer")["key_id"] == made["id"]
    assert made["secret"] not in str(books.rows("SELECT * FROM audit"))
    assert "salt" not in admin.send("GET /v1/audit").text


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({}, "tenant"),
        ({"role": "admin", "tenant": "acme"}, "tenant"),
        ({"role": "finance", "models": ["a"]}, "models"),
        ({"role": "root"}, "role"),
        ({"tenant": "acme", "modles": ["a"]}, "modles"),
        ({"tenant": "acme", "models": "a"}, "models"),
        ({"tenant": "acme", "rpm": 0}, "rpm"),
        ({"tenant": "acme", "tags": {"a b": "c"}}, "tags"),
        ({"tenant": "acme", "expires": "2020-01-01"}, "expires"),
        ({"tenant": "acme", "expires": "soon"}, "expires"),
    ],
)
def test_a_wrong_request_names_its_field_and_stores_nothing(admin, books, fields, field):
    version = books.snapshot().version
    assert admin("POST /v1/keys", 422, **fields).startswith(f"{field}: ")
    assert books.snapshot().version == version


def test_an_expired_key_is_refused_and_cannot_be_rotated(admin, books):
    key, secret = mint_key("read-only", expires_at=datetime.now(UTC) - timedelta(seconds=1))
    books.store(key)
    assert "expired" in admin.holder_of({"secret": secret})("GET /v1/usage", 401)
    assert listed(admin)[key.id]["state"] == "expired"
    assert "is expired" in admin(f"POST /v1/keys/{key.id}/rotate", 409)


def test_in_a_rotations_overlap_both_keys_work_and_the_new_one_keeps_the_limits_and_the_budget(admin, books):
    first = admin("POST /v1/keys", tenant="rotating", models=["a"], tpm=5, expires="30d")
    books.store({"type": "budget", "tenant": "rotating", "key_id": first["id"], "per": "day", "limit": "7"})
    second = admin(f"POST /v1/keys/{first['id']}/rotate", overlap="2h")
    old, new = admin.holder_of(first), admin.holder_of(second)
    assert works(old) and works(new)
    assert timedelta(hours=1.9) < from_now(old("GET /v1/viewer")["expires_at"]) < timedelta(hours=2)
    kept = ("tenant", "models", "tpm", "expires_at")
    assert [second["key"][name] for name in kept] == [first["key"][name] for name in kept]
    assert [budget.limit for budget in policy_of(books.snapshot()).budgets_for("rotating", None, key_id=new.id)] == [7]

    assert admin(f"POST /v1/keys/{old.id}/rotate", overlap="2h")["secret"] == new.secret
    assert admin(f"DELETE /v1/keys/{old.id}")["changed"] and not works(old)
    assert not admin(f"DELETE /v1/keys/{old.id}")["changed"]
    newest = admin.holder_of(admin(f"POST /v1/keys/{new.id}/rotate", overlap="0s"))
    assert works(newest) and not works(new)


def test_a_budget_is_one_and_the_same_by_any_id_of_a_rotated_key(admin, books):
    first = admin("POST /v1/keys", tenant="line")["id"]
    second = admin(f"POST /v1/keys/{first}/rotate")["id"]
    admin("PUT /v1/budgets", key_id=first, limit="1")
    admin("PUT /v1/budgets", key_id=second, limit="2")
    assert [budget.limit for budget in policy_of(books.snapshot()).budgets_for("line", None, key_id=second)] == [2]
    assert admin("DELETE /v1/budgets", key_id=second)["changed"]
    assert not policy_of(books.snapshot()).budgets_for("line", None, key_id=first)


def test_another_admin_cannot_get_the_secret_of_a_rotation_by_asking_again(admin):
    old, other = admin.new(tenant="asked twice"), admin.new(role="admin", name="other")
    new = admin(f"POST /v1/keys/{old.id}/rotate")
    assert f"already rotated, to {new['id']}" in other(f"POST /v1/keys/{old.id}/rotate", 409)


def test_a_request_that_two_apis_get_at_once_makes_one_key(admin, books, tmp_path):
    elsewhere = msgspec.structs.replace(books.settings, data=str(tmp_path))
    (tmp_path / "ledger").symlink_to(books.settings.data_dir / "ledger")
    with serving(elsewhere, admin.secret) as second, ThreadPoolExecutor(2) as threads:
        for once in (None, "a", "b"):
            asked = {"once": once, "tenant": "twice", "expires": "9d"}
            replies = [threads.submit(api, "POST /v1/keys", **asked) for api in (admin, second)]
            one, other = (reply.result() for reply in replies)
            assert one["secret"] == other["secret"] and one["created"] != other["created"]
            assert works(second.holder_of(one))
    assert len(listed(admin, tenant="twice")) == 3
    assert not books.rejects()


def test_the_same_request_gives_a_new_key_only_once_the_old_one_is_revoked(admin, monkeypatch):
    first = admin("POST /v1/keys", tenant="again")
    monkeypatch.setattr(keys, "SECRET_REPEATED_FOR", timedelta(0))
    late = admin("POST /v1/keys", tenant="again")
    assert (late["id"], late["secret"], late["created"]) == (first["id"], None, False)
    admin(f"DELETE /v1/keys/{first['id']}")
    assert works(admin.new(tenant="again"))


def test_a_request_that_is_sent_again_does_not_undo_a_later_change(admin):
    admin("PATCH /v1/billing", once="first", issuer="Early")
    admin("PATCH /v1/billing", issuer="Late")
    assert not admin("PATCH /v1/billing", once="first", issuer="Early")["changed"]
    assert admin("GET /v1/billing")["issuer"] == "Late"
    assert admin("PATCH /v1/billing", issuer="Early")["changed"]


def test_a_keys_last_use_is_its_last_call_or_its_last_request(admin, books):
    caller, idle = admin.new(tenant="used", name="caller"), admin.new(tenant="used", name="idle")
    reader = admin.new(role="read-only", name="reader")
    now = datetime.now(UTC).replace(microsecond=0)
    for age_s in (5, 60):
        books.store(call(tenant="used", key_id=caller.id, ended_at=now - timedelta(seconds=age_s)))
    assert listed(admin)[reader.id]["last_used_at"] is None
    reader("GET /v1/usage")
    wait_until(lambda: listed(admin)[reader.id]["last_used_at"], "the use to be noted")
    rows = listed(admin)
    assert datetime.fromisoformat(rows[caller.id]["last_used_at"]) == now - timedelta(seconds=5)
    assert rows[idle.id]["last_used_at"] is None


@pytest.fixture(scope="module")
def team(admin):
    ceilings = {"models": ["qwen*", "mini"], "rpm": 100, "tags": {"org": "labs"}, "expires": "30d"}
    return SimpleNamespace(lead=admin.new(tenant="team", role="tenant-admin", **ceilings), rival=admin.new(tenant="x"))


def test_a_team_admins_keys_inherit_what_they_leave_out(admin, team):
    made = team.lead("POST /v1/keys", name="ci", models=["qwen3-*"], tags={"env": "ci"})["key"]
    assert (made["tenant"], made["models"], made["rpm"]) == ("team", ["qwen3-*"], 100)
    assert made["tags"] == {"org": "labs", "env": "ci"}
    assert made["expires_at"] == listed(admin)[team.lead.id]["expires_at"]
    assert team.lead(f"DELETE /v1/keys/{made['id']}")["changed"]
    assert {row["tenant"] for row in listed(team.lead).values()} == {"team"}


@pytest.mark.parametrize(
    "wider",
    [
        {"role": "admin"},
        {"role": "tenant-admin"},
        {"tenant": "x"},
        {"models": ["*"]},
        {"models": ["mini*"]},
        {"rpm": 101},
        {"expires": "31d"},
        {"tags": {"org": "sales"}},
    ],
    ids=str,
)
def test_a_team_admin_can_widen_nothing(team, wider):
    assert team.lead("POST /v1/keys", 403, **wider).startswith(f"{next(iter(wider))}: ")


def test_a_team_admin_gains_nothing_by_rotating_and_cannot_touch_others_keys(admin, team):
    wide, other_lead = admin.new(tenant="team", models=["big"]), admin.new(tenant="team", role="tenant-admin")
    assert team.lead(f"POST /v1/keys/{wide.id}/rotate", 403).startswith("models: ")
    assert team.lead(f"POST /v1/keys/{team.lead.id}/rotate", 403, expires="99d").startswith("expires: ")
    for holder in (team.rival, other_lead, admin):
        team.lead(f"POST /v1/keys/{holder.id}/rotate", 404)
        team.lead(f"DELETE /v1/keys/{holder.id}", 404)
        assert works(holder)
    assert other_lead(f"POST /v1/keys/{other_lead.id}/rotate")["key"]["role"] == "tenant-admin"


def test_finance_cannot_make_a_key_by_any_way_in(admin):
    finance, event = admin.new(role="finance"), ndjson(mint_key("admin")[0])
    finance("POST /v1/keys", 403, tenant="acme")
    finance("POST /v1/events", 403, file=event)


class EarlierHolder(msgspec.Struct):
    role: str


class EarlierPolicy(msgspec.Struct):
    """What a proxy reads that knows four roles, and no limits of keys."""

    holders_by_digest: dict[str, EarlierHolder]


def test_an_earlier_proxy_knows_only_the_keys_that_it_can_enforce(admin, books):
    plain = admin.new(tenant="upgrade")
    limits = ({"models": ["a"]}, {"expires": "1d"}, {"rpm": 1}, {"tpm": 1}, {"concurrency": 1})
    newer = [admin.new(tenant="upgrade", **fields) for fields in (*limits, {"role": "tenant-admin"})]
    newer.append(admin.new(role="finance", name="upgrade"))
    known = msgspec.json.decode(msgspec.json.encode(policy_of(books.snapshot())), type=EarlierPolicy).holders_by_digest
    assert {holder.role for holder in known.values()} <= {"tenant", "node", "read-only", "admin"}
    assert [holder for holder in (plain, *newer) if digest_of(holder.secret.encode()) in known] == [plain]
