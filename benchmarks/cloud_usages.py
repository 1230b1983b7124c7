"""Real usage objects through the proxy's parsers and the adopted list prices, against a second opinion.

python -m benchmarks.cloud_usages FILE [DAY]

Each line of FILE has `provider`, `format`, `model`, `usage` and `list_cost`, which is what it cost on DAY (2027-01-04).
"""

import json
import sys
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache
from pathlib import Path

from fleetmeter_core.events.prices import Price
from fleetmeter_core.price_book import PriceBook, Scope
from fleetmeter_producers.imports.list_prices import NotListed, list_prices
from tests.wire.documented import CHAT, MESSAGES, RESPONSES
from tests.wire.metered import metered, reply_with

PATHS = {"chat": CHAT, "responses": RESPONSES, "messages": MESSAGES}


@cache
def price_book(provider, model, day):
    try:
        listed = list_prices(Scope(provider, model), provider, day, day)
    except NotListed:
        return PriceBook([])
    return PriceBook(
        Price(provider=provider, model=model, valid_from=at, layered=True, **stated) for _, at, stated in listed.changes
    )


def priced(line, day, *, streamed):
    path = PATHS[line["format"]]
    text = "Hi" if line["usage"].get("output_tokens") != 0 else ""
    reply = reply_with(path, line["usage"], streamed=streamed, text=text)
    call = metered(path, reply, provider=line["provider"], model=line["model"])
    call.ended_at = day
    return call, price_book(line["provider"], line["model"], day).cost_of(call)


def explanation(line, call, cost):
    """Why the second opinion is the wrong one, where the line itself shows that."""
    usage = line["usage"]
    if call.reported_cost is not None and cost == call.reported_cost:
        return "the provider reports its own cost"
    if usage.get("num_cached_tokens"):
        return "the second opinion does not read num_cached_tokens"
    if call.output_tokens > line["output_tokens"] and call.input_tokens + call.output_tokens == usage.get("total_tokens"):
        return "the second opinion leaves out reasoning that only the total has"
    return None


def main(file, day="2027-01-04T12:00"):
    day = datetime.fromisoformat(day).replace(tzinfo=UTC)
    lines = [json.loads(line) for line in Path(file).read_text().splitlines()]
    equal = unexplained = 0
    for number, line in enumerate(lines, 1):
        (call, cost), (_, streamed_cost) = (priced(line, day, streamed=streamed) for streamed in (False, True))
        if cost == streamed_cost == round(Decimal(line["list_cost"]), 12):
            equal += 1
            continue
        why = explanation(line, call, cost) if cost == streamed_cost else None
        unexplained += why is None
        costs = f"{line['list_cost']} there, {cost} here, {streamed_cost} streamed"
        print(f"{number:4} {line['provider']} {line['model']}: {costs}: {why or line['usage']}")
    print(f"Of {len(lines)} lines {equal} are equal, streamed and not. {unexplained} differ with no explanation.")
    return unexplained > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
