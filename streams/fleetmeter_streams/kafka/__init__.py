"""The worker on Kafka: a Faust agent over the batch step."""
