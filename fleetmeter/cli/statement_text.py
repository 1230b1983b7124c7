"""What a command says about a statement."""

from fleetmeter.cli.output import harmless
from fleetmeter_core.events.finance import Figures
from fleetmeter_warehouse.reports.statements.breakdown import Breakdown
from fleetmeter_warehouse.reports.statements.cents import scaled
from fleetmeter_warehouse.reports.statements.rows import Idle, shown_parts


def statement_text(breakdown: Breakdown, idle: Idle = "line", *, filtered: bool = False) -> str:
    statement, lines = breakdown.statement, [part.line for part in shown_parts(breakdown, idle)]
    closing = statement.closing
    state = f"{closing.month} ({closing.timezone}) is {'closed' if statement.closed else 'open'}"
    if not lines:
        return harmless(f"{state}, and has no lines{' that pass the filters' * filtered}.")
    total = Figures(*map(sum, zip(*(line.figures for line in lines), strict=True)))

    def money(cents: int) -> str:
        return f"{scaled(cents, 2):,} {closing.currency}"

    said = [
        f"{state}. Charges: {money(total.charges_cents)}. "
        f"Allocated GPU cost: {money(total.gpu_cents)}, of which {money(total.idle_cents)} is idle."
    ]
    if corrected := sorted({line.month for line in lines} - {closing.month}):
        said.append(f"That includes corrections for {', '.join(corrected)}.")
    own = [line.figures for line in lines if line.month == closing.month]
    if unpriced := sum(figures.unpriced_calls for figures in own):
        said.append(f"Calls with no price, which the charges leave out: {unpriced:,}. See `fleetmeter provider model`.")
    if estimated := sum(figures.estimated_tokens for figures in own):
        said.append(f"Tokens that are estimates, as the server gave no count: {estimated:,}.")
    return "\n".join(map(harmless, said))
