"""What the proxy needs to know of a request. The prompt is never decoded, and goes on as the bytes that came."""

import contextlib
import re
from itertools import count
from typing import Any

import msgspec

from fleetmeter_core.events.fields import NAME_LENGTH_MAX
from fleetmeter_producers.wire.formats import Format
from fleetmeter_producers.wire.forms import boundary_of, form_fields, with_field
from fleetmeter_producers.wire.reply import CHARACTERS_PER_TOKEN

FIELDS_MAX = 1_000
CONTROL_BYTES_MAX = 64 * 2**10
_UNCOUNTED_BYTES_MAX = 2**20

# In the order in which a chat template puts them, so that a conversation that grows keeps its prefix.
_PROMPT_FIELDS = (
    *("tools", "system", "instructions", "previous_response_id", "context", "query"),
    *("messages", "input", "prompt", "suffix", "documents", "items", "texts", "images"),
)
# What vLLM's and SGLang's own routes call it. Some of these names mean other things in the formats above.
_OTHER_PROMPT_FIELDS = ("text", "input_ids", "token_ids", "queries", "text_1", "text_2", "data_1", "data_2", "inputs")
_CONTROL_FIELDS = {
    name: (msgspec.json.Decoder[Any](kind | None).decode, wanted)
    for name, kind, wanted in (
        ("model", str, "text"),
        ("stream", bool, "a boolean"),
        ("stream_options", dict, "an object"),
    )
}
# Ollama matches field names whatever their case, and budgets read the limits in its `options`.
_EXACT_FIELDS = frozenset((*_CONTROL_FIELDS, "options"))
# These change what a call is charged for, or how its reply is counted.
_TERMS = frozenset(("n", "n_cmpl", "echo", "service_tier", "speed", "inference_geo", "web_search_options"))
CHOICES_MAX = 1_000_000
_LIST_ITEMS_DECODED_MAX = 100_000
_ATTACHMENT_BYTES_MIN = 1000
_ATTACHMENT = re.compile(rb'"(?:data:[^,"]{0,100},)?[A-Za-z0-9+/=]{%d,}+' % _ATTACHMENT_BYTES_MIN)
# A model sees an image as a few hundred to a few thousand tokens, whatever its size in bytes.
ATTACHMENT_TOKENS = 1000

_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_items = msgspec.json.Decoder(list[msgspec.Raw]).decode


class _Metadata(msgspec.Struct, gc=False):
    user_id: str | int | None = None


_USER_FIELDS = {
    name: msgspec.json.Decoder[Any](kind).decode
    for name, kind in (("user", str | int), ("safety_identifier", str | int), ("metadata", _Metadata))
}


class BadRequest(Exception):
    """The body cannot be metered. The message says why."""


class _FieldName:
    """A type that msgspec does not know, so that it asks a hook for each."""

    def __init__(self, text: str) -> None:
        self.text = text


class ModelRequest(msgspec.Struct, gc=False):
    format: Format
    # Empty if the client named none, which llama.cpp allows.
    model: str
    streamed: bool
    # The client's body, and whether `body` asks for a usage event that this does not.
    original: bytes
    added_usage: bool
    # The fields that hold it, as views of the client's bytes.
    prompt: list[msgspec.Raw]
    # Whom the client says it acts for.
    user: str | None = None
    _input_tokens_guess: int | None = None
    # Those of _TERMS that it sets, how many prompts it has, and how many choices it asks for each.
    terms: dict[str, Any] | None = None
    prompts: int = 1
    choices: int = 1

    @property
    def replies(self) -> int:
        return self.prompts * self.choices

    @property
    def body(self) -> bytes:
        """What to send on. It is made when it is sent, so that a call that waits holds its prompt only once."""
        return self.body_for_a_stream() if self.added_usage else self.original

    def body_for_a_stream(self) -> bytes:
        fields = _decode_fields(self.original)
        options = _control(fields, "stream_options") or {}
        return msgspec.json.encode(fields | {"stream": True, "stream_options": options | {"include_usage": True}})

    def guess_input_tokens(self) -> int | None:
        if self.prompt and self._input_tokens_guess is None:
            text, attachments = _without_attachments(b"".join(self.prompt))
            self._input_tokens_guess = -(-len(text) // CHARACTERS_PER_TOKEN) + attachments * ATTACHMENT_TOKENS
        return self._input_tokens_guess

    def forget_text(self) -> None:
        """Free the memory of a request that has been sent."""
        self.guess_input_tokens()
        self.original, self.prompt = b"", []


def _without_attachments(text: bytes) -> tuple[bytes, int]:
    """The rest, and how many there were."""
    # An attachment covers one of these stretches. Looking for a space in each is 30 times as fast as the pattern.
    step = _ATTACHMENT_BYTES_MIN // 2
    if all(text.find(b" ", end - step, end) >= 0 for end in range(step, len(text) + 1, step)):
        return text, 0
    return _ATTACHMENT.subn(b"", text)


def parse_request(format: Format, body: bytes, content_type: bytes = b"", path_model: str = "") -> ModelRequest:
    """Azure's clients name the model in the path. It is put into the body, where other servers look for it."""
    if format.takes_files and not body[:64].lstrip().startswith(b"{"):
        return _parse_upload(format, body, content_type, path_model)
    try:
        fields = _decode_fields(body) if len(body) <= _UNCOUNTED_BYTES_MAX else _decode_counting(body)
    except ValueError as error:
        raise BadRequest(f"The body is not a JSON object: {error}.") from None
    except RecursionError:
        raise BadRequest("The body is nested too deeply.") from None
    _check(fields)
    model, asked = _checked_model(path_model or _control(fields, "model") or ""), _control(fields, "stream")
    if path_model and path_model != _control(fields, "model"):
        return parse_request(format, msgspec.json.encode(fields | {"model": path_model}))
    streamed = format.generates and (format.streams_by_default if asked is None else asked)
    options = _control(fields, "stream_options") or {}
    added_usage = streamed and format.usage_on_request and options.get("include_usage") is not True
    names = [*filter(fields.__contains__, _PROMPT_FIELDS)] or filter(fields.__contains__, _OTHER_PROMPT_FIELDS)
    prompt = [fields[name] for name in names]
    if not prompt and not format.bounded:
        prompt = [msgspec.Raw(body)]
    request = ModelRequest(format, model, streamed, body, added_usage, prompt, _user(fields))
    if not _TERMS.isdisjoint(fields):
        request.terms = terms = _terms(fields)
        request.choices = max(copies_of(terms.get("n")), copies_of(terms.get("n_cmpl")))
    if "prompt" in fields:
        request.prompts = _prompts_in(fields["prompt"])
    return request


def copies_of(value: Any) -> int:
    """How many choices a field such as `n` asks for. vLLM also takes 2.0 and "2"."""
    try:
        return 1 if value is None else int(min(max(float(value), 1), CHOICES_MAX))
    except TypeError, ValueError, OverflowError:
        return 1


def _terms(fields: dict[str, msgspec.Raw]) -> dict[str, Any]:
    terms = {}
    for name in _TERMS.intersection(fields):
        if len(fields[name]) > CONTROL_BYTES_MAX:
            raise _too_long(name)
        with contextlib.suppress(ValueError, RecursionError):
            terms[name] = msgspec.json.decode(fields[name])
    return {name: value for name, value in terms.items() if value is not None and value is not False}


def _prompts_in(prompt: msgspec.Raw) -> int:
    """Completions take a list of prompts, or one prompt as a list of token numbers."""
    if memoryview(prompt)[0] != ord("["):
        return 1
    text = bytes(prompt)
    most = text.count(b'"') // 2 + text.count(b"[") - 1
    if most > 1 and text.count(b",") <= _LIST_ITEMS_DECODED_MAX:
        return len(_decode_items(text))
    # Decoding millions of items would hold up every stream, so a longer list has the most that it could.
    return min(max(most, 1), CHOICES_MAX)


def _parse_upload(format: Format, body: bytes, content_type: bytes, path_model: str) -> ModelRequest:
    fields: dict[str, str] = {}
    boundary = boundary_of(content_type)
    try:
        for name, content in form_fields(body, boundary) if boundary else ():
            if name in ("model", "stream"):
                if name in fields:
                    raise BadRequest(f"The form has `{name}` twice.")
                fields[name] = str(content[:CONTROL_BYTES_MAX], "utf-8")
    except ValueError:
        raise BadRequest("The body is not a whole multipart form.") from None
    model = _checked_model(fields.get("model", path_model))
    if path_model and model != path_model:
        raise BadRequest("The form and the path name different models.")
    if boundary and path_model and "model" not in fields:
        body = with_field(body, boundary, "model", model)
    streamed = fields.get("stream", "").lower() in ("true", "1")
    return ModelRequest(format, model, streamed, body, False, [], None, ATTACHMENT_TOKENS)


def _checked_model(model: str) -> str:
    if len(model) > NAME_LENGTH_MAX:
        raise BadRequest(f"`model` is longer than {NAME_LENGTH_MAX} characters.")
    return model


def _user(fields: dict[str, msgspec.Raw]) -> str | None:
    """From OpenAI's two fields or Anthropic's. One of the wrong type is left for the server to refuse."""
    for name, decode in _USER_FIELDS.items():
        if name in fields and len(fields[name]) <= CONTROL_BYTES_MAX:
            try:
                found = decode(fields[name])
            except ValueError, RecursionError:
                continue
            found = found.user_id if isinstance(found, _Metadata) else found
            if found is not None and (user := str(found).strip()):
                return user[:NAME_LENGTH_MAX]
    return None


def _decode_counting(body: bytes) -> dict[str, msgspec.Raw]:
    """Stop at the limit: millions of fields would hold up every stream for seconds."""
    numbers = count(1)

    def counted(_: type, name: str) -> _FieldName:
        if next(numbers) > FIELDS_MAX:
            raise _too_many_fields()
        return _FieldName(name)

    fields = msgspec.json.decode(body, type=dict[_FieldName, msgspec.Raw], dec_hook=counted)
    return {name.text: value for name, value in fields.items()}


def _too_many_fields() -> BadRequest:
    return BadRequest(f"The body has more than {FIELDS_MAX:,} fields.")


def _too_long(name: str) -> BadRequest:
    return BadRequest(f"`{name}` is longer than {CONTROL_BYTES_MAX // 2**10} KiB.")


def _control(fields: dict[str, msgspec.Raw], name: str) -> Any:
    if name not in fields:
        return None
    if len(fields[name]) > CONTROL_BYTES_MAX:
        raise _too_long(name)
    decode, wanted = _CONTROL_FIELDS[name]
    try:
        return decode(fields[name])
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"`{name}` must be {wanted}: {error}.") from None


def _check(fields: dict[str, msgspec.Raw]) -> None:
    """Refuse whatever a server could read otherwise than the proxy does, since it would be metered wrongly."""
    if len(fields) > FIELDS_MAX:
        raise _too_many_fields()
    # Nearly every request has only lower-case names, which one look at all of them shows.
    names = "".join(fields)
    if names != names.casefold() and (
        mistaken := _EXACT_FIELDS.intersection(map(str.casefold, fields.keys() - _EXACT_FIELDS))
    ):
        name = next(name for name in fields if name not in mistaken and name.casefold() in mistaken)
        raise BadRequest(f"Write the field {name!r} as {name.casefold()!r}.")
    # vLLM also takes 1 and "true" for true.
    if "background" in fields and bytes(fields["background"]) not in (b"false", b"null"):
        raise BadRequest("A background response cannot be metered, since it ends after its call. Stream it instead.")
