"""A call's tags: their limits, and how people write them."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated

import msgspec
from msgspec import Meta

TAGS_MAX = 20
TAG_VALUE_LENGTH_MAX = 256
_NAME = re.compile(r"^[\w.:/-]{1,64}\Z")

Tags = Annotated[
    dict[
        Annotated[str, Meta(pattern=_NAME.pattern)], Annotated[str, Meta(min_length=1, max_length=TAG_VALUE_LENGTH_MAX)]
    ],
    Meta(max_length=TAGS_MAX),
]


def is_tag_name(name: str) -> bool:
    return _NAME.match(name) is not None


def check_tags(tags: Mapping[str, str]) -> None:
    """Raise ValueError, with a reason for people, unless an event can carry these."""
    if len(tags) > TAGS_MAX:
        raise ValueError(f"there are {len(tags)} tags, and a call may have {TAGS_MAX}")
    for name, value in tags.items():
        if not is_tag_name(name):
            raise ValueError(f"{name[:70]!r} is not a tag's name, which is 1 to 64 letters, digits and _ . : / -")
        if not 0 < len(value) <= TAG_VALUE_LENGTH_MAX:
            raise ValueError(f"the value of tag {name} must have 1 to {TAG_VALUE_LENGTH_MAX} characters")


def split_tag(pair: str) -> tuple[str, str]:
    name, sign, value = pair.partition("=")
    if not sign:
        raise ValueError(f"{pair.strip()[:70]!r} is not NAME=VALUE")
    return name.strip(), value.strip()


def tags_of(pairs: Iterable[str]) -> dict[str, str]:
    """From texts such as `project=atlas`. Raises ValueError."""
    tags: dict[str, str] = {}
    for name, value in map(split_tag, pairs):
        if tags.setdefault(name, value) != value:
            raise ValueError(f"tag {name[:70]!r} has two values")
    check_tags(tags)
    return tags


def parse_tags(text: str) -> dict[str, str]:
    """From `project=atlas,env=prod`, or from a JSON object, whose values may hold commas. Raises ValueError."""
    if not text.startswith("{"):
        return tags_of(filter(str.strip, text.split(",")))
    tags = msgspec.json.decode(text, type=dict[str, str])
    check_tags(tags)
    return tags
