"""The currency and zone of a ledger that holds none yet, and the check that settings agree with one that does."""

from pathlib import Path

import msgspec

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.finance import Billing
from fleetmeter_core.settings import BillingSettings, Settings

_DEFAULTS = {"currency": "USD", "timezone": "UTC", "issuer": "Fleetmeter"}


def format_1_file(data_dir: Path) -> Path:
    """Where format 1 kept the [billing] table, outside the ledger."""
    return data_dir / "billing.json"


def first_billing(settings: Settings) -> Billing:
    """What the ledger's first write, or its migration, stores."""
    path, stated = format_1_file(settings.data_dir), settings.billing.stated
    try:
        stated = msgspec.json.decode(path.read_bytes(), type=BillingSettings).stated
    except FileNotFoundError, NotADirectoryError:
        pass
    except ValueError as error:
        raise FleetmeterError(f"Cannot read {path}: {error}. Give [billing] in the settings, and delete it.") from None
    return msgspec.convert(_DEFAULTS | stated, Billing)


def check_billing(settings: BillingSettings, billing: Billing) -> None:
    for name, value in settings.stated.items():
        if value != (kept := getattr(billing, name)):
            raise FleetmeterError(
                f"The settings give {name} = {value!r} under [billing], but the books have {kept!r}. "
                f"Correct the settings, or change the books with `fleetmeter billing set --{name}`."
            )
