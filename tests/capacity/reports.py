"""The capacity reports over a test's `Books`, as plain rows."""

from fleetmeter_core.capacity.question import Question
from fleetmeter_warehouse.reports.capacity.diagnosis import diagnosis
from fleetmeter_warehouse.reports.capacity.retries import GROUPS, retries
from fleetmeter_warehouse.reports.capacity.size import size
from fleetmeter_warehouse.reports.ranges import parse_range
from fleetmeter_warehouse.reports.reader import Database, Reader
from fleetmeter_warehouse.reports.selection import Filters, Selection


def diagnosed(books, since=None, until=None, **filters):
    with Reader(Database(books.ledger)) as reader:
        return diagnosis(reader, parse_range(since, until, "UTC"), **filters).to_pylist()


def retried(books, since=None, until=None, by=GROUPS, tenant=None):
    with Reader(Database(books.ledger)) as reader:
        return retries(
            reader, Selection(parse_range(since, until, "UTC"), Filters.of({"tenant": tenant and [tenant]})), by
        ).rows.to_pylist()


def sized(books, **question):
    with Reader(Database(books.ledger)) as reader:
        return size(reader, parse_range(None, None, "UTC"), Question(**question))
