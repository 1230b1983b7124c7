"""Kafka, as the shipper, the worker and the health check use it. It is slow to import, so import it only for use."""

from fleetmeter_transport.kafka.failures import KafkaUnavailable, Outage
from fleetmeter_transport.kafka.security import security_options
from fleetmeter_transport.kafka.topic import BatchTooLarge, Topic, check_reachable

__all__ = ["BatchTooLarge", "KafkaUnavailable", "Outage", "Topic", "check_reachable", "security_options"]
