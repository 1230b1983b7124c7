import { pageAddress } from "../address.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { tenantLink } from "../names.js";
import { BUDGETS } from "../panels/budgets.js";
import { CHARGES_BY_MODEL, CHARGES_BY_TENANT, tenantColors } from "../panels/charges.js";
import {
  amountDue,
  CHANGES,
  dimension,
  duesBy,
  dueTable,
  dueTile,
  forecastTile,
  modelColumn,
  MONTH_STATE,
  NO_LINES,
  statementFile,
} from "../panels/dues.js";
import { NODE_COSTS } from "../panels/hardware.js";
import { label, named, tiles } from "../parts.js";
import { monthPeriod } from "../range.js";
import { number, table, text } from "../table.js";

const PARTS = {
  "At price": "due_at_price",
  "At GPU cost": "due_at_gpu_cost",
  Markup: "markup",
  Adjustments: "adjustments",
};

async function headline(view) {
  const [{ total }, due, forecast] = await Promise.all([
    view.statement("tenant"),
    dueTile(view),
    forecastTile(view, view.month),
  ]);
  const { allocated_gpu_cost: hardware, of_which_idle: idle, of_which_corrections: corrections } = total ?? {};
  return tiles(
    due,
    +corrections && ["Of which corrections", format.moneyChange(corrections), "for closed months"],
    forecast,
    +hardware && ["GPU cost", format.money(hardware), "what the hardware cost; not an extra charge"],
    +idle && ["Of which idle", format.money(idle), `${format.percent(idle / hardware)} of the GPU cost`],
  );
}

async function tenants(view) {
  const [{ total }, rows, color] = await Promise.all([
    view.statement("tenant"),
    duesBy(view, "tenant"),
    tenantColors(view),
  ]);
  const parts = Object.entries(PARTS).filter(([, field]) => rows.some((row) => +row[field]));
  return table(
    rows,
    [
      dimension("Tenant", "tenant", (tenant) => named(color(tenant), tenantLink(tenant))),
      number("Calls", "calls"),
      ...parts.map(([head, field]) => number(head, field, format.money)),
      number("Amount due", "amount_due", (amount, row) => h("strong", amountDue(amount, row))),
    ],
    {
      total: total && {
        Tenant: "Total",
        Calls: format.count(total.calls),
        "Amount due": format.money(total.amount_due),
      },
    },
  );
}

/** A label's column, whose values lead to their calls in the month. */
export const callsColumn = (view, head, name) =>
  dimension(head, name, (value, { tenant = view.filters.tenant }) =>
    label(value, pageAddress("calls", { ...monthPeriod(view.month), tenant, [name]: value })),
  );

export default {
  title: "Cost",
  question: "What each tenant owes for a month, and what the hardware cost.",
  filters: ["tenant", "node", "model"],
  byMonth: true,
  panels: (view) => [
    MONTH_STATE,
    { show: headline },
    { title: "Amounts due", note: "As on the statement", show: tenants, empty: NO_LINES },
    CHANGES,
    statementFile(view),
    CHARGES_BY_TENANT,
    CHARGES_BY_MODEL,
    {
      title: "Jobs",
      width: 7,
      show: dueTable("tenant,job", text("Tenant", "tenant"), callsColumn(view, "Job", "job")),
      empty: NO_LINES,
    },
    { title: "Models", width: 5, show: dueTable("provider,model", modelColumn), empty: NO_LINES },
    BUDGETS,
    NODE_COSTS,
  ],
};
