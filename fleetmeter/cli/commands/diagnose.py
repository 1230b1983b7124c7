import click

from fleetmeter.cli.books import Books, with_books, with_period
from fleetmeter.cli.output import format_option, print_rows, say, table_text
lazy from fleetmeter_warehouse.reports.capacity.diagnosis import diagnosis
lazy from fleetmeter_warehouse.reports.ranges import TimeRange

_SHOWN = ["node", "model", "verdict", "calls", "decode_tps", "queued_ms", "concurrency", "prefill_share"]
_BAR_WIDTH = 24


@click.command()
@click.option("--node", help="Only this node. It is still compared with the others.")
@click.option("--model", help="Only this model.")
@click.option("--chart", is_flag=True, help="Chart speed against concurrency for healthy nodes too.")
@format_option
@with_books
@with_period
def command(
    books: Books, period: TimeRange, node: str | None, model: str | None, chart: bool, output_format: str
) -> None:
    """Say why each local model on each node is slow, and what to do.

    Without --since it looks at the week up to the newest call.

    \b
    fleetmeter diagnose --since 24h
    """

    rows = books.report("/v1/diagnosis", diagnosis, period, node, model).rows
    if output_format != "table":
        print_rows(rows, output_format, period.zone)
        return
    if not len(rows):
        click.echo("There are no local calls to diagnose in this range.")
        return
    click.echo(table_text(rows.select(_SHOWN), period.zone))
    for row in rows.to_pylist():
        if row["advice"] or chart:
            also = f" (also {', '.join(row['also'])})" if row["also"] else ""
            lines = [row["reason"], row["advice"], *_chart(row["curve"])]
            say(
                "", f"{row['model']} on {row['node']}: {row['verdict']}{also}", *(f"  {line}" for line in lines if line)
            )


def _chart(curve: list[dict[str, float]]) -> list[str]:
    if len(curve) < 2:
        return []

    def bar(point: dict[str, float], speed: str) -> str:
        width = round(_BAR_WIDTH * point[speed] / (max(other[speed] for other in curve) or 1))
        return f"{point[speed]:8.1f} {'#' * width:{_BAR_WIDTH}}"

    bars = (
        f"{point['concurrency']:7.1f} {bar(point, 'decode_tps')} {bar(point, 'total_tps')}".rstrip() for point in curve
    )
    return [f"at once    {'tok/s for each call':{_BAR_WIDTH + 9}} tok/s in all", *bars]
