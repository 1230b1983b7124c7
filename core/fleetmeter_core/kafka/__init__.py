"""The Kafka client that the shipper, the worker and the health check share. Only they import it."""

from fleetmeter_core.kafka.connections import KafkaUnavailable, Outage, security_options
from fleetmeter_core.kafka.topic import OutOfRange, TooLarge, Topic, check_reachable

__all__ = ["KafkaUnavailable", "OutOfRange", "Outage", "TooLarge", "Topic", "check_reachable", "security_options"]
