"""Who used each node's GPUs: the split of its busy time among the calls that ran on it."""
