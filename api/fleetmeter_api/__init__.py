"""The query API, the edge that proxies ask, and the dashboard."""
