from collections.abc import Iterator
from typing import Any

import click
lazy import numpy as np

from fleetmeter.cli.changes import open_writer, reason_option
from fleetmeter.cli.file_options import file_options
from fleetmeter.cli.options import with_settings
from fleetmeter.cli.output import say
from fleetmeter_core.text import counted
lazy from fleetmeter.cli.price_text import signed_money
lazy from fleetmeter.cli.progress import progress_bar
lazy from fleetmeter_control.operations.imports import FileImport, ImportSummary, undo
lazy from fleetmeter_core.settings import Settings
lazy from fleetmeter_producers.imports.fields import Layout
lazy from fleetmeter_producers.imports.source import Source
lazy from fleetmeter_producers.imports.usage import UsageLog
lazy from fleetmeter_warehouse.columns import Flags

_LISTED_MAX = 10


@click.command("import")
@click.option("--dry-run", is_flag=True, help="Say what would happen, and store nothing.")
@click.option("--undo", is_flag=True, help="Take an import's calls out of the books. FILE may be the import's id.")
@click.option("--tz", default="UTC", show_default=True, metavar="ZONE", help="The zone of times that name none.")
@click.option(
    "--cache",
    type=click.Choice(["included", "apart"]),
    help="Whether a log's input counts hold its cache counts, where it leaves doubt.",
)
@click.option("--on-top", is_flag=True, help="Store a provider's rows also where calls are metered already.")
@reason_option
@with_settings
@file_options
def command(
    settings: Settings, source: Source, layout: Layout, dry_run: bool, undo: bool, cache: Any, on_top: bool
) -> None:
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
        say(_undo(settings, source, layout, dry_run))
        return
    job = FileImport(source, layout, cache, on_top)
    with progress_bar("Reading") as progress, open_writer(settings, dry_run=dry_run) as writer:
        summary = job.run(writer, progress)
        progress("Compacting", 1)
    say(*_summary_lines(summary, dry_run), *_column_notes(job.log))
    zone_is_default = click.get_current_context().get_parameter_source("tz") is click.core.ParameterSource.DEFAULT
    if job.log and job.log.times_lack_zone and zone_is_default and (zone := writer.snapshot.billing.timezone) != "UTC":
        click.echo(f"Its times name no zone, and were taken as UTC. If they are local, undo this and give --tz {zone}.")
    if summary.stored and not dry_run:
        click.echo(f"To take its calls out again: fleetmeter import --undo {summary.import_id}")


def _undo(settings: Settings, target: Source, layout: Layout, dry_run: bool) -> str:

    with open_writer(settings, dry_run=dry_run) as writer:
        import_id, calls, result = undo(writer, target, layout)
    if result is None:
        return f"Would take out the {counted(calls, 'call')} of import {import_id}."
    change = signed_money(result.cost_change, writer.snapshot.billing)
    return f"Took out the {counted(result.voided_calls, 'call')} of import {import_id}. Charges changed by {change}."


def _summary_lines(summary: ImportSummary, dry_run: bool) -> Iterator[str]:
    repeated, rejected = int(summary.is_repeated.sum()), len(summary.rejected)
    counts = (
        f"{summary.stored:,} {'would be stored' if dry_run else 'stored'}, {repeated:,} repeated, {rejected:,} rejected"
    )
    left_out = len(summary.overlap.lines)
    counts += f", {left_out:,} left out" * bool(left_out)
    yield f"{counted(summary.stored + repeated + rejected + left_out, 'row')}: {counts}."
    if len(covered := summary.overlap.covered):
        yield (
            f"Left out line{'s' * (len(covered) > 1)} {_runs(np.bincount(covered) > 0)}: the books have calls of that "
            f"model and time already, from {', '.join(sorted(summary.overlap.providers))}. `fleetmeter reconcile` "
            "compares the two. If these are other calls, give --on-top."
        )
    if unfinished := len(summary.overlap.unfinished):
        yield f"Left out {counted(unfinished, 'row')} whose time was not over yet. Import a later download."
    if repeated:
        yield f"Repeated, and counted once: line{'s' * (repeated > 1)} {_runs(summary.is_repeated)}."
    for line in sorted(summary.rejected)[:_LISTED_MAX]:
        yield f"Rejected line {line}: {summary.rejected[line]}."
    if rejected > _LISTED_MAX:
        listing = "" if dry_run else """: fleetmeter sql "SELECT origin, reason FROM rejects\""""
        yield f"{rejected - _LISTED_MAX:,} more were rejected{listing}"
    if summary.unlabelled:
        line = min(summary.unlabelled)
        yield f"{counted(len(summary.unlabelled), 'row')} lost a label. Line {line}: {summary.unlabelled[line]}."
    if summary.repriced_calls:
        yield f"Its prices changed the cost of {counted(summary.repriced_calls, 'earlier call')}."


def _runs(is_marked: Flags) -> str:
    """Such as `2-40, 45`."""

    edges = np.flatnonzero(np.diff(is_marked, prepend=False, append=False)).reshape(-1, 2)
    runs = [f"{start}-{end - 1}" if end - start > 1 else str(start) for start, end in edges[:_LISTED_MAX].tolist()]
    return ", ".join(runs) + " and more" * (len(edges) > _LISTED_MAX)


def _column_notes(log: UsageLog | None) -> Iterator[str]:
    if log and log.export:
        yield f"Read as {log.export.title}." + f" It has its own {', '.join(log.overruled)}." * bool(log.overruled)
    if log and log.unread_columns:
        more = "..." * (len(log.unread_columns) > 2 * _LISTED_MAX)
        yield f"Columns left out: {', '.join(log.unread_columns[: 2 * _LISTED_MAX])}{more}."
    yield from log.cache_notes if log else ()
    for name, (count, line, fault) in log.dropped_cells.items() if log else ():
        yield f"{counted(count, 'row')} went without {name}. Line {line}: {fault}."
    if log and not log.has_counts:
        yield "No column gave tokens. If one holds them, name it: --map input_tokens=COLUMN --map output_tokens=COLUMN."
