"""The statement as a workbook. Names are written as text, so none can become a formula, and amounts as numbers."""

import io
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple

import pyarrow as pa
from xlsxwriter import Workbook
from xlsxwriter.utility import xl_range

from fleetmeter_core.dimensions import tag_name
from fleetmeter_core.times import time_zone
from fleetmeter_warehouse.reports.ranges import BadParameter
from fleetmeter_warehouse.reports.statements.breakdown import Breakdown
from fleetmeter_warehouse.reports.statements.rows import Idle, Metered, shown_parts, statement_rows
from fleetmeter_warehouse.reports.statements.statement import Statement

_COUNT, _MONEY, _PRICE, _TIME = "#,##0", "#,##0.00", "#,##0.00##########", "yyyy-mm-dd hh:mm"
_HEADING_ROW = 3
_WIDTH_MAX = 48
# A spreadsheet has 1,048,576, and the titles, totals and notes need a few.
_ROWS_MAX = 1_048_000


class Column(NamedTuple):
    heading: str
    # None for text.
    number_format: str | None = None
    summed: bool = True


_COLUMNS = {
    "line": Column("Line"),
    "corrects": Column("Corrects"),
    "tenant": Column("Tenant"),
    "provider": Column("Provider"),
    "model": Column("Model"),
    "charges": Column("Charges", _MONEY),
    "corrections": Column("Of which corrections", _MONEY),
    "allocated_gpu_cost": Column("Allocated GPU cost", _MONEY),
    "of_which_idle": Column("Of which idle", _MONEY),
    "gpu_seconds": Column("GPU-seconds", _COUNT),
    "call_seconds": Column("Call seconds", _COUNT),
    "calls": Column("Calls", _COUNT),
    "input_tokens": Column("Input tokens", _COUNT),
    "cached_tokens": Column("Of which cached", _COUNT),
    "cache_write_tokens": Column("Of which cache writes", _COUNT),
    "output_tokens": Column("Output tokens", _COUNT),
    "reasoning_tokens": Column("Of which reasoning", _COUNT),
    "unpriced_calls": Column("Unpriced calls", _COUNT),
    "estimated_calls": Column("Estimated calls", _COUNT),
    "estimated_tokens": Column("Estimated tokens", _COUNT),
    "meter": Column("Charged for"),
    "valid_from": Column("Price from", _TIME, summed=False),
    "unit_price": Column("Price", _PRICE, summed=False),
    "per": Column("Per"),
    "quantity": Column("Quantity", _COUNT, summed=False),
    "amount": Column("Charge before rounding", "#,##0.000000"),
}
_SUMMARY = (
    *("charges", "corrections", "allocated_gpu_cost", "of_which_idle", "gpu_seconds"),
    *("calls", "input_tokens", "output_tokens", "unpriced_calls", "estimated_tokens"),
)
_PRICES = ("corrects", "tenant", "provider", "model", "meter", "valid_from", "unit_price", "per", "quantity", "amount")
_NOTES = (
    "Charges are the calls at their prices. Allocated GPU cost is their share of what the hardware cost.",
    "They are two views of the same use, so do not add them together. Unpriced calls are not in the charges.",
)


def workbook(breakdown: Breakdown, idle: Idle = "line") -> bytes:
    statement, rows = breakdown.statement, statement_rows(breakdown, idle)
    closing, prices = statement.closing, list(_prices(breakdown, idle))
    if max(len(rows), len(prices)) > _ROWS_MAX:
        raise BadParameter("by", f"a sheet holds {_ROWS_MAX:,} rows, and this needs more. Export it as CSV or Parquet.")
    state = f"Closed on {_local(statement, closing.when):%Y-%m-%d}" if statement.closed else "Open, so it may change"
    titles = (
        f"{closing.issuer}: statement for {closing.month}",
        f"{state}. Amounts are in {closing.currency}, and the time zone is {closing.timezone}.",
    )
    output = io.BytesIO()
    with Workbook(output, {"in_memory": True}) as book:
        # With the clock's time in it, a closed month's file would differ each time.
        book.set_properties({"title": titles[0], "created": closing.when})
        _add_sheet(book, "Summary", titles, ("tenant", *_SUMMARY), list(_summary(rows)), _NOTES)
        _add_sheet(
            book,
            "Detail",
            titles,
            _with_labels([name for name in _COLUMNS if name in rows.schema.names], breakdown),
            rows.to_pylist(),
        )
        _add_sheet(book, "Prices", titles, _with_labels(_PRICES, breakdown), prices)
    return output.getvalue()


def _with_labels(columns: Sequence[str], breakdown: Breakdown) -> list[str]:
    place = columns.index("model") + 1
    return [*columns[:place], *breakdown.by, *columns[place:]]


def _summary(rows: pa.Table) -> Iterator[dict[str, Any]]:
    tenants: dict[str | None, dict[str, Any]] = {}
    for row in rows.to_pylist():
        sums = tenants.setdefault(row["tenant"], dict.fromkeys(_SUMMARY, 0))
        row["corrections"] = row["charges"] if row["corrects"] else 0
        for name in _SUMMARY:
            sums[name] += row[name] or 0
    for tenant in sorted(tenants, key=lambda tenant: (tenant is None, tenant)):
        yield {"tenant": tenant or "(idle)", **tenants[tenant]}


def _prices(breakdown: Breakdown, idle: Idle) -> Iterator[dict[str, Any]]:
    statement = breakdown.statement
    for line, labels, _ in shown_parts(breakdown, idle):
        for rate, quantity in line.metered:
            yield {
                "corrects": None if line.month == statement.closing.month else line.month,
                **line.payer._asdict(),
                **labels,
                "meter": "uncached input tokens" if rate.meter == "input_tokens" else rate.meter.replace("_", " "),
                "valid_from": rate.valid_from and _local(statement, rate.valid_from),
                "per": "second" if rate.meter == "seconds" else "million",
                **Metered.of(rate, quantity)._asdict(),
            }


def _local(statement: Statement, time: datetime) -> datetime:
    """A spreadsheet's times have no zone."""
    return time.astimezone(time_zone(statement.closing.timezone)).replace(tzinfo=None)


def _add_sheet(
    book: Workbook,
    name: str,
    titles: tuple[str, str],
    columns: Sequence[str],
    rows: Sequence[Mapping[str, Any]],
    notes: Sequence[str] = (),
) -> None:
    sheet, quiet = book.add_worksheet(name), book.add_format({"font_color": "#595959"})
    sheet.write_string(0, 0, titles[0], book.add_format({"bold": True, "font_size": 15}))
    sheet.write_string(1, 0, titles[1], quiet)
    for index, column in enumerate(columns):
        described = _COLUMNS.get(column) or Column(
            f"Tag {tag}" if (tag := tag_name(column)) else column.replace("_", " ").capitalize()
        )
        _add_column(book, sheet, index, described, [row[column] for row in rows])
    for offset, note in enumerate(notes, start=3):
        sheet.write_string(_HEADING_ROW + len(rows) + offset, 0, note, quiet)
    sheet.set_row(_HEADING_ROW, 32)
    sheet.freeze_panes(_HEADING_ROW + 1, 0)
    sheet.autofilter(_HEADING_ROW, 0, _HEADING_ROW + len(rows), len(columns) - 1)
    sheet.hide_gridlines(2)
    sheet.set_landscape()
    sheet.fit_to_pages(1, 0)
    sheet.repeat_rows(_HEADING_ROW)


def _add_column(book: Workbook, sheet: Any, index: int, column: Column, values: Sequence[Any]) -> None:
    text = {"align": "left", "indent": min(index, 1)}
    style = {"num_format": column.number_format, "align": "right"} if column.number_format else text
    heading = {"bold": True, "font_color": "white", "bg_color": "#1F3A5F", "text_wrap": True, "valign": "top"}
    sheet.write_string(_HEADING_ROW, index, column.heading, book.add_format(style | heading))
    cell = book.add_format(style | {"bottom": 1, "bottom_color": "#E0E0E0"})
    for row, value in enumerate(values, start=_HEADING_ROW + 1):
        if isinstance(value, str) and value.startswith("<r>"):
            # XlsxWriter would take this for its own markup and leave it unescaped. In two runs, it is text.
            sheet.write_rich_string(row, index, value[:1], cell, value[1:], cell)
        else:
            (sheet.write_string if isinstance(value, str) else sheet.write)(row, index, value, cell)
    last, bold = _HEADING_ROW + len(values), book.add_format(style | {"bold": True, "top": 1})
    total = None
    if column.number_format and column.summed and values:
        total = sum(value or 0 for value in values)
        # Unlike SUM, this follows the filters.
        formula = f"=SUBTOTAL(9,{xl_range(_HEADING_ROW + 1, index, last, index)})"
        sheet.write_formula(last + 1, index, formula, bold, float(total))
    else:
        sheet.write(last + 1, index, None if index else "Total", bold)
    longest = max(len(_as_shown(value, column)) for value in (*values, total))
    sheet.set_column(index, index, min(max(longest, 11) + 3, _WIDTH_MAX))


def _as_shown(value: object, column: Column) -> str:
    """Near enough to size a column by."""
    if isinstance(value, int | Decimal) and column.number_format:
        return f"{value:,.{len(column.number_format.partition('.')[2])}f}"
    return str(value or "")
