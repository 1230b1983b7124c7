"""Fuzz a target with atheris (pip install atheris): python -m tests.fuzz events|reply|request -max_total_time=60

Add what it finds to FOUND in test_targets.py.
"""

import random
import re
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["fleetmeter_core", "fleetmeter_producers", "fleetmeter_streams"]):
    from tests.fuzz.targets import SEEDS, TARGETS

# Random bytes are rarely JSON, so half of the mutations give a field another value instead.
VALUE = re.compile(rb"""(?<=":) ?("(?:[^"\\]|\\.)*"|[-+.\w]+|\{[^{}]*\}|\[[^][]*\])""")
ODD_VALUES = [
    *b"null true 0 1 -1 0.5 1e-320 1e308 1e999 NaN -Infinity 999999999999 99999999999999999999".split(),
    *rb""""" "1" "NaN" "1e999" "\ud800" [] [[]] [null] [1] {} [{}] {"a":{}}""".split(),
    *b'''"0001-01-01T00:00:00+23:59" "9999-12-31T23:59:59-23:59"'''.split(),
]


def mutate(data, size_max, seed):
    chance = random.Random(seed)
    values = list(VALUE.finditer(data))
    if not values or chance.random() < 0.5:
        return atheris.Mutate(data, size_max)
    start, end = chance.choice(values).span()
    return (data[:start] + chance.choice([*ODD_VALUES, chance.choice(values)[0]]) + data[end:])[:size_max]


program, name, *options = sys.argv
corpus = Path(tempfile.mkdtemp(prefix=f"fuzz-{name}-"))
for number, seed in enumerate(SEEDS[name]):
    (corpus / str(number)).write_bytes(seed)
atheris.Setup([program, str(corpus), f"-artifact_prefix={corpus}/", *options], TARGETS[name], custom_mutator=mutate)
atheris.Fuzz()
