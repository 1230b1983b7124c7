"""Backups by the commands and by hand, and copies of a ledger."""

import shutil
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fleetmeter_core.policy import policy_of
from fleetmeter_streams.embedded import run_embedded
from fleetmeter_streams.step import Step
from fleetmeter_streams.verify import differences
from fleetmeter_transport.spool import SpoolWriter, reader, spool_partitions
from fleetmeter_warehouse.ledger import Ledger
from fleetmeter_warehouse.ledger.home import consumer_group, is_copy
from tests.support.books import Books, call, mint_key, ndjson, price
from tests.support.processes import free_port, wait_until
from tests.support.sites import Site, kafka_section
from tests.support.spools import serve, store


def valid_keys(settings):
    """As a reader sees them, before anything has written to the ledger."""
    policy = policy_of(Ledger(settings, create=False).snapshot())
    return {holder.key_id for holder in policy.holders_by_digest.values()}


def two_keys(books):
    keys = [mint_key("tenant", tenant="acme")[0] for _ in range(2)]
    books.store(*keys)
    return [key.id for key in keys]


@pytest.mark.parametrize("fate", ["intact", "deleted", "damaged"])
def test_a_restore_revives_no_key_and_loses_no_call(books, cli, fate):
    kept, leaked = two_keys(books)
    books.store(price(per_million_output=2))
    serve(books, 10, output_tokens=1_000_000)
    store(books)
    assert cli("backup backup").endswith("10 calls.\n")
    assert "10 calls" in cli("verify --data backup")
    serve(books, 20, restarts=2, output_tokens=1_000_000)
    store(books)
    cli(f"key revoke {leaked}")
    cli("budget set --tenant acme --limit 5")
    ledger = books.settings.data_dir / "ledger"
    if fate == "deleted":
        shutil.rmtree(ledger)
    elif fate == "damaged":
        for path in [*ledger.glob("kind=call/*/*"), ledger / f"_delta_log/{2:020}.json"]:
            path.write_bytes(b"rubble")

    said = cli("restore backup")
    assert "Restored 10 calls from backup. With those that came after it, the ledger has 30." in said
    assert ("budget acme" in said) == (fate == "intact")
    assert valid_keys(books.settings) == {kept}
    assert cli.books.value("SELECT sum(cost) FROM calls") == 60
    assert "The books are right" in cli("verify")


@pytest.mark.parametrize("backup", ["by hand", "by the command"])
def test_a_copy_that_is_put_back_by_hand_revives_no_key(books, cli, tmp_path, caplog, backup):
    kept, leaked = two_keys(books)
    ledger = books.settings.data_dir / "ledger"
    shutil.copytree(ledger, tmp_path / "backup/ledger") if backup == "by hand" else cli("backup backup")
    serve(books, 20, restarts=2)
    store(books)
    cli(f"key revoke {leaked}")
    cli.write("calls.csv", "node,tenant,provider,model,ended_at\ngpu-1,acme,local,smol,2026-12-01T10:00:00Z\n")
    cli("import calls.csv")
    shutil.rmtree(ledger)
    shutil.copytree(tmp_path / "backup/ledger", ledger)

    assert valid_keys(books.settings) == {kept}
    restarted = cli.books
    assert "The ledger has gone back from 21 calls to 0" in caplog.text
    assert restarted.value("SELECT count(*) FROM audit WHERE type = 'key_revocation'") == 1
    assert store(restarted) == 20
    [difference] = differences(restarted.snapshot())
    assert "lacks 1 import" in difference


def test_a_restore_that_would_lose_calls_says_so_first_and_counts_them_after(books, cli, monkeypatch):
    monkeypatch.setattr(reader, "STORED_BYTES_MAX", 0)
    monkeypatch.setattr("fleetmeter_transport.spool.writer.SEGMENT_BYTES_MAX", 1)
    with SpoolWriter(books.settings.spool_dir, node="gpu-1") as spool:
        for number in range(10):
            spool.append("gpu-1", ndjson(call()))
            if number == 3:
                store(books)
                cli("backup backup")
    assert store(books) == 10
    assert "add --accept-loss" in cli.error("restore", "backup")
    assert store(books) == 10
    assert "Node 'gpu-1' wrote 5 calls between" in cli("restore backup --accept-loss")
    assert store(books) == 5


@pytest.mark.parametrize(("choice", "valid"), [("revoke", 0), ("keep", 2)])
def test_on_a_new_machine_the_keys_need_a_decision(books, cli, tmp_path, choice, valid):
    two_keys(books)
    cli("backup backup")
    assert "The backup has 2 valid keys" in cli.error("restore", "backup", "--data", "new")
    cli(f"restore backup --data new --keys {choice}")
    assert len(valid_keys(Books(tmp_path / "new").settings)) == valid


def test_both_are_safe_under_traffic(books, cli):
    stop, served = threading.Event(), []

    def traffic():
        with SpoolWriter(books.settings.spool_dir) as spool:
            while not stop.wait(0.005):
                served.append(spool.append("gpu-1", ndjson(call())))

    with ThreadPoolExecutor() as threads:
        logs = lambda: spool_partitions(books.settings.spool_dir)  # noqa: E731
        running = [threads.submit(traffic), threads.submit(run_embedded, Step(books.settings), logs, stop)]
        try:
            for _ in range(2):
                version = books.snapshot().version
                wait_until(lambda version=version: books.snapshot().version > version, "a commit")
                cli("backup backup")
            assert "The books are right" in cli("verify --data backup")
            cli("restore backup")
        finally:
            stop.set()
    assert [task.result() for task in running] == [None, None]
    assert (store(books), list(differences(books.snapshot()))) == (len(served), [])


def test_from_s3_to_s3_and_to_disk(s3, cli, tmp_path):
    url, place = s3.new_url(), s3.new_url()
    cli.write("fleetmeter.toml", f'[ledger]\nurl = "{url}"\n')
    books = Books(tmp_path / "fleetmeter-data", ledger={"url": url})
    kept, leaked = two_keys(books)
    books.store(call())
    cli(f"backup {place}")
    cli(f"key revoke {leaked}")
    serve(books, 2)
    store(books)
    assert "Restored 1 call" in cli(f"restore {place}")
    assert (valid_keys(books.settings), store(books)) == ({kept}, 3)
    cli("backup on-disk")
    assert Books(tmp_path / "on-disk").value("SELECT count(*) FROM calls") == 3


def test_a_backup_never_takes_the_place_of_other_books(books, cli, tmp_path):
    books.store(call())
    Books(tmp_path / "other").store(call(), call())
    assert "is not a backup" in cli.error("backup", "other")
    assert "the ledger itself" in cli.error("backup", "fleetmeter-data")
    assert "There is no backup" in cli.error("restore", "nowhere")
    cli("backup backup")
    assert "a backup of another ledger" in cli.error("backup", "backup", "--data", "other")
    [file] = (tmp_path / "backup/ledger").glob("kind=call/*/*")
    file.write_bytes(file.read_bytes()[:100])
    assert file.name in cli.error("restore", "backup")
    assert list(differences(books.snapshot())) == []


def test_a_ledger_of_format_1_is_backed_up_before_its_migration_and_after(cli, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "formats/format-1-imported.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    usage = "usage --by tenant,model --bucket month --format csv"
    before = cli(usage), cli("billing show")
    cli("backup backup")
    cli("restore backup --data new --keys keep")
    assert (cli(f"{usage} --data new"), cli("billing show --data new")) == before
    cli("worker --drain")
    cli("backup backup")
    assert cli("verify --data backup") == cli("verify")


def test_on_kafka_a_lost_data_folder_comes_back_whole(kafka_site, cli):
    config = f"--config {kafka_site.folder}/fleetmeter.toml --data {kafka_site.data_dir}"
    kept, leaked = two_keys(Books(kafka_site.data_dir))
    cli(f"backup backup {config}")
    kafka_site.publish(call(), call())
    cli(f"key revoke {leaked} {config}")
    shutil.rmtree(kafka_site.data_dir)
    assert "the ledger has 2" in cli(f"restore backup {config}")
    assert valid_keys(kafka_site.settings) == {kept}


@pytest.mark.parametrize("group", [{}, {"group": "named"}])
def test_a_copy_has_a_group_of_its_own(tmp_path, group):
    kafka = {"servers": "127.0.0.1:9092", **group}
    production = Books(tmp_path / "production", kafka=kafka)
    shutil.copytree(tmp_path / "production", tmp_path / "copy")
    books = [production, Books(tmp_path / "production", kafka=kafka), Books(tmp_path / "copy", kafka=kafka)]
    first, second, copy = (consumer_group(each.ledger, each.settings.kafka) for each in books)
    assert first == second == group.get("group", first) != copy


def test_a_copy_changes_nothing_in_production_until_it_takes_over(kafka_site, tmp_path, cli):
    Step(kafka_site.settings)
    copy = Site(
        tmp_path / "copy", kafka={"servers": (kafka := kafka_site.settings.kafka).servers, "topic": kafka.topic}
    )
    shutil.copytree(kafka_site.data_dir, copy.data_dir)
    config = f"--config {copy.folder}/fleetmeter.toml --data {copy.data_dir}"
    cli(f"budget set --tenant acme --limit 5 {config}")
    assert sum(map(len, kafka_site.on_topic(lambda topic: topic.spans()))) == 0
    cli(f"worker --take-over {config}")
    assert not is_copy(copy.ledger)


def test_a_key_is_revoked_while_kafka_is_down_and_the_topic_learns_of_it_later(books, cli, kafka_broker, tmp_path):
    kept, leaked = two_keys(books)
    cli(f"key revoke {leaked} --kafka 127.0.0.1:{free_port()}")
    assert valid_keys(books.settings) == {kept}
    site = Site(tmp_path, kafka=kafka_section(kafka_broker, partitions=1))
    site.ship()
    assert leaked.encode() in site.on_topic(lambda topic: topic.record_at(0, 0)).value
