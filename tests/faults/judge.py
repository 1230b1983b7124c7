"""Holds the ledger against what was sent, served and answered. Nothing here uses the product's code."""

from collections import Counter, defaultdict

from tests.faults.clients import COSTLIEST_CALL, DROPPED, LIMIT, NO_COORDINATOR, PER_OUTPUT_TOKEN, SPENT, UNBUDGETED

# Far less than any jump of a clock, and more than a slow machine takes to end a call.
_DATE_TOLERANCE_S = 60
# A busy process hears late that its disk has filled or emptied.
_DISK_NEWS_S = 3

LIVE_CALLS = "SELECT job, tenant, outcome, output_tokens, cost, epoch(ended_at) AS at_s FROM calls WHERE model = 'sim'"


def wrong_sums(site, generated):
    stored = site.rows(
        "SELECT tenant, model, count(*), sum(input_tokens), sum(output_tokens), sum(cost) "
        "FROM calls WHERE model != 'sim' GROUP BY ALL"
    )
    totals = {(tenant, model): tuple(sums) for tenant, model, *sums in map(dict.values, stored)}
    for key in sorted(totals.keys() | (sent := generated.totals()).keys()):
        if totals.get(key) != sent.get(key):
            yield f"For {key} the ledger has {totals.get(key)}, and the plain sum {sent.get(key)}"


def wrong_calls(rows, served, answered):
    """Each call that the provider got has one row, dated then. If the client got its reply, the row has its tokens."""
    by_name = defaultdict(list)
    for row in rows:
        by_name[row["job"]].append(row)
    for name in sorted(served.keys() | by_name.keys() | answered.keys()):
        stored, receipts = by_name[name], served.get(name, [])
        if len(stored) > max(len(receipts), 1):
            yield f"{name} is doubled: {stored}"
        elif len(stored) < len(receipts):
            yield f"{name} is lost: {receipts}"
        elif receipts and abs(stored[0]["at_s"] - receipts[0].at_s) > _DATE_TOLERANCE_S:
            yield f"{name} is misdated by {stored[0]['at_s'] - receipts[0].at_s:.0f} s"
        elif name in answered:
            right = ("ok", answered[name], answered[name] * PER_OUTPUT_TOKEN)
            if right not in [(row["outcome"], row["output_tokens"], row["cost"]) for row in stored]:
                yield f"{name} should be {right}: {stored}"


def passed_budgets(rows, clients):
    """By what the clients were given, and by the ledger, which also has the calls that were cut off."""
    given, booked = Counter(), Counter()
    for name, tokens in clients.answered.items():
        given[clients.tenant_of[name]] += tokens * PER_OUTPUT_TOKEN
    for row in rows:
        booked[row["tenant"]] += row["cost"] or 0
    for tenant, spend in (given | booked).items():
        if tenant != UNBUDGETED and spend >= LIMIT + COSTLIEST_CALL:
            yield f"{tenant} passed its budget of {LIMIT} by more than a call: {spend:.2f}"
    if not any(spend >= LIMIT for tenant, spend in booked.items() if tenant != UNBUDGETED):
        yield "No budget was spent, so none was tried"


def wrong_refusals(unserved, full_disks):
    """Proxies get killed. Beyond that, only a budget or a proxy's own full disk may keep a call from being served."""
    for call in unserved:
        is_for_budget = call.tenant != UNBUDGETED and call.why in (SPENT, NO_COORDINATOR)
        is_for_disk = call.why == "503 spool_full" and any(
            proxy == call.proxy and call.began_at_s < until_s + _DISK_NEWS_S and since_s < call.ended_at_s
            for proxy, since_s, until_s in full_disks
        )
        if not (call.why == DROPPED or is_for_budget or is_for_disk):
            yield f"{call.proxy} gave {call.tenant} {call.why}"


def wrong_rejects(site, torn_count):
    reasons = Counter(site.column("SELECT reason FROM rejects"))
    if reasons.total() < torn_count:
        yield f"{torn_count} lines were torn, but the rejects are {reasons}"
    for reason in reasons:
        if any(words in reason for words in ("records were lost", "other contents", "in the future")):
            yield f"A reject says: {reason}"
