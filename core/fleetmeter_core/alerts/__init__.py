"""What is wrong with a fleet: the rules that find it, and when an alert starts, ends and is told."""
