import contextlib
from dataclasses import fields
from decimal import Decimal, InvalidOperation
from typing import Any, get_args

import click
lazy import pyarrow as pa

from fleetmeter.cli.books import Books, with_books, with_period
from fleetmeter.cli.options import Command
from fleetmeter.cli.output import format_option, print_rows, say
from fleetmeter_core.capacity.question import Question
lazy from fleetmeter_warehouse.reports.capacity.queries import table_of
lazy from fleetmeter_warehouse.reports.capacity.size import Sizing, size
lazy from fleetmeter_warehouse.reports.ranges import BadParameter, TimeRange
lazy from fleetmeter_warehouse.reports.reader import Reader


def amount(text: str) -> Decimal:
    with contextlib.suppress(InvalidOperation):
        if (number := Decimal(text)).is_finite():
            return number
    raise click.BadParameter(f"{text!r} is not an amount such as 4.40.")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _question_options(function: Command) -> Command:
    for option in reversed(fields(Question)):
        kind = get_args(option.type)[0]
        click_type = click.Choice(get_args(kind)) if get_args(kind) else amount if kind is Decimal else kind
        function = click.option(_flag(option.name), type=click_type, help=f"{option.metadata['description']}.")(
            function
        )
    return function


@click.command()
@_question_options
@format_option
@with_books
@with_period
def command(books: Books, period: TimeRange, output_format: str, **options: Any) -> None:
    """Work out how many nodes a workload needs, and what they cost.

    Speeds come from `fleetmeter probe` or from recorded calls. Without --since those are the week's up to the newest.

    \b
    fleetmeter size --agents 40 --first-token-s 2 --per-gpu-hour 4.40
    fleetmeter size --growth 3 --against openai/gpt-5
    """

    try:
        rows = books.report("/v1/size", _sized, period, Question(**options)).rows
    except BadParameter as error:
        raise click.ClickException(_flag(error.name) + str(error).removeprefix(error.name)) from None
    if output_format == "table":
        say(*_lines(Sizing(**rows.to_pylist()[0]), books.billing.currency))
    else:
        print_rows(rows, output_format, period.zone)


def _sized(reader: Reader, period: TimeRange, question: Question) -> pa.Table:
    return table_of(Sizing, [size(reader, period, question)])


def _lines(sizing: Sizing, currency: str) -> list[str]:
    stack = sizing.model + f" ({sizing.quantization})" * bool(sizing.quantization)
    stack += f" on {sizing.hardware}" * bool(sizing.hardware)
    figures = {
        "Nodes": f"{sizing.nodes:,}{_range(sizing.nodes_low, sizing.nodes_high, ',')}",
        "Slots per node": str(sizing.slots),
        "GPUs": f"{sizing.gpus:,}{_range(sizing.gpus_low, sizing.gpus_high, ',')}",
        "Target": "met" if sizing.meets_target else "missed",
        "p95 queue": f"{sizing.queued_p95_ms / 1000:,.2f} s",
        "p95 first token": f"{sizing.first_token_p95_ms / 1000:,.2f} s",
        "Median call": f"{sizing.latency_p50_ms / 1000:,.2f} s",
        "p95 whole call": f"{sizing.latency_p95_ms / 1000:,.2f} s",
        "Throughput": f"{sizing.calls_per_second:,.3g} calls/s, {sizing.output_tps:,.0f} tok/s",
        "Utilization": f"{sizing.gpu_utilization:.0%} of the GPUs' time, {sizing.utilization:.0%} of the slots",
    }
    if sizing.target_first_token_s:
        figures["p95 first token"] += f" (target {sizing.target_first_token_s:g} s)"
    if sizing.monthly_cost is not None:
        costs = _range(sizing.monthly_cost_low, sizing.monthly_cost_high, ",.2f")
        figures["Monthly cost"] = f"{sizing.monthly_cost:,.2f} {currency}{costs}"
    if sizing.cloud_monthly_cost is not None:
        figures["In the cloud"] = (
            f"{sizing.cloud_monthly_cost:,.2f} {currency} for {sizing.calls_per_month:,} calls on {sizing.cloud_model}"
        )
    if sizing.break_even_calls_per_month is not None:
        figures["Break-even"] = f"the nodes are cheaper from {sizing.break_even_calls_per_month:,} calls a month"
    lines = [stack, *(f"  {name:16} {text}" for name, text in figures.items())]
    for title, notes in (("Assumptions", sizing.assumptions), ("Beyond what was measured", sizing.beyond_measured)):
        if notes:
            lines += ["", title, *(f"  - {note}" for note in notes)]
    return lines


def _range(low: object, high: object, spec: str) -> str:
    if low == high:
        return ""
    return f" (from {low:{spec}}, with no upper end)" if high is None else f" ({low:{spec}} to {high:{spec}})"
