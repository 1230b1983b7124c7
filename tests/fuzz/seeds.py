"""Sound inputs for each target, and a way to make odd ones out of them."""

import contextlib
import json
import re

from fleetmeter_producers.wire.meter import framing_of
from tests.fuzz import gateways
from tests.fuzz.targets import FRAMINGS, PATHS, UNREADABLE
from tests.support.books import call, ndjson, price, timing
from tests.wire.documented import CHAT, DOCUMENTED, MESSAGES, RESPONSES, sse
from tests.wire.recorded import RECORDINGS


def reply_seed(path, framing, body):
    return bytes([PATHS.index(path), FRAMINGS.index(framing), 100]) + body


def request_seed(path, body):
    return bytes([PATHS.index(path)]) + (body if isinstance(body, bytes) else json.dumps(body).encode())


_CALL = call(
    job="j",
    outcome="ok",
    status=200,
    streamed=True,
    sent_at="2026-12-01T09:59:00.5+01:00",
    input_tokens=9,
    cached_tokens=2,
    cache_write_tokens=1,
    output_tokens=5,
    reasoning_tokens=1,
    tokens_estimated=True,
    locality="remote",
    credential="key",
    attempt=1,
    retry_of="c",
    slots=4,
)
_TIMING = timing(_CALL, queued_ms=3.1, decode_tps=41.7, source="server", concurrency=2, inferred_cached_tokens=1)
_SET = {"set_at": "2026-12-01T00:00:00Z"}
_TIERED = price(per_second="0.0004", per_million_input=2, tiers=[{"above_input_tokens": 5, "per_million_input": "3"}])
_IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "QUJD" * 251}}

SEEDS = {
    "events": [
        ndjson(_CALL, _TIMING),
        ndjson(_TIMING, call(), _CALL, _TIERED | _SET),
        ndjson(_CALL | {"type": "throttle", "status": 429, "retry_after_ms": 1.5, "out_of_money": False}),
        ndjson(
            {"type": "void", "import_id": "i", **_SET},
            {"type": "budget", "tenant": "acme", "limit": "5", "per": "day", **_SET},
            {"type": "node_cost", "node": "n", "per_gpu_hour": "4.40", "valid_from": _SET["set_at"], **_SET},
        ),
    ],
    "reply": [
        *(reply_seed(it["path"], framing_of(it["content_type"].encode()), it["body"]) for it in RECORDINGS.values()),
        *(reply_seed(it.path, it.framing, it.body) for it in DOCUMENTED.values()),
        reply_seed(MESSAGES, "sse", sse({"type": "error", "error": {"type": "overloaded_error"}})),
        reply_seed(RESPONSES, "sse", sse({"type": "error", "code": "slow_down"}, {"type": "response.failed"})),
    ],
    "gateways": gateways.SEEDS,
    "request": [
        *(request_seed(it["path"], it["request"]) for it in RECORDINGS.values()),
        request_seed(CHAT, {"messages": [{"content": [_IMAGE]}], "stream": True, "stream_options": {"other": 1.5}}),
        request_seed(RESPONSES, {"input": "Hi", "background": False, "tools": [{"type": "web_search"}]}),
        request_seed("/v1/completions", {"prompt": ["a", [1]], "n": 2, "best_of": 3, "n_predict": -1}),
    ],
}
# The bytes of an input that choose how the rest is read.
HEAD_BYTES = {"events": 0, "reply": 3, "request": 1, "gateways": 1}

_ODD_NUMBERS = [
    *b"0 1 -1 -0 0.5 1.0 1e2 1e-320 1e308 1e999 NaN -Infinity".split(),
    *(b"%d" % number for number in (10**12, 10**12 + 1, 2**31, 2**53 + 1, 2**63, 2**64, -(2**63) - 1, 10**400)),
]
_ODD_VALUES = [
    *_ODD_NUMBERS,
    *b"null true false".split(),
    *rb""""" "\u0020" "1" "NaN" "1e999" "\ud800" "\u0000" "\n" [] [[]] [null] [1] {} [{}] {"a":{}}""".split(),
    *b'''"0001-01-01T00:00:00+23:59" "9999-12-31T23:59:59-23:59" "2026-12-01T10:00:00" "2026-12-01"'''.split(),
    *(b'"\xff"', '"é😀"'.encode(), b'"%b"' % (b"x" * 513), b"[" * 40 + b"]" * 40),
]
_MEMBER = re.compile(rb'"([^"\\]*)": ?("(?:[^"\\]|\\.)*"|[-+.\w]+|\{[^{}]*\}|\[[^][]*\])')
_NAME = re.compile(rb'"([^"\\]*)": ?')


class Mutator:
    """Random bytes are rarely JSON, and no coverage comes from inside msgspec. So this changes members and lines."""

    def __init__(self, name):
        self._head_bytes = HEAD_BYTES[name]
        bodies = [seed[self._head_bytes :] for seed in SEEDS[name]]
        self._lines = sorted({line for body in bodies for line in body.splitlines(keepends=True)})
        self._values = {}
        for line in self._lines:
            for member, value in _members(line):
                self._values.setdefault(member, []).append(value)
        self._names = sorted(self._values)

    def __call__(self, data, chance):
        head, body = data[: self._head_bytes], data[self._head_bytes :]
        lines = body.splitlines(keepends=True) or [b""]
        for _ in range(chance.choice((1, 1, 2, 4))):
            place = chance.randrange(len(lines))
            if chance.random() < 0.8:
                lines[place] = self._change_a_member(lines[place], chance)
            else:
                other = chance.choice(chance.choice((lines, self._lines)))
                lines[place] = chance.choice((b"", other + lines[place], lines[place].replace(b"\n", b"\r\n")))
        return head + b"".join(lines)

    def _change_a_member(self, line, chance):
        members = list(_MEMBER.finditer(line, chance.choice((0, chance.randrange(len(line) + 1)))))
        if not members:
            return line
        if chance.random() < 0.3 and (numbers := [member for member in members if member[2][:1].isdigit()]):
            start, end = chance.choice(numbers).span(2)
            return line[:start] + chance.choice(_ODD_NUMBERS) + line[end:]
        member, name = chance.choice(members), chance.choice(self._names)
        added = b'"%b":%b' % (name, chance.choice(chance.choice((self._values[name], _ODD_VALUES))))
        odd = b'"%b":%b' % (member[1], chance.choice(_ODD_VALUES))
        respelt = chance.choice((member[0].upper(), b'"\\u%04x%b' % (member[0][1], member[0][2:])))
        changed = chance.choice((odd, odd, odd, added, member[0] + b"," + added, odd + b"," + member[0], respelt))
        return line[: member.start()] + changed + line[member.end() :]


def _members(line):
    """Each name in a line with its value, however deep."""
    text = line.decode("latin-1")
    for name in _NAME.finditer(line):
        with contextlib.suppress(*UNREADABLE):
            yield name[1], line[name.end() : json.JSONDecoder().raw_decode(text, name.end())[1]]
