"""What the dashboard asks about 30 days, as a request and as ClickHouse's SQL for the same figures."""

from dataclasses import dataclass, field
from datetime import timedelta

from benchmarks import traffic
from fleetmeter_warehouse.rollups import FIGURES

SERVERS = "node,provider,model"

# Calls of this traffic have no other tokens and none is unpriced, so ClickHouse is spared those columns.
USAGE = {
    "calls": "count()",
    **{name: f"sum({name})" for name in ("input_tokens", "cached_tokens", "output_tokens", "cost")},
    "seconds": "toDecimal128(sum(microseconds), 6) / 1000000",
}
COST = {"cost": "sum(cost)"}
P95 = {"first_token_ms_p95": "quantile{exact}(0.95{less})(first_token_ms)"}
SPEED = {"calls": "count()", "concurrency_mean": "avg(concurrency)"}
for figure in FIGURES:
    SPEED |= {f"{figure}_count": f"count({figure})", f"{figure}_mean": f"avg({figure})"}
    for place, percent in enumerate((50, 95, 99), 1):
        SPEED[f"{figure}_p{percent}"] = (
            f"quantiles{{exact}}(0.5{{less}}, 0.95{{less}}, 0.99{{less}})({figure})[{place}]"
        )

# The dashboard asks in the billing zone.
_COLUMNS = {"bucket": f"toDate(ended_at, '{traffic.ZONE}')", "tag.project": "tags['project']"}


@dataclass(frozen=True)
class Question:
    title: str
    route: str
    by: str
    # ClickHouse works out only these of the answer's columns.
    columns: dict[str, str]
    options: dict[str, object] = field(default_factory=dict)

    @property
    def keys(self):
        return ["bucket"] * ("bucket" in self.options) + self.by.split(",")

    def parameters(self, since, until):
        return {"by": self.by, "since": since.isoformat(), "until": until.isoformat(), **self.options}

    def sql(self, since, until, *, exact=False):
        """Percentiles come from ClickHouse's default sample, which is quicker, unless `exact`."""
        keys = [f"{_COLUMNS[key]} AS `{key}`" if key in _COLUMNS else key for key in self.keys]
        # Where a percentile falls right between two calls, ClickHouse takes the upper and Fleetmeter the lower.
        way = {"exact": "Exact" * exact, "less": " - 1e-12" * exact}
        values = [f"{sql.format(**way)} AS _{name}" for name, sql in self.columns.items()]
        where = f"ended_at >= '{since:%F %T.%f}' AND ended_at < '{until:%F %T.%f}'"
        for name in self.options.keys() & {"tenant", "user", "tag.project"}:
            where += f" AND {_COLUMNS.get(name, name)} = '{self.options[name]}'"
        order = f"_cost DESC LIMIT {self.options['top']}" if "top" in self.options else f"`{'`, `'.join(self.keys)}`"
        return f"SELECT {', '.join(keys + values)} FROM calls WHERE {where} GROUP BY ALL ORDER BY {order}"


BY_DAY = {"bucket": "day"}
FLEET_PAGE = [
    Question("usage by outcome", "usage", "outcome", USAGE),
    Question("usage by node, model and day", "usage", SERVERS, USAGE, BY_DAY),
    Question("speeds by node and model", "speed", SERVERS, SPEED),
    Question("speeds by node, model and day", "speed", SERVERS, SPEED, BY_DAY),
]
COST_PAGE = [
    Question("usage by tenant", "usage", "tenant", USAGE),
    Question("usage by tenant and day", "usage", "tenant", USAGE, BY_DAY),
    Question("usage by model and day", "usage", "provider,model", USAGE, BY_DAY),
    Question("the ten costliest jobs", "usage", "tenant,job", USAGE, {"top": 10}),
]
# Here ClickHouse works out one column, where the API still answers with all of a row's.
SINGLE_FIGURES = [
    Question("cost alone, by tenant and day", "usage", "tenant", COST, BY_DAY),
    Question("one p95 alone, by node and model", "speed", SERVERS, P95, {"figures": "first_token_ms"}),
]
# Every user by day would be millions of rows, and every user's percentiles more than a report may hold.
USERS_AND_TAGS = [
    Question("usage by user", "usage", "user", USAGE),
    Question("the ten costliest users", "usage", "tenant,user", USAGE, {"top": 10}),
    Question("one user's usage by day", "usage", "tenant", USAGE, BY_DAY | {"user": "user-5007"}),
    Question("one user's speeds", "speed", "tenant", SPEED, {"user": "user-7"}),
    Question("usage by tag", "usage", "tag.project", USAGE),
    Question("usage by tag and day", "usage", "tag.project", USAGE, BY_DAY),
    Question("one tag's usage by day", "usage", "tenant", USAGE, BY_DAY | {"tag.project": "project-7"}),
    Question("speeds by tag", "speed", "tag.project", SPEED),
]
ONE_TENANT = Question("one tenant's speeds by node and model", "speed", SERVERS, SPEED, {"tenant": "tenant-01"})
QUESTIONS = [*FLEET_PAGE, *COST_PAGE, *SINGLE_FIGURES, ONE_TENANT, *USERS_AND_TAGS]


def a_range(random, days=traffic.DAYS):
    """Nearly all the days, with each end at some microsecond of a day."""
    cut = [timedelta(hours=24 * random.random()) for _ in range(2)]
    return traffic.START + cut[0], traffic.START + timedelta(days=days) - cut[1]
