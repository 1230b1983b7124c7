from typing import Any

import click

from fleetmeter.cli.books import Books, with_books
from fleetmeter.cli.changes import reason_option
from fleetmeter.cli.file_options import upload_options
from fleetmeter.cli.output import say
from fleetmeter_core.text import counted
lazy from fleetmeter.cli.price_text import signed_money
lazy from fleetmeter.cli.progress import progress_bar
lazy from fleetmeter_control.operations.imports import import_calls, undo_import, undo_import_of_file
lazy from fleetmeter_control.upload import Upload


@click.command("import")
@click.option("--dry-run", is_flag=True, help="Say what would happen, and store nothing.")
@click.option("--undo", is_flag=True, help="Take an import's calls out of the books. FILE may be the import's id.")
@click.option("--tz", metavar="ZONE", help="The zone of times that name none.  [default: UTC]")
@click.option(
    "--cache",
    type=click.Choice(["included", "apart"]),
    help="Whether a log's input counts hold its cache counts, where it leaves doubt.",
)
@click.option("--on-top", is_flag=True, help="Store a provider's rows also where calls are metered already.")
@reason_option
@with_books
@upload_options
def command(books: Books, file: Upload, dry_run: bool, undo: bool, cache: Any, on_top: bool) -> None:
    """Store the calls in a usage log: CSV, JSON Lines, Parquet, a workbook, or Fleetmeter's own events.

    OpenAI's, Anthropic's and OpenRouter's exports and LiteLLM's spend logs need no --map. In another log, a row
    needs ended_at, tenant, provider, model and node.

    The same file again, or a longer copy, doubles nothing.

    \b
    fleetmeter import usage.csv --map ended_at=Time --map input_tokens=Prompt --map output_tokens=Reply \\
        --set tenant=acme --set provider=openai --set model=gpt-5 --set node=history
    fleetmeter import completions_usage.csv --set tenant=acme
    fleetmeter import usage.csv --undo
    """

    if undo:
        say(_undo(books, file))
        return
    with progress_bar("Reading") as books.progress:
        done = books.perform(import_calls, file=file, cache=cache, on_top=on_top)
    say(*done.notes)
    if done.stored and not dry_run:
        say(f"To take its calls out again: fleetmeter import --undo {done.import_id}")


def _undo(books: Books, file: Upload) -> str:
    if file.path.is_file():
        done = books.perform(undo_import_of_file, file=file)
    else:
        done = books.perform(undo_import, id=str(file.path))
    calls = f"the {counted(done.calls, 'call')} of import {done.import_id}"
    if done.cost_change is None:
        return f"Would take out {calls}."
    return f"Took out {calls}. Charges changed by {signed_money(done.cost_change, books.billing)}."
