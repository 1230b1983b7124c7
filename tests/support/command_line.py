"""The commands, run in the test's own process."""

import json
import shlex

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

    def __call__(self, line):
        return self.run(*shlex.split(line))

    def rows(self, line):
        return json.loads(self(f"{line} --format json"))

    def error(self, *arguments):
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code != 0, result.output
        return result.stderr.splitlines()[-1]

    @property
    def books(self):
        return Books(self.folder / "fleetmeter-data")
