"""What a command says about a statement."""

from decimal import Decimal

from fleetmeter.cli.output import harmless
from fleetmeter_warehouse.reports.statements.summary import Overview


def statement_text(stated: Overview, *, filtered: bool = False) -> str:
    state, total = f"{stated.month} ({stated.timezone}) is {'closed' if stated.closed else 'open'}", stated.total
    if not total:
        return harmless(f"{state}, and has no lines{' that pass the filters' * filtered}.")

    def money(amount: Decimal) -> str:
        return f"{amount:,} {stated.currency}"

    said = [
        f"{state}. Charges: {money(total.charges)}. "
        f"Allocated GPU cost: {money(total.allocated_gpu_cost)}, of which {money(total.of_which_idle)} is idle.",
        f"Amount due: {money(total.amount_due)}.",
    ]
    if stated.corrects:
        said.append(f"That includes corrections for {', '.join(stated.corrects)}.")
    if unpriced := total.unpriced_calls:
        said.append(f"Calls with no price, which the charges leave out: {unpriced:,}. See `fleetmeter prices adopt`.")
    if uncosted := stated.uncosted_calls:
        said.append(f"Local calls with no GPU cost, for which nothing is due: {uncosted:,}. See `fleetmeter node`.")
    if estimated := total.estimated_tokens:
        said.append(f"Tokens that are estimates, as the server gave no count: {estimated:,}.")
    return "\n".join(map(harmless, said))
