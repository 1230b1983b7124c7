import pytest

from tests.fuzz.targets import SEEDS, TARGETS

FOUND = {"events": [], "reply": [], "request": []}


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_holds_on_its_seeds_and_on_what_fuzzing_found(name):
    for data in [*SEEDS[name], *FOUND[name]]:
        TARGETS[name](data)
