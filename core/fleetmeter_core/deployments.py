import msgspec

# A server throughout the fleet: its node, and its name there.
ServerId = tuple[str, str]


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
    # The names that its server lists, if those are not just `model`: further served names, and LoRA adapters.
    listed_as: tuple[str, ...] = ()
    # Such as "llama.cpp" or "vllm", where the server has shown it.
    server_kind: str | None = None
    # As configured. It goes before the next two.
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

    @property
    def server(self) -> ServerId:
        return self.node, self.upstream

    @property
    def listed_names(self) -> tuple[str, ...]:
        return self.listed_as or (self.model,)
