"""The way from the spool to Kafka."""

from fleetmeter_transport.shipper.partitions import ship, ship_all, shipping
from fleetmeter_transport.shipper.publish import publish

__all__ = ["publish", "ship", "ship_all", "shipping"]
