"""The benchmark of commands and routes keeps up with the product."""

import re
from itertools import chain

import click

from benchmarks import interfaces
from fleetmeter.cli import main

TIMED = [
    *(*interfaces.FIRST_COMMANDS, *interfaces.COMMANDS, *interfaces.CHANGES),
    *(f"GET {route}" for route in interfaces.QUESTIONS),
    *chain.from_iterable(interfaces.ELSEWHERE.values()),
]


def commands(group):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        yield from (f"{name} {own}" for own in commands(command)) if isinstance(command, click.Group) else [name]


def test_every_command_and_route_is_timed(api):
    paths = api.get("/openapi.json").json()["paths"]
    routes = [f"{method.upper()} {path}" for path, methods in paths.items() for method in methods]
    patterns = [re.sub(r"\{\w+\}", "[^/ ]+", name) + r"($|[ ?])" for name in (*commands(main), *routes)]
    assert len(patterns) > 100
    assert not [pattern for pattern in patterns if not any(re.match(pattern, line) for line in TIMED)]
