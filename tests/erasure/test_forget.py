import json
import shutil
from datetime import UTC, datetime, timedelta

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow.fs import FileSelector

from fleetmeter_core.erasure import Forgotten, name_digest
from fleetmeter_core.events.erasure import Erasure
from fleetmeter_streams import gpu_split
from fleetmeter_streams.retention import Retention
from fleetmeter_streams.verify import differences
from fleetmeter_transport.spool import SpoolWriter
from fleetmeter_warehouse.gpu.stored import Split, Stretch
from tests.support.books import Books, call, mint_key, ndjson
from tests.support.sites import Site, kafka_section
from tests.support.spools import store
from tests.support.statements import close, compact_each, exported, node_cost

pytestmark = pytest.mark.catalog

ZOE = "zoë@example.com"


def holders(folder):
    """The files that have the name, however it is escaped or compressed."""

    def content(path):
        return str(pq.ParquetFile(path).read().to_pylist()).encode() if path.suffix == ".parquet" else path.read_bytes()

    files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return [path for path in files if b"@example.com" in content(folder / path)]


def spool(books, *events):
    with SpoolWriter(books.settings.spool_dir) as writer:
        for event in events:
            writer.append("gpu-1", ndjson(event))


def erasure_of(name):
    return Erasure(salt="salt", digest=name_digest("salt", name), length=len(name))


def test_no_file_keeps_the_name_and_no_sum_changes(books, calls, cli):
    key, _ = mint_key("tenant", tenant="acme", user=ZOE, name=f"Laptop of {ZOE}", tags={"owner": ZOE})
    budget = {"type": "budget", "tenant": "acme", "user": ZOE, "limit": 5, "set_at": "2026-10-01T00:00:00Z"}
    spool(books, key, budget, *calls[:4], call(user=ZOE, output_tokens=-1))
    store(books)
    spool(books, *calls[4:], calls[1] | {"user": ZOE})
    store(books)
    compact_each(books)
    cli(f"reassign --tenant acme --user {ZOE} --to gamma --until 2026-10-02 --reason 'Asked by {ZOE}.'")
    cli(f"key revoke {key.id} --reason '{ZOE} has left'")
    close(books, "2026-10")
    spool(books, json.dumps(call(user=ZOE, ended_at="2026-12-01T10:00:00Z")).encode())
    cli("backup backup")
    kinds = {path.parts[1] for path in holders(books.settings.data_dir) if path.parts[0] == "ledger"}
    assert kinds == {"kind=call", "kind=gpu_split", "kind=control", "kind=reject"}

    def sums():
        statements = [exported(books, month, kind) for month in ("2026-10", "2026-11") for kind in ("csv", "focus")]
        return statements, cli("usage --by tenant,job,tag.env --until 2026-12-01 --format csv"), len(books.rejects())

    before = sums()
    assert "out of 3 calls" in cli(f"forget --user {ZOE} --dry-run")
    assert books.value("SELECT count(user) FROM calls") == 6
    assert "Forgot the user of 3 calls" in cli(f"forget --user {ZOE} --reason 'Asked by {ZOE}'")
    assert holders(books.settings.data_dir) == []
    assert store(books) == 7
    assert (sums(), list(differences(books.snapshot()))) == (before, [])
    assert books.rows("SELECT DISTINCT user, tags['owner'] FROM calls ORDER BY 1") == [("bob", "bob"), (None, None)]
    assert "already forgotten" in cli(f"forget --user {ZOE}")
    assert holders(cli.folder / "backup")
    cli("backup backup")
    assert holders(cli.folder / "backup") == []

    # Each kind of event again, as after an outage, and a call that is late.
    result = books.store(key, *calls, call(user=ZOE, tags={"owner": ZOE}))
    assert (result.stored, result.repeated, result.rejects) == (1, 7, [])
    spool(books, call(user=ZOE), call(user=ZOE, output_tokens=-1))
    assert (store(books), holders(books.settings.data_dir)) == (9, [])


def test_no_object_on_s3_keeps_the_name(s3, calls, cli, tmp_path):
    url = s3.new_url()
    cli.write("fleetmeter.toml", f'[ledger]\nurl = "{url}"\n')
    books = Books(tmp_path / "fleetmeter-data", ledger={"url": url})
    budget = {"type": "budget", "tenant": "acme", "user": ZOE, "limit": 5}
    books.store(node_cost("2026-10-01T00:00", "2026-11-02T00:00"), budget, *calls, call(user=ZOE, output_tokens=-1))
    compact_each(books)
    close(books, "2026-10")
    # The budget keeps the name in this day's sums.
    assert Retention(books.ledger, 0).work()
    books.step.settle()

    def kinds_in_bucket(folder):
        folder.mkdir()
        storage = books.ledger.storage
        for entry in storage.filesystem.get_file_info(FileSelector(storage.root, recursive=True)):
            if entry.is_file:
                path = folder / entry.path.removeprefix(f"{storage.root}/")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(storage.filesystem.open_input_file(entry.path).read())
        return {path.parts[0] for path in holders(folder)}

    november = exported(books, "2026-11")
    assert kinds_in_bucket(tmp_path / "before") == {"kind=call", "kind=gpu_split", "kind=control", "kind=reject"}
    assert "Forgot the user of 3 calls" in cli(f"forget --user {ZOE}")
    assert (kinds_in_bucket(tmp_path / "after"), holders(books.settings.data_dir)) == (set(), [])
    assert (exported(books, "2026-11"), list(differences(books.snapshot()))) == (november, [])
    assert books.store(*calls).repeated == 6


def test_the_split_of_gpu_time_is_carried_over(books, calls, cli, monkeypatch):
    books.store(*calls)
    books.step.settle()
    with monkeypatch.context() as patch:
        patch.delattr(Stretch, "write")
        cli(f"forget --user {ZOE}")
    assert (Split(books.snapshot()).is_stored, list(differences(books.snapshot()))) == (True, [])


def test_a_split_that_was_being_made_meanwhile_brings_no_name_back(books, calls, cli, monkeypatch):
    books.store(*calls)
    real_write = Stretch.write

    def write_and_be_overtaken(stretch):
        written = real_write(stretch)
        if not books.snapshot().controls(Erasure):
            books.store(erasure_of(ZOE))
        return written

    monkeypatch.setattr(gpu_split, "_STRETCHES_AT_ONCE", 1)
    monkeypatch.setattr(Stretch, "write", write_and_be_overtaken)
    gpu_split.refresh_split(books.ledger, at_once=True)
    assert list((books.settings.data_dir / "ledger").glob("kind=gpu_split/*/*")) == []


def test_a_worker_finishes_an_erasure_whose_command_was_killed(books, calls):
    books.store(*calls)
    books.store(erasure_of(ZOE))
    assert holders(books.settings.data_dir)
    assert (store(books), holders(books.settings.data_dir)) == (6, [])


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_restore_brings_no_name_back(books, calls, cli, by_hand):
    books.store(*calls)
    cli("backup backup")
    cli(f"forget --user {ZOE}")
    if by_hand:
        shutil.rmtree(ledger := books.settings.data_dir / "ledger")
        shutil.copytree(cli.folder / "backup/ledger", ledger)
    cli("worker --drain" if by_hand else "restore backup")
    assert (holders(books.settings.data_dir), "6 calls" in cli("verify")) == ([], True)


def test_it_says_when_kafkas_copy_expires(tmp_path, kafka_broker, cli):
    site = Site(tmp_path, kafka=kafka_section(kafka_broker, partitions=1))
    site.spool(call(user=ZOE))
    site.ship()
    Books(site.data_dir)
    # The broker keeps a record for 7 days, and a segment open for 7 more.
    said = cli(f"forget --user {ZOE}").partition("expires by ")[2][:16]
    expected = datetime.now(UTC) + timedelta(days=14)
    assert abs(datetime.fromisoformat(said).replace(tzinfo=UTC) - expected) < timedelta(minutes=5)
    site.drain()
    assert (site.column("SELECT user FROM calls"), holders(site.data_dir)) == ([None], [])


def test_only_the_whole_name_goes_from_a_sentence():
    erasure = erasure_of("Al Li")
    stand_in = f"forgotten-{erasure.id[:8]}"
    assert Forgotten([erasure]).text("Al Li, not Al Lim (Al Li)") == f"{stand_in}, not Al Lim ({stand_in})"


@given(st.text(min_size=1, max_size=20), st.booleans())
def test_a_spooled_line_keeps_its_length_and_all_else(name, escaped):
    theirs, other = call(user=name, tags={"user": name, "env": f"{name}!"}), call(user=f"{name}x")
    lines = bytearray("".join(json.dumps(each, ensure_ascii=escaped) + "\n" for each in (theirs, other)).encode())
    size = len(lines)
    for offset, content in Forgotten([erasure_of(name)]).overwrites(bytes(lines)):
        lines[offset : offset + len(content)] = content
    del theirs["user"], theirs["tags"]["user"]
    assert (len(lines), [json.loads(line) for line in lines.split(b"\n")[:-1]]) == (size, [theirs, other])
