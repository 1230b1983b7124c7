"""The rules behind `diagnose`, `retries` and `size`. They take figures and read nothing."""
