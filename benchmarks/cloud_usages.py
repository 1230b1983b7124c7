"""Real usage objects through the proxy's parsers and the adopted list prices, against a second opinion.

python -m benchmarks.cloud_usages FILE [TIME]

Each line of FILE has `provider`, `format`, `model`, `usage` and `list_cost`, which is what it cost at TIME, in UTC.
"""

import json
import sys
import tempfile
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

from msgspec.structs import replace

from tests.support.books import Books
from tests.support.processes import FLEETMETER, run
from tests.wire.documented import CHAT, MESSAGES, RESPONSES
from tests.wire.metered import metered, reply_with

PATHS = {"chat": CHAT, "responses": RESPONSES, "messages": MESSAGES}


def call_of(line, *, streamed):
    path = PATHS[line["format"]]
    reply = reply_with(path, line["usage"], streamed=streamed, text="Hi" if line["output_tokens"] else "")
    return metered(path, reply, provider=line["provider"], model=line["model"])


def stored_costs(calls):
    with tempfile.TemporaryDirectory() as folder:
        books = Books(Path(folder) / "fleetmeter-data")
        assert not books.store(*calls).rejects
        run(*FLEETMETER, "prices", "adopt", cwd=folder)
        return dict(books.rows("SELECT id, cost FROM calls"))


def explanation(line, call, cost):
    """Why the second opinion is the wrong one, where the line itself shows that."""
    usage = line["usage"]
    if call.reported_cost is not None and cost == call.reported_cost:
        return "the provider reports its own cost"
    if usage.get("num_cached_tokens"):
        return "the second opinion does not read num_cached_tokens"
    if usage.get("total_tokens", 0) > line["input_tokens"] + line["output_tokens"]:
        return "the second opinion leaves out reasoning that only the total has"
    if not line["input_tokens"] and call.tokens_estimated:
        return "no prompt is empty, so this usage counts nothing and the call is marked as estimated"
    return None


def main(file, at="2027-01-04T12:00"):
    at = datetime.fromisoformat(at).replace(tzinfo=UTC)
    lines = dict(enumerate(map(json.loads, Path(file).read_text().splitlines()), 1))
    calls = {
        (number, streamed): replace(call_of(line, streamed=streamed), id=f"{number} {streamed}", ended_at=at)
        for number, line in lines.items()
        for streamed in (False, True)
    }
    costs, equal, unexplained = stored_costs(calls.values()), 0, 0
    for number, line in lines.items():
        cost, streamed_cost = (costs[calls[number, streamed].id] for streamed in (False, True))
        if cost == streamed_cost == round(Decimal(line["list_cost"]), 12):
            equal += 1
            continue
        why = explanation(line, calls[number, False], cost) if cost is not None and cost == streamed_cost else None
        unexplained += why is None
        figures = f"{line['list_cost']} there, {cost} here, {streamed_cost} streamed"
        print(f"{number:4} {line['provider']} {line['model']}: {figures}: {why or line['usage']}")
    print(f"Of {len(lines)} lines {equal} are equal, streamed and not. {unexplained} differ with no explanation.")
    return unexplained > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
