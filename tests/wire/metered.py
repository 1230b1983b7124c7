"""From a request and its reply to the call that the proxy would record."""

import json
from datetime import UTC, datetime

from fleetmeter_core.events.traffic import Call
from fleetmeter_producers.wire.charges import fill_charges
from fleetmeter_producers.wire.figures import fill_tokens
from fleetmeter_producers.wire.formats import FORMATS
from fleetmeter_producers.wire.meter import Meter
from fleetmeter_producers.wire.request import parse_request
from tests.wire.documented import CHAT, DONE, MESSAGES, RESPONSES, chunk, sse

# Estimated at 101 tokens.
PROMPT = "word " * 80


def metered(path, reply, *, provider="cloud", model="m", **asked):
    """A list is the events of a stream. Anything else is a whole reply."""
    streamed = isinstance(reply, list)
    request = parse_request(FORMATS[path], json.dumps({"stream": streamed, "prompt": PROMPT} | asked).encode())
    meter = Meter(request.format.parser(request.replies), "sse" if streamed else "whole")
    meter.feed(sse(*reply) if streamed else json.dumps(reply).encode(), 1)
    meter.finish(1)
    call = Call(id="c", node="n", provider=provider, model=model, tenant="t", ended_at=datetime.now(UTC))
    fill_tokens(call, request, meter.reading)
    fill_charges(call, request, meter.reading)
    return call


def reply_with(path, usage, *, streamed, text="Hi", **fields):
    """A reply in the path's format, with this text and this usage."""
    pieces = [f" {word}" for word in text.split()]
    if path == CHAT:
        if streamed:
            events = [*(chunk(content=piece) for piece in pieces), chunk("stop"), {"choices": [], "usage": usage}]
            return [*(event | fields for event in events), DONE]
        return {"choices": [{"message": {"content": text}, "finish_reason": "stop"}], "usage": usage, **fields}
    if path == RESPONSES:
        message = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
        response = {"status": "completed", "output": [message], "usage": usage, **fields}
        deltas = [{"type": "response.output_text.delta", "delta": piece} for piece in pieces]
        items = [{"type": "response.output_item.done", "item": item} for item in response["output"]]
        return [*deltas, *items, {"type": "response.completed", "response": response}] if streamed else response
    assert path == MESSAGES
    if not streamed:
        return {"type": "message", "content": [{"type": "text", "text": text}], "usage": usage, **fields}
    # Anthropic's closing event repeats only these, and has the output's count for the first time.
    closing = {name: value for name, value in (usage or {}).items() if name not in ("cache_creation", "service_tier")}
    opening = {name: value for name, value in (usage or {}).items() if name not in ("server_tool_use", "iterations")}
    opening = {name: min(value, 1) if name == "output_tokens" else value for name, value in opening.items()}
    opening.pop("output_tokens_details", None)
    return [
        {"type": "message_start", "message": {"usage": opening, **fields}},
        *({"type": "content_block_delta", "delta": {"text": piece}} for piece in pieces),
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": closing},
        {"type": "message_stop"},
    ]
