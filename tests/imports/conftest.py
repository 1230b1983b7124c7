import pytest
from click.testing import CliRunner

from fleetmeter.cli import main
from tests.support.books import Books


class CommandLine:
    """An empty folder, and the command line run in this process."""

    def __init__(self, folder):
        self.folder = folder

    def write(self, name, contents):
        (self.folder / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())

    def run(self, *arguments):
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    def error(self, *arguments):
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code != 0, result.output
        return result.stderr.splitlines()[-1]

    @property
    def books(self):
        return Books(self.folder / "fleetmeter-data")


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("DATA", "CONFIG", "KAFKA"):
        monkeypatch.delenv(f"FLEETMETER_{name}", raising=False)
    return CommandLine(tmp_path)
