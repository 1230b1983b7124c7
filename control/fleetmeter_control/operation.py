"""The form of an operation: a function whose signature is also its route's schema.

    @operation("PUT /v1/billing", roles=FINANCE)
    def set_billing(writer: LedgerWriter, *, currency: str | None = None) -> BillingSet: ...

The API makes a route of each one in `fleetmeter_control.operations`, and a command calls it by `Books.perform`.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Annotated, Any, get_type_hints
lazy from datetime import UTC, datetime

import msgspec
from msgspec import Meta

from fleetmeter_core.events.admission import Role
from fleetmeter_core.events.control import REASON_LENGTH_MAX
from fleetmeter_core.events.finance import Billing
from fleetmeter_warehouse.reports.ranges import BadParameter, parse_time

# A time as people type it. The operation reads it with `time_of`, since only the books know their zone.
When = Annotated[str, Meta(description="A date or a time in the billing zone, or `now`", examples=["2026-12-01"])]
Amount = Annotated[Decimal, Meta(description="In the billing currency", examples=["4.40"])]

FINANCE: tuple[Role, ...] = ("finance",)
# The parameter, of type `Upload`, by which an operation takes a file.
FILE = "file"

_Reason = Annotated[str, Meta(max_length=REASON_LENGTH_MAX, description="Why, for the audit")]
_DryRun = Annotated[bool, Meta(description="Say what would happen, and store nothing")]
_AT_FIELD = re.compile(r"(?P<problem>.*) - at (?:`key` in )?`\$\.(?P<field>\w+)[^`]*`", re.DOTALL)
_ABOUT_FIELD = re.compile(r"Object (?P<fault>missing required|contains unknown) field `(?P<field>.*)`", re.DOTALL)


@dataclass(frozen=True)
class Operation:
    function: Callable[..., Any]
    method: str
    path: str
    # Who may ask for it, besides an admin.
    roles: tuple[Role, ...]
    dry_runs: bool
    # Whether a command may begin a ledger with it. Otherwise a mistyped data folder is an error.
    creates_ledger: bool
    any_billing: bool

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    @property
    def writes(self) -> bool:
        """One whose first parameter is `reader` gets a Reader, and not a LedgerWriter."""
        return next(iter(self.parameters)) != "reader"

    @property
    def takes_file(self) -> bool:
        return FILE in self.parameters

    @property
    def has_json_body(self) -> bool:
        """Otherwise its values travel in the query, and a file is the body."""
        return self.method not in ("GET", "DELETE") and not self.takes_file

    @property
    def resource(self) -> str:
        """Such as `keys`."""
        return self.path.split("/")[2]

    @property
    def path_fields(self) -> list[str]:
        return re.findall(r"\{(\w+)", self.path)

    @cached_property
    def request_type(self) -> type[msgspec.Struct]:
        """Its values, but for a file, together with those that the writer takes."""
        hints = get_type_hints(self.function, include_extras=True)
        fields: list[tuple[Any, ...]] = [
            (name, hints[name]) if parameter.default is parameter.empty else (name, hints[name], parameter.default)
            for name, parameter in list(self.parameters.items())[1:]
            if name != FILE
        ]
        fields += [("reason", _Reason | None, None)] * (self.writes and "reason" not in self.parameters)
        fields += [("dry_run", _DryRun, False)] * self.dry_runs
        name = self.function.__name__.title().replace("_", "")
        # A field such as `from_` is named so only because Python has that word.
        rename = {field[0]: field[0].rstrip("_") for field in fields}
        return msgspec.defstruct(f"{name}Request", fields, kw_only=True, forbid_unknown_fields=True, rename=rename)

    @property
    def result_type(self) -> Any:
        return get_type_hints(self.function, include_extras=True)["return"]

    def arguments(self, request: msgspec.Struct) -> dict[str, Any]:
        return {name: value for name, value in msgspec.structs.asdict(request).items() if name in self.parameters}


OPERATIONS: dict[Callable[..., Any], Operation] = {}


def operation[Function: Callable[..., Any]](
    route: str,
    *,
    roles: tuple[Role, ...] = (),
    dry_runs: bool = False,
    creates_ledger: bool = True,
    any_billing: bool = False,
) -> Callable[[Function], Function]:
    """`route` is a method and a path, such as `DELETE /v1/keys/{id}`. The function stays as it is."""

    def register(function: Function) -> Function:
        method, path = route.split()
        OPERATIONS[function] = Operation(function, method, path, roles, dry_runs, creates_ledger, any_billing)
        return function

    return register


def converted[Value](values: object, kind: type[Value], *, from_text: bool = False) -> Value:
    """Raises BadParameter, which names the field at fault. `from_text` also takes "5" for a number."""
    try:
        return msgspec.convert(values, kind, strict=not from_text)
    except msgspec.ValidationError as error:
        if found := _AT_FIELD.fullmatch(str(error)):
            # Only a currency's code has this pattern, which would tell a person little.
            problem = "it must be a code such as CHF" if "[A-Z]{3}" in found["problem"] else found["problem"]
            raise BadParameter(found["field"], f"{problem}.") from None
        if found := _ABOUT_FIELD.fullmatch(str(error)):
            problem = "it is required." if found["fault"] == "missing required" else "no such field."
            raise BadParameter(found["field"][:60], problem) from None
        # A struct's own check begins its message with the field's name.
        field, _, rest = str(error).partition(" ")
        if field in (fields := getattr(kind, "__struct_fields__", ())):
            raise BadParameter(field, f"it {rest}.") from None
        named = (word for word in re.findall(r"\w+", str(error)) if word in fields)
        raise BadParameter(next(named, "request"), f"{error}.") from None


def time_of(field: str, text: str | None, billing: Billing) -> datetime | None:
    return None if text is None else parse_time(field, text, billing.zone, datetime.now(UTC))
