"""In whatever order finance works, all statements together are the hardware, the cloud and the adjustments, less the
idle time that nobody was given. A plain model in fractions is the judge."""

import tempfile
from collections import Counter
from fractions import Fraction
from math import floor

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.books import Books, call, price
from tests.support.statements import close, node_cost, ran, rows_of, total

MONTHS = ("2026-09", "2026-10")
TENANTS = ("a", "b", "c")
CLOUD = {"provider": "openai", "model": "gpt"}
HOURS_PAID = 23

months, tenants = st.sampled_from(MONTHS), st.sampled_from(TENANTS)


def amounts(low, high, places=2):
    return st.decimals(low, high, places=places).map(str)


STEPS = {
    "local_call": st.tuples(months, tenants, st.integers(1, 59)),
    "cloud_call": st.tuples(months, tenants, st.integers(1, 10**7)),
    "node_rate": st.tuples(months, amounts(0, 9, 3)),
    "cloud_price": st.tuples(amounts(0, 20, 3)),
    "exchange_rate": st.tuples(months, amounts("0.5", 2, 4)),
    "markup": st.tuples(months, tenants, amounts(-100, 50, 1)),
    "cost_center": st.tuples(months, tenants, st.sampled_from(["x", "y", None])),
    "adjust": st.tuples(months, st.none() | tenants, st.just("0") | amounts(-99, 99), st.sampled_from("pq")),
    "reassign": st.permutations(TENANTS).map(lambda names: tuple(names[:2])),
    "close": st.tuples(months),
}


def step(name):
    return STEPS[name].map(lambda values: (name, values))


@st.composite
def histories(draw):
    """Each kind of step comes twice, and a call four times."""
    names = [*STEPS, "local_call", "cloud_call"] * 2
    return [draw(step(name)) for name in draw(st.permutations(names))]


def cents(amount):
    return Fraction(floor(amount * 100 + Fraction(1, 2)), 100)


class Model:
    """Does each step to the books, and keeps its own account of it."""

    def __init__(self, books):
        self.books, self.calls, self.moves, self.closed = books, [], [], set()
        self.rates, self.exchange_rates, self.markups, self.adjustments = {}, {}, {}, {}
        for month in MONTHS:
            self.exchange_rate(month, "1")
        self.cloud_price("1")

    def local_call(self, month, tenant, minutes):
        hour = f"{month}-02T{len(self.calls):02}"
        self.books.store(ran(tenant, f"{hour}:00", f"{hour}:{minutes:02}"))
        self.calls.append([month, tenant, Fraction(minutes, 60), 0])

    def cloud_call(self, month, tenant, tokens):
        self.books.store(call(**CLOUD, tenant=tenant, output_tokens=tokens, ended_at=f"{month}-03T00:00:00Z"))
        self.calls.append([month, tenant, 0, Fraction(tokens, 10**6)])

    def node_rate(self, month, rate):
        self.books.store(node_cost(f"{month}-02T00:00", f"{month}-02T{HOURS_PAID}:00", rate))
        self.rates[month] = Fraction(rate)

    def cloud_price(self, rate):
        self.books.store(price(**CLOUD, per_million_output=rate, currency="USD"))
        self.price = Fraction(rate)

    def exchange_rate(self, month, rate):
        self.books.store({"type": "exchange_rate", "currency": "USD", "rate": rate, **self.since(month)})
        self.exchange_rates[month] = Fraction(rate)

    def markup(self, month, tenant, percent):
        self.books.store({"type": "markup", "tenant": tenant, "percent": percent, **self.since(month)})
        self.markups[tenant, month] = Fraction(percent) / 100

    def cost_center(self, month, tenant, name):
        since = {"valid_from": f"{month}-02T03:30:00Z"}
        self.books.store({"type": "cost_center", "tenant": tenant, "cost_center": name, **since})

    def adjust(self, month, tenant, amount, entry):
        self.books.store({"type": "adjustment", "entry": entry, "month": month, "tenant": tenant, "amount": amount})
        self.adjustments[entry] = tenant, Fraction(amount)

    def reassign(self, tenant, to):
        self.books.store({"type": "reassignment", "tenant": tenant, "to": to})
        self.moves.append((tenant, to))

    def close(self, month):
        if month not in self.closed:
            close(self.books, month)
            self.closed.add(month)

    def since(self, month):
        return {"valid_from": f"{month}-01T00:00:00Z"}

    def cloud(self, month, millions):
        return millions * self.price * self.exchange_rates[month]

    def due_for_calls(self):
        due = Counter()
        for month, tenant, hours, millions in self.calls:
            for moved, to in self.moves:
                tenant = to if tenant == moved else tenant
            markup = self.markups.get((tenant, month), self.markups.get((tenant, MONTHS[0]), 0))
            due[tenant] += (hours * self.rates.get(month, 0) + self.cloud(month, millions)) * (1 + markup)
        return due


@settings(max_examples=3, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(histories())
def test_statements_add_up_after_any_history(history):
    with tempfile.TemporaryDirectory() as folder:
        model = Model(Books(folder, billing={"currency": "EUR"}))
        for name, values in history:
            getattr(model, name)(*values)
        stated = {
            idle: [row for month in (*MONTHS, "2026-11") for row in rows_of(model.books, month, idle=idle)]
            for idle in ("line", "share")
        }
    hardware = sum(cents(rate * HOURS_PAID) for rate in model.rates.values())
    cloud = sum(cents(sum(model.cloud(month, made[3]) for made in model.calls if made[0] == month)) for month in MONTHS)
    adjustments = sum(amount for _, amount in model.adjustments.values())
    for rows in stated.values():
        nobodys = total([row for row in rows if not row["tenant"]], "allocated_gpu_cost")
        owed = total(rows, "amount_due") - total(rows, "markup") + nobodys
        assert Fraction(owed) == hardware + cloud + adjustments
    # The markups and the idle time above are the statements' own, so each tenant's calls are checked as well.
    for tenant in TENANTS:
        own = [row for row in stated["line"] if row["tenant"] == tenant]
        for_calls = Fraction(total(own, "amount_due") - total(own, "adjustments"))
        assert abs(for_calls - model.due_for_calls()[tenant]) < Fraction(6, 100)
