"""The node proxy, which admits, relays and measures calls. `service.Proxy` puts it together."""
