from collections.abc import Sequence
from datetime import datetime
from typing import Any
lazy from zoneinfo import ZoneInfo

import click
lazy import pyarrow as pa

from fleetmeter.cli.books import Books, with_books, with_period
from fleetmeter.cli.filter_options import filter_options
from fleetmeter.cli.output import format_option, harmless, print_rows, table_text
from fleetmeter_core.dimensions import DIMENSION_LIST
lazy from fleetmeter_warehouse.reports.capacity.retries import parse_groups, retries
lazy from fleetmeter_warehouse.reports.ranges import TimeRange
lazy from fleetmeter_warehouse.reports.selection import Filters, Selection


@click.command()
@click.option("--by", default="model,node,tenant", show_default=True, help=f"Any of {DIMENSION_LIST}.")
@format_option
@with_books
@with_period
@filter_options
def command(books: Books, period: TimeRange, by: str, filters: Filters, output_format: str) -> None:
    """Show what retries cost, and flag a server whose retries stopped reusing its cache.

    Without --since it looks at the week up to the newest call.

    \b
    fleetmeter retries --since 24h --by model,node
    """

    groups = parse_groups(by)
    answer = books.report("/v1/retries", retries, Selection(period, filters), groups)
    if output_format != "table":
        print_rows(answer.rows, output_format, period.zone)
        return
    rows = answer.rows.to_pylist()
    calls, retried = (sum(row[name] for row in rows) for name in ("calls", "retries"))
    if retried:
        amounts = dict.fromkeys(("their cost", "wasted charges"), books.billing.currency)
        click.echo(table_text(_readable([row for row in rows if row["retries"]], groups), period.zone, amounts) + "\n")
    click.echo(f"{retried:,} of {calls:,} calls were retries.")
    if any(row["estimated"] for row in rows):
        click.echo("~ is estimated from the time to the first token, since the server reports no cache hits.")
    for cache in answer.extras["caches"]:
        if cache["cache"] != "reused":
            click.echo(_warning(cache, period.zone))


def _readable(rows: list[dict[str, Any]], groups: Sequence[str]) -> pa.Table:

    def rounded(value: Any, places: int) -> Any:
        return None if value is None else round(value, places)

    def reprocessed(row: dict[str, Any]) -> str | None:
        share = row["reprocessed_share"]
        return None if share is None else f"{'~' * row['estimated']}{row['reprocessed_tokens']:,} ({share:.0%})"

    return pa.Table.from_pylist(
        [
            {name: row[name] for name in (*groups, "retries")}
            | {"rate": f"{row['retry_rate']:.1%}", "prompt tokens again": reprocessed(row)}
            | {"wasted GPU-s": rounded(row["wasted_gpu_seconds"], 1), "their cost": row["wasted_gpu_cost"]}
            | {"wasted charges": row["wasted_cost"], "retry/first": rounded(row["retry_cost_ratio"], 2)}
            | {"cache": row["cache"]}
            for row in rows
        ]
    )


def _warning(cache: dict[str, Any], zone: ZoneInfo) -> str:
    stack = harmless(f"Retries of {cache['model']} on {cache['node']}")
    if cache["cache_stopped_since"]:
        since = datetime.fromisoformat(cache["cache_stopped_since"]).astimezone(zone)
        return f"{stack} stopped reusing the cache at {since:%Y-%m-%d %H:%M %Z}. Find what changed then."
    return f"{stack} do not reuse the cache. Check that the server's prompt caching is on."
