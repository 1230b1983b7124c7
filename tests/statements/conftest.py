import pytest

from tests.support.command_line import CommandLine


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return CommandLine(tmp_path)


@pytest.fixture
def books(cli):
    return cli.books
