"""Finds the names of forgotten users, and takes them out. It knows them only by their hashes."""

import hashlib
import re
import zlib
from collections.abc import Iterator, Sequence

import msgspec

from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.erasure import Erasure
from fleetmeter_core.events.observations import OBSERVATION
from fleetmeter_core.events.traffic import CALL

# What people write freely in a change, and so may name a user in.
_TEXT_FIELDS = ("name", "actor", "reason")
# How a closing's workings name the user of a budget.
_BUDGET_SCOPE = "user "
_WORD_START = re.compile(r"(?<!\w)")
_WORD_END = re.compile(r"(?!\w)")
_NAMING_FIELD = re.compile(rf'"(user|{"|".join(_TEXT_FIELDS)})"\s*:\s*("(?:[^"\\\n]|\\.)*")'.encode())

_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def name_digest(salt: str, name: str) -> str:
    return hashlib.sha256(f"{salt}\0{name}".encode(errors="replace")).hexdigest()


class Forgotten:
    """The users of some erasures. A call loses its user, and a change gets a stand-in, since null would mean anyone."""

    def __init__(self, erasures: Sequence[Erasure]) -> None:
        self._stand_ins: dict[str, str] = {}
        for erasure in erasures:
            self._stand_ins.setdefault(erasure.digest, f"forgotten-{erasure.id[:8]}")
        self._salts = {erasure.salt for erasure in erasures}
        self._lengths = {erasure.length for erasure in erasures}
        # The same for the same users, and 0 for none.
        self.checksum = zlib.crc32("".join(sorted(self._stand_ins)).encode()) + 1 if erasures else 0

    def __bool__(self) -> bool:
        return bool(self._stand_ins)

    def stand_in(self, name: object) -> str | None:
        """None unless this is a forgotten user."""
        if isinstance(name, str) and len(name) in self._lengths:
            for salt in self._salts:
                if found := self._stand_ins.get(name_digest(salt, name)):
                    return found
        return None

    def text(self, text: str, *, masked: bool = False) -> str:
        """Without the names that are whole words in it. With `masked` they become stars, so it gets no longer."""
        parts: list[str] = []
        done = 0
        for start in (found.start() for found in _WORD_START.finditer(text)):
            for length in self._lengths:
                end = start + length
                if done <= start and _WORD_END.match(text, end) and (stand_in := self.stand_in(text[start:end])):
                    parts += text[done:start], "*" * length if masked else stand_in
                    done = end
        return "".join(parts) + text[done:]

    def event(self, event: ControlEvent) -> ControlEvent:
        encoded = msgspec.json.encode(event)
        cleared = self.json(encoded)
        return event if cleared is encoded else msgspec.json.decode(cleared, type=type(event))

    def json(self, encoded: bytes, *, masked: bool = False) -> bytes:
        """An event, or some of its fields. It is the same object if it names nobody."""
        fields = _decode_fields(encoded)
        names = ("type", "user", "tags", "workings", *_TEXT_FIELDS)
        before = {name: msgspec.json.decode(fields[name]) for name in names if name in fields}
        after = before | {
            name: self.text(value, masked=masked) for name in _TEXT_FIELDS if isinstance(value := before.get(name), str)
        }
        if stand_in := self.stand_in(user := before.get("user")):
            after["user"] = "*" * len(str(user)) if masked else stand_in
            if isinstance(tags := before.get("tags"), dict):
                after["tags"] = {name: value for name, value in tags.items() if value != user}
            if before.get("type") in (CALL.name, OBSERVATION.name):
                del after["user"], fields["user"]
        if "workings" in before:
            after["workings"] = self._in_workings(before["workings"])
        return encoded if after == before else msgspec.json.encode(fields | after)

    def overwrites(self, lines: bytes) -> Iterator[tuple[int, bytes]]:
        """What to write over NDJSON, and where, so that it names nobody and no line moves."""
        is_naming: dict[tuple[bytes, ...], bool] = {}
        end = 0
        for found in _NAMING_FIELD.finditer(lines):
            if (field := found.groups()) not in is_naming:
                is_naming[field] = self._names_anyone(*field)
            if is_naming[field] and found.start() >= end:
                start = lines.rfind(b"\n", 0, found.start()) + 1
                end = lines.find(b"\n", found.end()) % (len(lines) + 1)
                try:
                    cleared = self.json(lines[start:end])
                    cleared = cleared if len(cleared) <= end - start else self.json(lines[start:end], masked=True)
                except ValueError, RecursionError:
                    cleared = b""
                if 0 < len(cleared) <= end - start:
                    yield start, cleared.ljust(end - start)
                else:
                    yield found.start(2) + 1, b"*" * (len(found[2]) - 2)

    def _names_anyone(self, field: bytes, literal: bytes) -> bool:
        try:
            value = msgspec.json.decode(literal, type=str)
        except ValueError:
            return False
        return bool(self.stand_in(value)) if field == b"user" else self.text(value) != value

    def _in_workings(self, value: object) -> object:
        if isinstance(value, list):
            return list(map(self._in_workings, value))
        if isinstance(value, str) and value.startswith(_BUDGET_SCOPE):
            return _BUDGET_SCOPE + (self.stand_in(name := value.removeprefix(_BUDGET_SCOPE)) or name)
        return value
