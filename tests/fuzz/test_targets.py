import random

import pytest

from tests.fuzz.seeds import SEEDS, Mutator, reply_seed
from tests.fuzz.targets import TARGETS
from tests.wire.documented import CHAT, DONE, chat_usage, chunk, sse

_VAST_INDEX = {"choices": [{"index": 10**400, "text": "word " * 20}]}
_PACED = sse(*[chunk(content="word " * 20)] * 5, _VAST_INDEX, {"usage": chat_usage(9, 9)}, DONE)
_DECODED_FOR_YEARS = sse({"usage": chat_usage(9, 10**12), "stats": {"tokens_per_second": 50}})
FOUND = {
    "events": [],
    "reply": [reply_seed(CHAT, "sse", body) for body in (_PACED, _DECODED_FOR_YEARS)],
    "request": [],
    "gateways": [],
}


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_holds_on_its_seeds_and_on_what_fuzzing_found(name):
    for data in [*SEEDS[name], *FOUND[name]]:
        TARGETS[name](data)


@pytest.mark.parametrize(("name", "runs"), [("events", 200), ("reply", 2000), ("request", 2000), ("gateways", 150)])
def test_a_target_holds_on_changed_seeds(name, runs):
    mutate, chance = Mutator(name), random.Random(1)
    for _ in range(runs):
        TARGETS[name](mutate(chance.choice(SEEDS[name]), chance))
