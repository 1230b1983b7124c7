"""A folder with a fleetmeter.toml, in which tests run commands as a user would."""

import asyncio
import contextlib
import json
import threading
from functools import cached_property
from pathlib import Path

from aiokafka.admin import AIOKafkaAdminClient

from fleetmeter.config import load_settings
from fleetmeter_core.records import Record
from fleetmeter_streams.kafka.app import run_on_kafka
from fleetmeter_streams.step import Step
from fleetmeter_transport.kafka import Topic
from fleetmeter_transport.shipper import publish, ship_all
from fleetmeter_transport.spool import SpoolWriter
from fleetmeter_warehouse.catalog import connect
from fleetmeter_warehouse.ledger import Ledger
from tests.support.books import ndjson
from tests.support.command_line import CommandLine
from tests.support.processes import fleetmeter, fleetmeter_daemon, free_port, wait_until


def kafka_section(broker, **settings):
    """A topic of its own on `broker`, where a dead worker's partitions are soon handed on."""
    return {"servers": broker.address, "topic": broker.new_topic_name(), "session_timeout_s": 4, **settings}


class Site:
    def __init__(self, folder, *, env=None, **sections):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.env = env
        self.configure(**sections)

    def configure(self, **sections):
        """Write fleetmeter.toml. A section that is None is left out."""
        lines = [
            f"{section}.{name} = {json.dumps(value)}\n"
            for section, values in sections.items()
            for name, value in (values or {}).items()
        ]
        (self.folder / "fleetmeter.toml").write_text("".join(lines))
        self.settings = load_settings(config=str(self.folder / "fleetmeter.toml"), data=str(self.data_dir))

    @property
    def data_dir(self):
        return self.folder / "fleetmeter-data"

    def run(self, *arguments, **options):
        return fleetmeter(*arguments, cwd=self.folder, env=self.env, **options)

    def run_here(self, *arguments):
        """In this process, which saves the second or two that a new one takes to start."""
        where = ("--config", self.folder / "fleetmeter.toml", "--data", self.data_dir)
        return CommandLine(self.folder).run(*map(str, (*where, *arguments)))

    def refusal(self, *arguments):
        """The one line with which a command fails."""
        done = self.run(*arguments, check=False)
        assert done.returncode == 1, done.stdout + done.stderr
        [line] = done.stderr.splitlines()
        return line

    def start(self, *arguments):
        return fleetmeter_daemon(*arguments, cwd=self.folder, env=self.env)

    @contextlib.contextmanager
    def up(self, upstream_url):
        """`fleetmeter up`, ready, as a Daemon with a `proxy_url` and an `api_url`."""
        proxy_port, api_port = free_port(), free_port()
        with self.start("up", "--upstream", upstream_url, "--proxy-port", proxy_port, "--api-port", api_port) as daemon:
            daemon.proxy_url, daemon.api_url = f"http://127.0.0.1:{proxy_port}", f"http://127.0.0.1:{api_port}"
            daemon.wait_for_output("Ready.")
            yield daemon
            daemon.stop()

    def spool(self, *calls):
        """Write each call as a record of its own, as a proxy does."""
        with SpoolWriter(self.settings.spool_dir) as spool:
            for call in calls:
                spool.append(call["node"], ndjson(call))

    def ship(self):
        ship_all(self.settings)

    def publish(self, *calls):
        """Send each call to Kafka as a message of its own, as another machine does."""
        self.on_topic(lambda topic: publish(topic, [Record(call["node"], ndjson(call)) for call in calls]))

    def on_topic(self, action):
        async def act():
            async with Topic(self.settings.kafka) as topic:
                return await action(topic)

        return asyncio.run(act())

    def administer(self, action):
        async def act():
            admin = AIOKafkaAdminClient(bootstrap_servers=self.settings.kafka.servers)
            await admin.start()
            try:
                return await action(admin)
            finally:
                await admin.close()

        return asyncio.run(act())

    def delete_topic(self):
        topic = self.settings.kafka.topic
        self.administer(lambda admin: admin.delete_topics([topic]))
        wait_until(lambda: topic not in self.administer(lambda admin: admin.list_topics()), "the deletion")

    def drain(self, step_type=Step, **options):
        """Run the Faust worker in this process until it has stored all that the topic holds."""
        run_on_kafka(step_type(self.settings), self.settings.kafka, threading.Event(), drain=True, **options)

    @cached_property
    def ledger(self):
        return Ledger(self.settings)

    def rows(self, query):
        with connect(self.ledger.snapshot()) as connection:
            return connection.sql(query).to_arrow_table().to_pylist()

    def column(self, query):
        return [value for row in self.rows(query) for value in row.values()]

    def call_count(self):
        return sum(file.rows for file in self.ledger.snapshot().files("call"))
