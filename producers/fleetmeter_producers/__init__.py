"""Where events come from: the node proxy, its spool, the Kafka shipper and file import."""
