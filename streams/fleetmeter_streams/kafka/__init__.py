"""The worker on Kafka: a Faust agent over the batch step."""

from fleetmeter_streams.kafka.app import run_on_kafka

__all__ = ["run_on_kafka"]
