"""The docs' commands run, their settings load, and their links lead somewhere."""

import re
import shlex
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from fleetmeter.cli import main
from fleetmeter.config import read_settings
from tests.support.books import Books, call, price, timing
from tests.support.processes import run

pytestmark = pytest.mark.catalog

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)

# These need a server, or something that only the reader has. Other tests run them, and here their options are checked.
ONLY_PARSED = re.compile(
    r"fleetmeter (up|proxy|agent|worker|api|demo|probe|key (revoke|rotate)|.*--api|.*--undo|.*--data backup)\b"
)
SHELL_LINE = re.compile(r"cat > .*?\nEND$|(?:[^\n]*\\\n)*[^\n]+", re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def leaves(group=main, prefix=""):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        yield from leaves(command, f"{prefix}{name} ") if isinstance(command, click.Group) else [prefix + name]


def parse(words):
    command, context = main, None
    while isinstance(command, click.Group):
        context = click.Context(command, context)
        name, command, words = command.resolve_command(context, words)
    command.make_context(name, words, context)


def seed(folder):
    """A little of all that the examples mention."""
    calls = [
        call(
            sent_at=f"2026-12-01T10:{n:02}:00Z",
            ended_at=f"2026-12-01T10:{n:02}:05Z",
            input_tokens=900,
            output_tokens=200,
        )
        for n in range(40)
    ]
    speeds = {
        "prompt_ms": 450,
        "decode_ms": 4500,
        "prompt_tps": 2000,
        "decode_tps": 44,
        "concurrency": 1,
        "queued_ms": 1,
    }
    timed = (line for event in calls for line in (event, timing(event, **speeds)))
    Books(folder / "fleetmeter-data").store(*timed, price(provider="openai", model="gpt-5", per_million_input=1))
    (folder / "question.sql").write_text("SELECT count(*) FROM calls")


@each_page
def test_commands_run(page, tmp_path, monkeypatch):
    lines = [line for block in blocks(page, "sh") for line in SHELL_LINE.findall(block)]
    if any(line.startswith("fleetmeter ") and not ONLY_PARSED.match(line) for line in lines):
        seed(tmp_path)
    monkeypatch.chdir(tmp_path)
    for line in lines:
        if line.startswith("cat > "):
            run("sh", "-c", line, cwd=tmp_path)
        elif line.startswith("fleetmeter "):
            command, _, source = " ".join(
                map(shlex.quote, shlex.split(line.replace("\\\n", " "), comments=True))
            ).partition(" '<' ")
            words = shlex.split(re.split(r" '[>&|]'", command)[0])[1:]
            if ONLY_PARSED.match(line):
                parse(words)
            else:
                result = CliRunner().invoke(
                    main, words, input=source and Path(source).read_text(), catch_exceptions=False
                )
                assert result.exit_code == 0, f"{line}\n{result.output}"


@each_page
def test_settings_load(page, tmp_path):
    for block in blocks(page, "toml"):
        (tmp_path / "fleetmeter.toml").write_text(block)
        read_settings(tmp_path / "fleetmeter.toml")


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_command_is_listed():
    listed = re.findall(
        r"`([a-z ]+)`", "".join(re.findall(r"^\|[^|]*", (ROOT / "docs/commands.md").read_text(), re.MULTILINE))
    )
    assert sorted(listed) == sorted(leaves())
