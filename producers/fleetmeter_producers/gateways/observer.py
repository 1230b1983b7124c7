"""What all three translators share: from a sender's attributes to an observation, with whose call it is and where."""

import base64
import binascii
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from msgspec import DecodeError
from msgspec.structs import replace

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.fields import DURATION_MAX, EARLIEST_TIME, WRONG_CLOCK_LEAD_MAX
from fleetmeter_core.events.observations import Observation, Vantage
from fleetmeter_core.events.traffic import DEFAULT_TENANT, UNNAMED_MODEL
from fleetmeter_core.policy import Holder
from fleetmeter_core.settings import Settings
from fleetmeter_core.tags import TAG_VALUE_LENGTH_MAX, TAGS_MAX, is_tag_name
from fleetmeter_producers.gateways.hosts import Hosts
from fleetmeter_producers.wire.charges import name_in
from fleetmeter_producers.wire.counts import NamedCounts, TokenCounts, fill_counts
from fleetmeter_producers.wire.figures import (
    DECODE_TOKENS_MIN,
    STREAM_DECODE_MIN_MS,
    STREAM_PROMPT_TOKENS_MIN,
    thousandths,
    tokens_per_second,
)

type Attributes = dict[str, Any]

CALLS_PER_BODY_MAX = 100_000
UNDECODABLE = (DecodeError, UnicodeDecodeError, RecursionError)
# How LiteLLM's ids for the Responses API begin. They are "litellm:...;response_id:ID" in base64.
_WRAPPED_ID = "resp_bGl0ZWxsbT"
_DURATION_MAX_S = DURATION_MAX.total_seconds()
_NUMBERS = (int, float)
_EARLIEST_S = EARLIEST_TIME.timestamp()


class UnreadableBody(FleetmeterError):
    """Nothing in the body can be used."""


class TooManyEntries(UnreadableBody):
    def __init__(self) -> None:
        super().__init__(f"The body has over {CALLS_PER_BODY_MAX:,} entries. Send it in parts.")


class UnusableEntry(Exception):
    """One entry is of a model call, and cannot be booked. Its neighbours can."""


@dataclass
class Translation:
    observations: list[Observation] = field(default_factory=list)
    rejected: int = 0
    # Why the first of those was.
    reason: str | None = None

    def reject(self, entry: str, cause: object) -> None:
        self.rejected += 1
        self.reason = self.reason or f"{entry}: {cause}"


@dataclass(frozen=True)
class LabelNames:
    """The attributes in which a sender names these, best first."""

    tenant: tuple[str, ...] = ()
    user: tuple[str, ...] = ()
    job: tuple[str, ...] = ()


class Observer:
    """For one request, which came with this key."""

    def __init__(self, settings: Settings, holder: Holder, now: datetime) -> None:
        self.settings, self.chosen = settings.ingest, frozenset(settings.ingest.attributes)
        self._holder, self._node, self._hosts = holder, settings.node, Hosts(settings)
        # By what they were made from. Most calls of a batch differ only in their ids, times and counts.
        self.templates: dict[Hashable, Observation | None] = {}
        self._latest_s = (now + WRONG_CLOCK_LEAD_MAX).timestamp()

    def template(self, sender: str, vantage: Vantage) -> Observation:
        """To be filled with what many calls have in common. `dated` makes each call's own copy."""
        return Observation(
            id="",
            sender=sender,
            # What a tenant says must not overrule the fleet's own servers and gateways.
            vantage="client" if self._holder.tenant else vantage,
            node=self._node,
            provider="",
            model=UNNAMED_MODEL,
            tenant=DEFAULT_TENANT,
            ended_at=EARLIEST_TIME,
        )

    def dated(self, template: Observation, id: str, start_s: float | None, end_s: float) -> Observation:
        if not _EARLIEST_S <= end_s <= self._latest_s:
            raise UnusableEntry(f"it ends before {EARLIEST_TIME.year}, or over a year from now")
        if start_s is not None and not 0 <= end_s - start_s <= _DURATION_MAX_S:
            raise UnusableEntry(f"it begins after its end, or over {DURATION_MAX.days} days before it")
        seen = replace(template)
        seen.id, seen.ended_at = id, datetime.fromtimestamp(end_s, UTC)
        seen.sent_at = None if start_s is None else datetime.fromtimestamp(start_s, UTC)
        return seen

    def place(self, seen: Observation, attributes: Attributes, provider: str | None, address: str | None) -> None:
        venue = self._hosts.venue(provider, address, seen.model)
        seen.provider, seen.upstream = venue.provider, venue.upstream
        seen.locality = "local" if venue.is_local else "remote"
        if not venue.is_local:
            seen.node = seen.sender.partition("/")[0] or seen.sender
        elif node := first_name(attributes, self.settings.node) or venue.node:
            seen.node, seen.node_source = node, "settings"
        elif node := venue.host or first_name(attributes, ("k8s.node.name", "host.name")):
            seen.node = node
        else:
            seen.node_source = "default"

    def label(self, seen: Observation, attributes: Attributes, names: LabelNames, tags: dict[str, Any]) -> None:
        """`tags` are those that the sender gives by default."""
        holder, chosen = self._holder, self.settings
        tenant = holder.tenant or first_name(attributes, chosen.tenant + names.tenant)
        seen.tenant = tenant or name_in(attributes.get("service.name")) or DEFAULT_TENANT
        seen.tenant_assumed = not tenant
        seen.user = holder.user or first_name(attributes, chosen.user + names.user)
        seen.job = first_name(attributes, chosen.job + names.job)
        seen.key_id = holder.key_id if holder.tenant else None
        if tags or chosen.tags or holder.tags:
            mapped = {name: attributes.get(attribute) for name, attribute in chosen.tags.items()}
            seen.tags = _usable_tags(holder.tags or {}, mapped, tags)


def first_name(attributes: Attributes, names: Iterable[str]) -> str | None:
    for name in names:
        if name in attributes and (value := _as_name(attributes[name])):
            return value
    return None


def _as_name(value: object) -> str | None:
    return name_in(str(value) if type(value) is int else value)


def _usable_tags(*best_first: dict[str, Any]) -> dict[str, str] | None:
    tags: dict[str, str] = {}
    for source in best_first:
        for name, value in source.items():
            if len(tags) < TAGS_MAX and name not in tags and (text := _as_name(value)) and is_tag_name(name):
                tags[name] = text[:TAG_VALUE_LENGTH_MAX]
    return tags or None


def response_id_in(value: object) -> str | None:
    if type(value) is not str:
        return None
    if value.startswith(_WRAPPED_ID):
        try:
            value = base64.b64decode(value[5:] + "==").decode().rpartition("response_id:")[2]
        except binascii.Error, ValueError:
            return None
    return name_in(value)


def status_in(value: object) -> int | None:
    digits = str(value) if type(value) in (int, str) else ""
    return int(digits) if len(digits) == 3 and digits.isascii() and digits.isdigit() and digits >= "100" else None


def milliseconds_in(seconds: Any) -> float | None:
    return round(seconds * 1e6) / 1000 if type(seconds) in _NUMBERS and 0 <= seconds <= _DURATION_MAX_S else None


def fill_usage(seen: Observation, named: NamedCounts) -> None:
    """By the proxy's own rules for a usage object."""
    fill_counts(counts := TokenCounts(), named)
    # A gateway guesses at the prompt of a call that failed before any output, though nobody bills for it.
    if seen.outcome == "ok" or counts.output_tokens:
        seen.input_tokens, seen.output_tokens = counts.input_tokens, counts.output_tokens
        seen.cached_tokens, seen.cache_write_tokens = counts.cached_tokens, counts.cache_write_tokens
        seen.reasoning_tokens, seen.tokens_estimated = counts.reasoning_tokens, counts.doubtful
        seen.quantities = counts.quantities or None if seen.locality == "remote" else None


def fill_stream_speeds(seen: Observation, first_token_s: object) -> None:
    """From the time to a stream's first token, which is all that a gateway or an SDK can measure."""
    if (first_ms := milliseconds_in(first_token_s)) is None or seen.sent_at is None or seen.outcome != "ok":
        return
    seen.streamed, seen.source, seen.first_token_ms = True, "stream", first_ms
    # Reasoning may be hidden, and then comes before the first token.
    if seen.reasoning_tokens or seen.tokens_estimated:
        return
    seen.prompt_ms = first_ms
    # Without a count of the cache's hits, the prompt would seem to have been read at any speed.
    if seen.input_tokens and seen.cached_tokens is not None:
        processed = seen.input_tokens - seen.cached_tokens
        seen.prompt_tps = tokens_per_second(processed, first_ms) if processed >= STREAM_PROMPT_TOKENS_MIN else None
    decode_ms = (seen.ended_at - seen.sent_at).total_seconds() * 1000 - first_ms
    if decode_ms >= STREAM_DECODE_MIN_MS and (tokens := seen.output_tokens or 0) >= DECODE_TOKENS_MIN:
        seen.decode_ms, seen.decode_tps = thousandths(decode_ms), tokens_per_second(tokens - 1, decode_ms)
