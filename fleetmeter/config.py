"""Settings from the options, the environment and fleetmeter.toml, in that order of precedence."""

import os
import tomllib
from collections.abc import Sequence
from pathlib import Path

import msgspec

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.settings import Settings
from fleetmeter_core.settings.proxy import upstreams_at

DEFAULT_CONFIG = Path("fleetmeter.toml")


def load_settings(*, data: str | None = None, config: str | None = None, kafka: str | None = None) -> Settings:
    named = config or os.environ.get("FLEETMETER_CONFIG")
    path = Path(named) if named else DEFAULT_CONFIG
    settings = read_settings(path) if named or path.exists() else Settings()
    if data := data or os.environ.get("FLEETMETER_DATA"):
        settings = msgspec.structs.replace(settings, data=data)
    if kafka := kafka or os.environ.get("FLEETMETER_KAFKA"):
        try:
            settings = msgspec.structs.replace(settings, kafka=msgspec.structs.replace(settings.kafka, servers=kafka))
        except ValueError as error:
            raise FleetmeterError(f"--kafka: {error}") from error
    return settings


def with_upstreams(settings: Settings, urls: Sequence[str], slots: int | None) -> Settings:
    """Apply --upstream and --slots."""
    if slots and not urls:
        raise FleetmeterError("--slots goes with --upstream. In the settings, give the [[upstream]] `slots`.")
    try:
        return msgspec.structs.replace(settings, upstream=upstreams_at(urls, slots) or settings.upstream)
    except ValueError as error:
        raise FleetmeterError(f"--upstream: {error}.") from error


def read_settings(path: Path) -> Settings:
    try:
        return msgspec.convert(tomllib.loads(path.read_text(encoding="utf-8-sig")), Settings)
    except OSError as error:
        raise FleetmeterError(f"Cannot read the settings in {path}: {error.strerror}.") from error
    except RecursionError:
        raise FleetmeterError(f"{path}: a value is nested too deeply.") from None
    except ValueError as error:
        problem = str(error).replace("`$.", "`")
        hint = "; write [[upstream]], with two brackets" if problem.endswith("got `object` - at `upstream`") else ""
        raise FleetmeterError(f"{path}: {problem}{hint}") from error
