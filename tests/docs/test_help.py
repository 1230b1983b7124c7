import pkgutil
import re

from click.testing import CliRunner

from fleetmeter.cli import commands, main


def test_the_help_lists_every_command_that_there_is():
    listed = re.findall(r"^  (\w+) {2,}\w", CliRunner().invoke(main, ["--help"]).output, re.MULTILINE)
    assert sorted(listed) == sorted(module.name.rstrip("_") for module in pkgutil.iter_modules(commands.__path__))
    assert all(CliRunner().invoke(main, [name, "--help"]).exit_code == 0 for name in listed)
