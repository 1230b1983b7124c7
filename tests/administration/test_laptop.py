"""Each command, run beside one ledger and with --api against its twin, says the same."""

import os
import re
import shlex

import pytest
from click.testing import CliRunner

from fleetmeter.cli import main
from fleetmeter_core.events.registry import CONTROL_TYPES
from tests.docs.test_examples import leaves, seed
from tests.imports import exports
from tests.support.books import Books, mint_key
from tests.support.processes import fleetmeter_daemon, free_port
from tests.support.receivers import LoopbackReceiver

SERVICES = {"agent", "api", "proxy", "up", "worker"}
NEED_THE_FILES = {"backup", "rebuild", "reload", "restore", "sql", "verify"}
# One has a data folder of its own, and the other needs a model server.
NOT_RUN_HERE = {"demo", "probe"}
FILES = {
    "usage (1).csv": "Zeit;tenant;node;provider;model;user;input_tokens\n"
    "2026-12-05 10:00;acme;n;openai;gpt-5;kim;1000000\n"
    "2026-12-06 10:00;acme;n;openai;gpt-5-mini;kim;9\nx;acme;n;a;b;c;1\n",
    "prices.csv": "provider,model,per_million_input\nlocal,big,3\n",
    "nodes.csv": "node,gpus,from,per_gpu_hour\ngpu-2,2,2026-12-01,1.50\n",
    "bill.csv": exports.csv(exports.OPENAI_COST, f'{exports.december(5)},3,usd,"gpt-5-2025-08-07, input",,'),
    "bad.csv": "a,b\n1,2\n",
}
# KEY is the id of the last key that was made, and ID the last other id that was shown.
# The lines with an exclamation mark fail.
SESSION = """
billing set --timezone Europe/Berlin --reason Moved
billing show
key create --tenant acme --user kim --tag env=prod --models 'a*,b' --expires 2999-01-01 --rpm 5
budget set --key KEY --limit 2
key rotate KEY --overlap 0s
key revoke KEY
key list --tenant acme
!key revoke fm_0000000000
budget set --tenant acme --job a/b --limit 5
budget list --format csv
budget remove --tenant acme --job a/b
!budget remove --tenant acme --per day
tenant 'r&d/ü ?#%' --data local --models smol --rpm 60 --weight 0.5
tenant 'r&d/ü ?#%' --rpm none
tenant acme --markup 10 --cost-center Labs --from 2026-12-01
tenant acme
provider model local smol --per-million-output 2 --context-window 8k --from 2026-12-01
!provider model local smol --per-second 1 --from someday
prices import prices.csv --from 2026-12-01
import 'usage (1).csv' --map ended_at=Zeit --dry-run
import 'usage (1).csv' --map ended_at=Zeit
!import bad.csv
!import absent.csv
prices adopt
prices list --at 2026-12-20 --format csv
fx EUR 1.1
fx
node gpu-1 --per-gpu-hour 4.40 --gpus 2 --from 2026-12-01 --until 2027-01-01
node gpu-1 --model smol --gpus 1 --from 2026-12-01
nodes import nodes.csv
nodes list
reassign --tenant acme --user kim --to ads --reason 'Wrong key'
reassign
reassign --undo ID
adjust --month 2026-12 --tenant acme --amount -2.50 --entry outage --reason Outage
adjust
usage
usage --since 2026-12-01 --until 2026-12-31T12:00 --tz Asia/Tokyo --by user,tag.env --bucket day --format csv
usage --by '' --user '' --tenant acme --format json
gpus --until 2027-01-01 --by node,tenant
gpus --until 2027-01-01 --explain
diagnose --chart
retries
size --agents 2 --per-gpu-hour 4.40
!size --agents 2 --model absent
reconcile bill.csv
reconcile bill.csv --book --reason Invoice
forecast
explain --month 2026-12 --by model
statement --month 2026-12
close 2026-12 --dry-run
close 2026-12
export --month 2026-12 --by user
export --month 2026-12 --format json --tenant acme
alert add --url HOOK --name on-call
alert list
alert test
alert remove ID
!alert add --url nowhere
forget --user kim --dry-run
forget --user kim
import 'usage (1).csv' --undo
audit --type tenant_limits --format csv
"""
LINES = SESSION.strip().splitlines()
# Ids, secrets, actors and today's times differ between two runs.
_CHANCE = re.compile(
    r"--+(?= |$)|(fm|rc|whsec)_[\w+/=]+|\b[0-9a-f]{8,32}\b|\b(?!2026)20\d\d-\d\d-\d\d[ T][\d:.]+|[\w.-]+@[\w.-]+", re.M
)


def run(line, *options, **env):
    return CliRunner().invoke(main, [*options, *shlex.split(line)], env=env, catch_exceptions=False)


def transcript(hook, *options, **env):
    said, key_id, other_id = [], "", ""
    for line in (line.replace("HOOK", hook.url) for line in LINES):
        result = run(line.removeprefix("!").replace("KEY", key_id).replace("ID", other_id), *options, **env)
        assert bool(result.exit_code) == line.startswith("!"), (line, result.output)
        key_id = result.stdout[:13] if line.startswith(("key create", "key rotate")) else key_id
        other_id = [other_id, *re.findall(r"\b(?:[0-9a-f]{32}|rc_\w+)\b", result.stdout)][-1]
        said.append((line, *(" ".join(_CHANCE.sub("?", text).split()) for text in (result.stdout, result.stderr))))
    return said


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("site"), free_port()
    key, secret = mint_key("admin")
    for place in ("twin", "served"):
        (folder / place).mkdir()
        seed(folder / place)
        Books(folder / place / "fleetmeter-data").store(key)
    with fleetmeter_daemon("api", "--port", port, cwd=folder / "served") as api:
        api.folder, api.url, api.key_id, api.secret = folder, f"http://127.0.0.1:{port}", key.id, secret
        api.wait_for_url(f"{api.url}/healthz")
        yield api


@pytest.fixture
def laptop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in FILES.items():
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path


def test_every_command_is_run_here_or_cannot_be():
    run_here = {name for name in leaves() if any(f"{line} ".startswith(f"{name} ") for line in LINES)}
    assert set(leaves()) - run_here == SERVICES | NEED_THE_FILES | NOT_RUN_HERE


def test_commands_say_the_same_through_the_api_and_need_no_data_folder(site, laptop):
    with LoopbackReceiver() as hook:
        remote = transcript(hook, "--api", site.url, FLEETMETER_API_KEY=site.secret)
        assert {path.name for path in laptop.iterdir()} == FILES.keys()
        local = transcript(hook, "--data", str(site.folder / "twin/fleetmeter-data"))
    assert not (differences := [pair for pair in zip(remote, local, strict=True) if pair[0] != pair[1]]), str(
        differences
    )
    changes = Books(site.folder / "served/fleetmeter-data").rows(
        f"SELECT type FROM audit WHERE actor = '{site.key_id}'"
    )
    assert CONTROL_TYPES.keys() - {kind for (kind,) in changes} == {"profile"}
    assert "Traceback" not in site.output


@pytest.mark.parametrize("name", sorted(NEED_THE_FILES))
def test_a_command_that_needs_the_files_says_so(name, laptop):
    result = run(f"{name} {'somewhere' * (name in ('backup', 'restore'))}", FLEETMETER_API="http://127.0.0.1:1")
    assert result.exit_code == 2
    assert f"{name}` cannot work through the API" in result.stderr


def test_a_missing_key_or_api_is_named(site, laptop):
    assert "needs a valid key in FLEETMETER_API_KEY" in run("usage", "--api", site.url).stderr
    assert "did not answer: Connection refused" in run("usage", "--api", f"http://127.0.0.1:{free_port()}").stderr
    assert "is not an address" in run("usage", "--api", "meter:8401").stderr
    assert "either --api or --data" in run("usage --data here", "--api", site.url).stderr


def test_a_row_that_was_unfinished_when_its_file_was_saved_is_left_out_there_too(site, laptop):
    usage = exports.csv(exports.OPENAI_USAGE, exports.openai_usage(20, 1, 1000, 0))
    (laptop / "usage.csv").write_bytes(usage.encode() if isinstance(usage, str) else usage)
    os.utime("usage.csv", (1_797_760_800,) * 2)
    said = run("import usage.csv --set tenant=acme --dry-run", "--api", site.url, FLEETMETER_API_KEY=site.secret)
    assert "Left out 1 row whose time was not over yet" in said.stdout
