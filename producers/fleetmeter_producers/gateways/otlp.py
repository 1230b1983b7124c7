"""OTLP's two encodings of a batch of spans, and of the answer to it."""

import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import batched
from typing import Annotated, Any

import msgspec
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from msgspec import Meta
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTracePartialSuccess,
    ExportTraceServiceResponse,
)
from opentelemetry.proto.common.v1 import common_pb2
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.resource.v1 import resource_pb2
from opentelemetry.proto.trace.v1 import trace_pb2
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from fleetmeter_producers.gateways.observer import (
    CALLS_PER_BODY_MAX,
    UNDECODABLE,
    Attributes,
    Observer,
    TooManyEntries,
    Translation,
    UnreadableBody,
    UnusableEntry,
)
from fleetmeter_producers.gateways.spans import ATTRIBUTES, SpanHead, observe
from fleetmeter_producers.wire.charges import name_in

type _Spans = Iterator[tuple[SpanHead, Attributes]]

_SCALARS = frozenset(("string_value", "int_value", "double_value", "bool_value"))
_SPANS_READ_TOGETHER = 256
_ERROR = Status.STATUS_CODE_ERROR
_unpack_float = struct.Struct("<d").unpack_from


def translate(body: bytes, observer: Observer, *, is_json: bool) -> Translation:
    translation, wanted = Translation(), ATTRIBUTES | observer.chosen
    for number, (span, attributes) in enumerate((_json_spans if is_json else _protobuf_spans)(body, wanted), 1):
        if number > CALLS_PER_BODY_MAX:
            raise TooManyEntries
        try:
            if seen := observe(span, attributes, observer):
                translation.observations.append(seen)
        except UnusableEntry as error:
            translation.reject(f"span {number}", error)
    return translation


def receipt(translation: Translation, *, is_json: bool) -> bytes:
    rejected, reason = translation.rejected, translation.reason
    if is_json:
        partial = {"partialSuccess": {"rejectedSpans": str(rejected), "errorMessage": reason}}
        return msgspec.json.encode(partial if rejected else {})
    partial_success = (
        ExportTracePartialSuccess(rejected_spans=rejected, error_message=reason or "") if rejected else None
    )
    return bytes(ExportTraceServiceResponse(partial_success=partial_success).SerializeToString())


def refusal(message: str, *, is_json: bool) -> bytes:
    """A `google.rpc.Status`. It has its message in the same field as a span's status, which spares a dependency."""
    return msgspec.json.encode({"message": message}) if is_json else Status(message=message).SerializeToString()


def _types() -> list[Any]:
    """OTLP's `TracesData`, which is what a request holds, and its `Span`, but with each attribute left as bytes.

    Most attributes recur in every span, and finding their bytes in a dictionary is ten times as fast as reading them.
    """
    pool = DescriptorPool()
    for module in (common_pb2, resource_pb2, trace_pb2):
        file = FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        owners = (message for message in file.message_type if message.name in ("Span", "Resource"))
        for field in (field for message in owners for field in message.field):
            if field.name in ("attributes", "events", "links"):
                field.type = field.TYPE_BYTES
                field.ClearField("type_name")
        pool.Add(file)
    messages = (trace_pb2.TracesData, trace_pb2.Span)
    return [GetMessageClass(pool.FindMessageTypeByName(message.DESCRIPTOR.full_name)) for message in messages]


_Request, _EncodedSpan = _types()


@lru_cache(maxsize=1)
def _float_heads(wanted: frozenset[str]) -> dict[bytes, str]:
    """An attribute that is a float ends in its eight bytes. These are the bytes before them, and the name in those."""
    return {KeyValue(key=name, value=AnyValue(double_value=0)).SerializeToString()[:-8]: name for name in wanted}


def _wanted_attributes(of_each: Iterable[list[bytes]], wanted: frozenset[str]) -> Iterator[Attributes]:
    """Decode several lists of attributes, and each distinct one only once."""
    # Each list stays empty, or gets a name and a value.
    pairs: defaultdict[bytes, list[Any]] = defaultdict(list)
    pairs_of_each = [[*map(pairs.__getitem__, encoded)] for encoded in of_each]
    float_heads, others = _float_heads(wanted), {}
    for encoded, pair in pairs.items():
        # A server's timings are most of what differs between its spans, and protobuf takes four times as long on one.
        if name := float_heads.get(encoded[:-8]):
            pair += name, *_unpack_float(encoded, -8)
        else:
            others[encoded] = pair
    # Parsing them together, as if one span had them all, takes half as long as one by one.
    together = trace_pb2.Span.FromString(_EncodedSpan(attributes=others).SerializeToString())
    for pair, parsed in zip(others.values(), together.attributes, strict=True):
        if (name := parsed.key) in wanted and (kind := (value := parsed.value).WhichOneof("value")) in _SCALARS:
            pair += name, getattr(value, kind)
    return (dict(filter(None, each)) for each in pairs_of_each)


def _protobuf_spans(body: bytes, wanted: frozenset[str]) -> _Spans:
    try:
        for of_resource in _Request.FromString(body).resource_spans:
            [shared] = _wanted_attributes([of_resource.resource.attributes[:]], wanted)
            for of_scope in of_resource.scope_spans:
                scope = name_in(of_scope.scope.name) or ""
                for spans in batched(of_scope.spans, _SPANS_READ_TOGETHER, strict=False):
                    decoded = _wanted_attributes((span.attributes[:] for span in spans), wanted)
                    for span, attributes in zip(spans, decoded, strict=True):
                        head = SpanHead(
                            scope,
                            span.trace_id[:16].hex(),
                            span.span_id[:8].hex(),
                            span.parent_span_id[:8].hex(),
                            span.start_time_unix_nano,
                            span.end_time_unix_nano,
                            span.status.code == _ERROR,
                        )
                        yield head, shared | attributes
    except DecodeError:
        raise UnreadableBody("The body is not an OTLP trace request in protobuf.") from None


# Protobuf's own JSON parser is pure Python, and would read OTLP's hex ids as base64.
class _Json(msgspec.Struct, rename="camel", gc=False):
    pass


class _AnyValue(_Json):
    string_value: str | None = None
    int_value: int | None = None
    double_value: float | None = None
    bool_value: bool | None = None


class _Pair(_Json):
    key: str = ""
    value: msgspec.Raw = msgspec.Raw(b"{}")


class _SpanStatus(_Json):
    code: Any = None


_Id = Annotated[str, Meta(max_length=32)]
_Nanoseconds = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class _JsonSpan(_Json):
    trace_id: _Id | None = None
    span_id: _Id | None = None
    parent_span_id: _Id | None = None
    start_time_unix_nano: _Nanoseconds = 0
    end_time_unix_nano: _Nanoseconds = 0
    attributes: list[_Pair] | None = None
    status: _SpanStatus | None = None


class _Emitter(_Json):
    """A resource or a scope."""

    name: Any = None
    attributes: list[_Pair] | None = None


class _ScopeSpans(_Json):
    scope: _Emitter | None = None
    spans: list[_JsonSpan] | None = None


class _ResourceSpans(_Json):
    resource: _Emitter | None = None
    scope_spans: list[_ScopeSpans] | None = None


class _TraceRequest(_Json):
    resource_spans: list[_ResourceSpans] | None = None


# Not strict, since OTLP writes 64-bit numbers as text.
_decode_request = msgspec.json.Decoder(_TraceRequest, strict=False).decode
_decode_value = msgspec.json.Decoder(_AnyValue, strict=False).decode


def _json_spans(body: bytes, wanted: frozenset[str]) -> _Spans:
    try:
        request = _decode_request(body)
    except UNDECODABLE as error:
        raise UnreadableBody(f"The body is not an OTLP trace request in JSON: {error}.") from None
    for of_resource in request.resource_spans or ():
        shared = _json_attributes((of_resource.resource or _Emitter()).attributes, wanted, {})
        for of_scope in of_resource.scope_spans or ():
            scope = name_in(of_scope.scope and of_scope.scope.name) or ""
            for span in of_scope.spans or ():
                ids = (span.trace_id or "").lower(), (span.span_id or "").lower(), (span.parent_span_id or "").lower()
                failed = span.status is not None and span.status.code in (_ERROR, "STATUS_CODE_ERROR")
                head = SpanHead(scope, *ids, span.start_time_unix_nano, span.end_time_unix_nano, failed)
                yield head, _json_attributes(span.attributes, wanted, shared.copy())


def _json_attributes(pairs: list[_Pair] | None, wanted: frozenset[str], found: Attributes) -> Attributes:
    for pair in pairs or ():
        if pair.key in wanted:
            try:
                value = _decode_value(pair.value)
            except UNDECODABLE:
                continue
            for scalar in (value.string_value, value.int_value, value.double_value, value.bool_value):
                if scalar is not None:
                    found[pair.key] = scalar
                    break
    return found
