import { monthAfter } from "../calendar.js";
import * as format from "../format.js";
import { BUDGETS } from "../panels/budgets.js";
import { CHARGES_BY_MODEL } from "../panels/charges.js";
import {
  CHANGES,
  dimension,
  dueTable,
  dueTile,
  forecastTile,
  modelColumn,
  MONTH_STATE,
  NO_LINES,
  statementFile,
} from "../panels/dues.js";
import { label, pair, tiles } from "../parts.js";
import { monthPeriod } from "../range.js";
import { extra, table } from "../table.js";
import { callsColumn } from "./cost.js";

// No report lists the names of tags, so they are taken from so many of the month's latest calls.
const CALLS_FOR_TAGS = 500;
const TAG_NAMES_MAX = 6;
const CAUSES = {
  volume: ["Volume", "more or fewer tokens"],
  mix: ["Mix", "other models, or other shares of input, cache and output"],
  rate: ["Rates", "prices, markups, or the GPU cost of a token"],
  adjustments: ["Adjustments", "credits, fees and overhead"],
  corrections: ["Corrections", "changes to closed months"],
};

const explanation = (view) => view.money("explain", { month: view.month, ...view.filters });
const monthBefore = (view) => format.billingMonth(monthAfter(view.month, -1));

async function headline(view) {
  const [due, forecast, { total }] = await Promise.all([
    dueTile(view),
    forecastTile(view, view.month),
    explanation(view),
  ]);
  return tiles(due, forecast, ["The month before", format.money(total.month_before), monthBefore(view)]);
}

async function difference(view) {
  const { total, ended } = await explanation(view);
  const causes = Object.entries(CAUSES).filter(([field]) => +total[field]);
  if (!causes.length) return null;
  const rows = [
    [monthBefore(view), format.money(total.month_before)],
    ...causes.map(([field, words]) => [pair(...words), format.moneyChange(total[field])]),
  ];
  const month = `${format.billingMonth(view.month)}${ended ? "" : " so far"}`;
  return table(rows, [extra("Cause", ([cause]) => cause), extra("Amount", ([, amount]) => amount, ".number")], {
    total: { Cause: month, Amount: format.money(total.amount_due) },
  });
}

async function tags(view) {
  const calls = await view.rows("calls", { ...monthPeriod(view.month), limit: CALLS_FOR_TAGS });
  const names = [...new Set(calls.flatMap((call) => Object.keys(call.tags ?? {})))].sort().slice(0, TAG_NAMES_MAX);
  const byTag = (name) =>
    dueTable(
      `tag.${name}`,
      dimension(`Tag ${name}`, `tag.${name}`, (value) => label(value)),
    )(view);
  return names.length ? Promise.all(names.map(byTag)) : null;
}

async function keys(view) {
  const known = new Map((await view.optional("keys", view.filters)).map((key) => [key.id, key]));
  const column = callsColumn(view, "Key", "key_id");
  const cell = (row) => pair(column.cell(row), known.get(row.key_id)?.name);
  return dueTable("key_id", { ...column, cell })(view);
}

export default {
  title: "Tenant",
  question: "What this tenant owes, who in it spent that, and why it changed.",
  about: "tenant",
  under: "cost",
  filters: ["tenant"],
  byMonth: true,
  panels: (view) => [
    MONTH_STATE,
    { show: headline },
    {
      title: "Why it differs",
      note: "From the month before",
      width: 6,
      show: difference,
      empty: ["It does not differ"],
    },
    CHARGES_BY_MODEL,
    BUDGETS,
    CHANGES,
    ...[
      ["Jobs", dueTable("job", callsColumn(view, "Job", "job"))],
      ["Models", dueTable("provider,model", modelColumn)],
      ["Users", dueTable("user", callsColumn(view, "User", "user"))],
      ["Keys", keys],
    ].map(([title, show]) => ({ title, show, width: 6, empty: NO_LINES })),
    {
      title: "Tags",
      note: "Those of its latest calls in the month",
      show: tags,
      empty: ["No tags", "A key or the header `X-Fleetmeter-Tags` gives calls tags."],
    },
    statementFile(view),
  ],
};
