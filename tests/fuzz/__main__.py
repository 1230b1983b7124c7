"""Fuzz a target with atheris (pip install atheris). Other options go to libFuzzer.

    python -m tests.fuzz reply /tmp/corpus -max_total_time=60

The corpus is kept for the next run, with any failing input beside it. Add that to FOUND in test_targets.py.
"""

import argparse
import random
import sys
from pathlib import Path

import atheris

# Where coverage is counted.
PACKAGES = {
    "events": ["fleetmeter_core", "fleetmeter_streams"],
    "reply": ["fleetmeter_producers"],
    "gateways": ["fleetmeter_producers"],
    "request": ["fleetmeter_producers"],
}

parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__, allow_abbrev=False)
parser.add_argument("target", choices=PACKAGES)
parser.add_argument("corpus", type=Path)
asked, options = parser.parse_known_args()

with atheris.instrument_imports(include=PACKAGES[asked.target]):
    from tests.fuzz.seeds import SEEDS, Mutator
    from tests.fuzz.targets import TARGETS

mutator, chance = Mutator(asked.target), random.Random()


def mutate(data, size_max, seed):
    chance.seed(seed)
    if chance.random() < 0.2:
        return atheris.Mutate(data, size_max)
    # libFuzzer shrinks its corpus to scraps, but some faults need an input that is sound but for one value.
    return mutator(chance.choice(SEEDS[asked.target]) if chance.random() < 0.5 else data, chance)[:size_max]


corpus = asked.corpus / asked.target
corpus.mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(SEEDS[asked.target]):
    (corpus / f"seed-{number}").write_bytes(seed)
arguments = [sys.argv[0], str(corpus), f"-artifact_prefix={corpus}-", "-max_len=4096", "-timeout=5", *options]
atheris.Setup(arguments, TARGETS[asked.target], custom_mutator=mutate)
atheris.Fuzz()
