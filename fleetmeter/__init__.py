"""Metering for fleets of LLM servers."""
