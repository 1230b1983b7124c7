import msgspec


class Section(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """A table of fleetmeter.toml. A misspelt key is an error, since ignoring it would hide the mistake."""
