"""The books as a command reaches them: in a data folder, or with --api over HTTP."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Concatenate, cast

import click
lazy import msgspec
lazy import pyarrow as pa

from fleetmeter.cli.changes import given_reason, is_dry_run, open_writer
from fleetmeter.cli.options import Command, api_url, common_options, given_options
lazy from fleetmeter.cli.remote import RemoteBooks
lazy from fleetmeter.config import load_settings
lazy from fleetmeter.ledgers import billing_of, open_ledger, warn_of_unread_events
lazy from fleetmeter_control.operation import FILE, OPERATIONS, Operation, converted
lazy from fleetmeter_control.upload import Upload
lazy from fleetmeter_core.events.finance import Billing
lazy from fleetmeter_core.settings import Settings
lazy from fleetmeter_warehouse.reports.formats import encode_json
lazy from fleetmeter_warehouse.reports.ranges import BadParameter, parse_range
lazy from fleetmeter_warehouse.reports.reader import Answer, Database, Reader


class Books(ABC):
    # For a long operation that runs in this process.
    progress: Callable[[str, float], None] | None = None

    @property
    @abstractmethod
    def billing(self) -> Billing:
        """The currency and the zone."""

    def perform[**Values, Result](
        self, function: Callable[Concatenate[Any, Values], Result], /, *values: Values.args, **named: Values.kwargs
    ) -> Result:
        """Call a function that has `@operation`, with this command's --reason and --dry-run."""
        operation = OPERATIONS[function]
        given = dict(zip(list(operation.parameters)[1:], values, strict=False)) | named
        upload: Any = given.pop(FILE, None)
        common = {"reason": given_reason(), "dry_run": is_dry_run()} if operation.writes else {}
        given = {name: value for name, value in common.items() if value} | given
        fields = {name.rstrip("_"): value for name, value in given.items() if value is not msgspec.UNSET}
        for name, value in fields.items():
            try:
                msgspec.json.encode(value)
            except UnicodeEncodeError:
                raise BadParameter(name, "it is not UTF-8.") from None
        return cast(Result, self._perform(operation, converted(fields, operation.request_type), upload))

    @abstractmethod
    def _perform(self, operation: Operation, request: msgspec.Struct, upload: Upload | None) -> object: ...

    @abstractmethod
    def check_writable(self, function: Callable[..., object]) -> None:
        """Raise now if that operation would be refused whatever its values."""

    @abstractmethod
    def report[**Values](
        self,
        path: str,
        function: Callable[Concatenate[Reader, Values], pa.Table | Answer],
        /,
        *values: Values.args,
        **named: Values.kwargs,
    ) -> Answer:
        """Call a report, or the route at `path`, whose parameters have the same names. Extras are as JSON has them."""


class LocalBooks(Books):
    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @property
    def billing(self) -> Billing:
        return self.reader.snapshot.billing if "reader" in vars(self) else billing_of(self.settings)

    @functools.cached_property
    def reader(self) -> Reader:
        """All that a command reads is of one snapshot, until it makes a change."""
        ledger = open_ledger(self.settings)
        warn_of_unread_events(self.settings, ledger)
        return click.get_current_context().with_resource(Reader(Database(ledger)))

    def _perform(self, operation: Operation, request: msgspec.Struct, upload: Upload | None) -> object:
        arguments = operation.arguments(request) | ({FILE: upload} if operation.takes_file else {})
        if not operation.writes:
            return operation.function(self.reader, **arguments)
        vars(self).pop("reader", None)
        with open_writer(
            self.settings, create=operation.creates_ledger, dry_run=is_dry_run(), any_billing=operation.any_billing
        ) as writer:
            writer.progress = self.progress or writer.progress
            return operation.function(writer, **arguments)

    def check_writable(self, function: Callable[..., object]) -> None:
        with open_writer(self.settings) as writer:
            writer.ledger.snapshot()

    def report(self, path: str, function: Callable[..., pa.Table | Answer], /, *values: Any, **named: Any) -> Answer:
        answer = function(self.reader, *values, **named)
        if isinstance(answer, Answer):
            return Answer(answer.rows, msgspec.json.decode(encode_json(dict(answer.extras))))
        return Answer(answer)


def with_books(function: Command) -> Command:
    """Give a command the common options, and pass it the `Books` that they lead to as its first argument."""

    @functools.wraps(function)
    def run(**options: Any) -> Any:
        url = api_url()
        return function(RemoteBooks(url) if url else LocalBooks(load_settings(**given_options())), **options)

    return common_options(run)


def with_period(function: Command) -> Command:
    """Adds --since, --until and --tz, which the command gets as `period`. It goes below `with_books`."""

    @click.option("--since", metavar="WHEN", help="A date, a time, or 168h.")
    @click.option("--until", metavar="WHEN", help="Where the range ends, itself not included.")
    @click.option("--tz", metavar="ZONE", help="Such as Europe/Budapest.  [default: the billing zone]")
    @functools.wraps(function)
    def run(books: Books, since: str | None, until: str | None, tz: str | None, **options: Any) -> Any:
        billing = books.reader.snapshot.billing if isinstance(books, LocalBooks) else books.billing
        return function(books, period=parse_range(since, until, tz or billing.timezone), **options)

    return run
