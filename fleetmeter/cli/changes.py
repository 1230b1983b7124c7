"""What the commands that change the books share: --reason, and who is acting."""

import getpass
import os
import platform

import click

lazy from fleetmeter.ledgers import open_ledger
lazy from fleetmeter_control.operations.store import LedgerWriter
lazy from fleetmeter_core.settings import Settings

UNCHANGED = "The ledger already has this, so nothing changed."
_META_KEY = "fleetmeter.reason"


def _keep_reason(ctx: click.Context, option: click.Parameter, reason: str | None) -> None:
    ctx.meta[_META_KEY] = reason


reason_option = click.option(
    "--reason", metavar="TEXT", expose_value=False, callback=_keep_reason, help="Why, for `fleetmeter audit`."
)


def given_reason() -> str | None:
    return click.get_current_context().meta.get(_META_KEY)


def is_dry_run() -> bool:
    return bool(click.get_current_context().params.get("dry_run"))


def open_writer(
    settings: Settings, *, create: bool = True, dry_run: bool = False, any_billing: bool = False
) -> LedgerWriter:
    """Without `create`, a folder that holds no ledger is an error."""

    if not create:
        open_ledger(settings)
    return LedgerWriter(settings, _actor(), given_reason(), dry_run=dry_run, any_billing=any_billing)


def _actor() -> str:
    try:
        login = os.environ.get("SUDO_USER") or getpass.getuser()
    except KeyError, OSError:
        # A container's user may have a number and no name.
        login = str(os.getuid())
    return os.environ.get("FLEETMETER_ACTOR") or f"{login}@{platform.node()}"
