from datetime import datetime

import duckdb
import pytest

from fleetmeter.config import load_settings
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.times import time_zone


def settings_from(folder, text):
    (folder / "fleetmeter.toml").write_text(text)
    return load_settings(config=str(folder / "fleetmeter.toml"), data=str(folder / "data"))


@pytest.mark.parametrize("name", ["America/Vancouver", "America/Havana", "Africa/Casablanca"])
def test_a_month_starts_when_duckdb_says_even_where_the_rules_changed_lately(name):
    [(in_duckdb,)] = duckdb.execute("SELECT epoch(timezone(?, TIMESTAMP '2026-12-01'))", [name]).fetchall()
    assert datetime(2026, 12, 1, tzinfo=time_zone(name)).timestamp() == in_duckdb


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("nod = 'a'", "unknown field `nod`"),
        ("node = ", "Invalid value"),
        pytest.param("node = " + "[" * 5000, "nested too deeply", id="deep"),
        ("[billing]\ntimezone = 'Mars/Olympus'", "is not a time zone"),
        ("[billing]\ntimezone = 'localtime'", "is not a time zone"),
        ("[upstream]\nname = 'a'", r"write \[\[upstream\]\]"),
    ],
)
def test_wrong_settings_are_refused_by_their_cause(tmp_path, text, cause):
    with pytest.raises(FleetmeterError, match=cause):
        settings_from(tmp_path, text)
