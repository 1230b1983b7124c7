"""Apache Kafka, from its jars, where each process is both broker and controller."""

import contextlib
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import trustme
from cryptography.hazmat.primitives import serialization

from tests.support.processes import Daemon, free_port, run
from tests.support.services.downloads import DOWNLOAD_TIMEOUT_S, cached, tool

VERSION = "4.4.0"

_POM = f"""
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>fleetmeter</groupId><artifactId>kafka-jars</artifactId><version>1</version><packaging>pom</packaging>
  <dependencies>
    <dependency><groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>{VERSION}</version></dependency>
    <dependency><groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version></dependency>
  </dependencies>
</project>
"""
# A short-lived broker on a small machine starts sooner without the optimising compiler and the check of its jars.
_JAVA_OPTIONS = (
    *("-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"),
    *("-XX:+UnlockDiagnosticVMOptions", "-XX:-BytecodeVerificationRemote"),
)


def jars():
    def download(folder):
        (folder / "pom.xml").write_text(_POM)
        goal = ("dependency:copy-dependencies", "-DoutputDirectory=lib")
        run(tool("mvn"), "--quiet", "--batch-mode", *goal, cwd=folder, timeout_s=DOWNLOAD_TIMEOUT_S)

    return cached(f"kafka-{VERSION}", download) / "lib"


class Broker:
    """A broker whose data lives in `folder`, and so outlasts `kill` and `start`. Entering it starts it.

    With `secure`, it also listens at `secure_address` with TLS (trust `ca_file`) and SASL (SCRAM-SHA-512).
    """

    username = "fleetmeter"
    password = "test-password"

    def __init__(self, folder, *, secure=False, properties=None, overrides=None):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.address = f"127.0.0.1:{free_port()}"
        self.secure_address = f"127.0.0.1:{free_port()}" if secure else None
        self.ca_file = self.folder / "ca.pem"
        self.daemon = None
        self._java = (tool("java"), *_JAVA_OPTIONS, "-cp", jars() / "*")
        self._config = self.folder / "server.properties"
        properties = properties or self._properties() | (overrides or {})
        self._config.write_text("".join(f"{name}={value}\n" for name, value in properties.items()))
        user = ("--add-scram", f"SCRAM-SHA-512=[name={self.username},password={self.password}]") if secure else ()
        run(*self._java, "kafka.tools.StorageTool", "format", "-t", "fleetmeter-test-broker", "-c", self._config, *user)

    def start(self):
        self.daemon = Daemon(*self._java, "kafka.Kafka", self._config)
        self.daemon.wait_for_output("Kafka Server started", timeout_s=300)

    def kill(self):
        self.daemon.kill()

    @staticmethod
    def new_topic_name():
        """A name that no other test on this broker uses."""
        return f"events-{uuid.uuid4().hex[:12]}"

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *exception):
        self.kill()

    def _properties(self):
        controller = f"127.0.0.1:{free_port()}"
        properties = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{controller}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"PLAINTEXT://{self.address},CONTROLLER://{controller}",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL",
            "log.dirs": self.folder / "data",
            "log.cleaner.enable": "false",
            "auto.create.topics.enable": "false",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            "group.initial.rebalance.delay.ms": 0,
            "group.min.session.timeout.ms": 1000,
            # A killed broker cannot register again until its old session has expired.
            "broker.session.timeout.ms": 3000,
            "broker.heartbeat.interval.ms": 300,
        }
        if self.secure_address:
            properties["listeners"] += f",SASL_SSL://{self.secure_address}"
            properties |= self._secure_properties()
        return properties

    def _secure_properties(self):
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca_file)
        keystore = self.folder / "broker.pem"
        _write_keystore(authority.issue_cert("127.0.0.1"), keystore)
        return {
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": keystore,
            "sasl.enabled.mechanisms": "SCRAM-SHA-512",
            "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": (
                "org.apache.kafka.common.security.scram.ScramLoginModule required;"
            ),
        }


class Cluster(contextlib.ExitStack):
    """Three brokers, of which any one may be down. Entering it starts them."""

    new_topic_name = staticmethod(Broker.new_topic_name)

    def __init__(self, folder):
        super().__init__()
        ports = {node: (free_port(), free_port()) for node in (1, 2, 3)}
        self.address = ",".join(f"127.0.0.1:{port}" for port, _ in ports.values())

        def formatted(node):
            overrides = {
                "node.id": node,
                "controller.quorum.voters": ",".join(f"{n}@127.0.0.1:{port}" for n, (_, port) in ports.items()),
                "listeners": "PLAINTEXT://127.0.0.1:{},CONTROLLER://127.0.0.1:{}".format(*ports[node]),
                "offsets.topic.replication.factor": 3,
                "replica.lag.time.max.ms": 5000,
            }
            return Broker(Path(folder, str(node)), overrides=overrides)

        jars()
        with ThreadPoolExecutor() as threads:
            self.brokers = list(threads.map(formatted, ports))

    def __enter__(self):
        # None is ready before a majority has started.
        with contextlib.ExitStack() as started, ThreadPoolExecutor() as threads:
            list(threads.map(started.enter_context, self.brokers))
            self.push(started.pop_all())
        return self


def _write_keystore(certificate, path):
    # Kafka reads a key only as PKCS #8.
    key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), password=None)
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(pem + certificate.cert_chain_pems[0].bytes())
