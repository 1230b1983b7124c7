"""Sheets of a workbook. Names are written as text, so none can become a formula, and amounts as numbers."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from xlsxwriter import Workbook
from xlsxwriter.utility import xl_range

_HEADING_ROW = 3
_WIDTH_MAX = 48


class Column(NamedTuple):
    heading: str
    # None for text.
    number_format: str | None = None
    summed: bool = True


def add_sheet(
    book: Workbook,
    name: str,
    titles: tuple[str, str],
    columns: Mapping[str, Column],
    rows: Sequence[Mapping[str, Any]],
    notes: Sequence[str] = (),
) -> None:
    sheet, quiet = book.add_worksheet(name), book.add_format({"font_color": "#595959"})
    sheet.write_string(0, 0, titles[0], book.add_format({"bold": True, "font_size": 15}))
    sheet.write_string(1, 0, titles[1], quiet)
    for index, (key, column) in enumerate(columns.items()):
        _add_column(book, sheet, index, column, [row[key] for row in rows])
    for offset, note in enumerate(notes, start=3):
        sheet.write_string(_HEADING_ROW + len(rows) + offset, 0, note, quiet)
    if any(column.number_format and column.summed for column in columns.values()):
        sheet.write_string(_HEADING_ROW + len(rows) + 1, 0, "Total", book.add_format({"bold": True, "top": 1}))
    sheet.set_footer("&C&A")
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
        sheet.write_blank(last + 1, index, None, bold)
    longest = max(len(_as_shown(value, column)) for value in (*values, total))
    sheet.set_column(index, index, min(max(longest, 11) + 3, _WIDTH_MAX))


def _as_shown(value: object, column: Column) -> str:
    """Near enough to size a column by."""
    if isinstance(value, int | Decimal) and column.number_format:
        return f"{value:,.{len(column.number_format.partition('.')[2])}f}"
    return str(value or "")
