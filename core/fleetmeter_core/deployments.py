import msgspec


class Deployment(msgspec.Struct, kw_only=True, frozen=True, cache_hash=True, omit_defaults=True):
    """One model on one upstream. It is sent to the coordinator and to peers, so it has no address or secret."""

    upstream: str
    node: str
    provider: str
    model: str
    # The request formats that the upstream takes, by whatever names the proxy gives them.
    formats: frozenset[str]
    # The label of a remote upstream's key. None means that the upstream is local.
    credential: str | None = None
    # Other names that mean this model, such as "llama3" for "llama3:latest".
    aliases: tuple[str, ...] = ()
    # As configured: a call takes this part of the node's pool.
    slots: int | None = None
    # How many calls the server itself runs at once, over all its models and for this one.
    server_slots: int | None = None
    model_slots: int | None = None
    queue_timeout_s: float
    call_timeout_s: float
    context_window: int | None = None
    capabilities: tuple[str, ...] = ()

    @property
    def is_local(self) -> bool:
        return self.credential is None
