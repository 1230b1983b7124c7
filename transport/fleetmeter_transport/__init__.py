"""How events travel: the spool, the Kafka client, the shipper, and files that survive a power cut."""
