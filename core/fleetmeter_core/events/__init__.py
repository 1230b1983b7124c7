"""The events, and the registry that lists them."""
