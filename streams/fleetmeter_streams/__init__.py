"""From records to the ledger: the batch step, and the runners that feed it."""
