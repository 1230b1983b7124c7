"""The query API, the coordinator that proxies ask, and the dashboard."""
