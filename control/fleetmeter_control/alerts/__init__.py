"""Keeping alerts across restarts, and getting them to their receivers."""
