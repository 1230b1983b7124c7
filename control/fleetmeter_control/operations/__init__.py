"""Each change that a person can ask for. An operation takes values and returns data, and prints nothing."""
