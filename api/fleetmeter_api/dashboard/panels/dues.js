// What is due for a month. Every amount here is one of the statement's own, and none is added up in the browser.

import { address, setting } from "../address.js";
import { download, url } from "../api.js";
import { monthAfter, monthOf } from "../calendar.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { field, form, keptInAddress, problemLine, select } from "../forms.js";
import { modelName, tenantLink } from "../names.js";
import { pair, prose } from "../parts.js";
import { ranked, share, sum } from "../series.js";
import { monthPeriod } from "../range.js";
import { number, table, text } from "../table.js";

// The API takes so many values for one filter.
const FILTER_VALUES_MAX = 100;
const FORMATS = Object.entries({ xlsx: "Excel", csv: "CSV", focus: "FOCUS", parquet: "Parquet" });
const IDLE_RULES = Object.entries({ "": "As the books say", line: "Own line", share: "Shared out" });

export const NO_LINES = ["Nothing on this statement", "Choose another month, or clear the filters."];

export const isPresent = (month) => month === monthOf(Date.now());

/** The local models of the month that have no price. The ledger counts their calls as free, and not as unpriced. */
async function freeModels(view) {
  const [{ data }, prices] = await Promise.all([
    view.report("usage", { ...monthPeriod(view.month), by: "provider,model" }),
    view.optional("prices"),
  ]);
  const priced = new Set(prices.filter((price) => price.provider === "local").map((price) => price.model));
  const isFree = (row) => row.provider === "local" && !+row.cost && !priced.has(row.model);
  return data.filter(isFree).map((row) => row.model);
}

/** The statement's rows by some dimensions, the largest first. Nothing is due for `no_price` of a row's calls. */
export async function duesBy(view, by) {
  const [{ data }, free] = await Promise.all([view.statement(by), freeModels(view)]);
  const only = { provider: "local", model: free.slice(0, FILTER_VALUES_MAX) };
  const freeRows = free.length ? (await view.statement(by, only)).data : [];
  const keyOf = (row) => JSON.stringify(by.split(",").map((name) => row[name]));
  const freeOf = new Map(freeRows.map((row) => [keyOf(row), row]));
  const marked = (row) => {
    const { calls = 0, due_at_gpu_cost = 0 } = freeOf.get(keyOf(row)) ?? {};
    const isAtGpuCost = +due_at_gpu_cost !== 0;
    return { ...row, isAtGpuCost, no_price: row.unpriced_calls + (isAtGpuCost ? 0 : calls) };
  };
  return ranked(data.filter((row) => row.calls || +row.amount_due).map(marked), (row) => +row.amount_due);
}

/** An amount that leaves calls out says so, and one that leaves out all of them is not zero. */
export function amountDue(amount, { calls, no_price, isAtGpuCost, due_at_price }) {
  if (no_price && no_price >= calls && !+amount) return h("span.warn", "no price");
  if (no_price) return pair(format.money(amount), h("span.warn", `${format.plural(no_price, "call")} with no price`));
  if (!isAtGpuCost) return format.money(amount);
  return pair(format.money(amount), +due_at_price ? "partly at GPU cost" : "no price; at GPU cost");
}

/** A panel's `show` for the amounts due by some dimensions, which `columns` name. */
export const dueTable =
  (by, ...columns) =>
  async (view) => {
    const rows = await duesBy(view, by);
    const whole = sum(rows, (row) => row.amount_due);
    return table(rows, [
      ...columns,
      number("Calls", "calls"),
      number("Tokens", (row) => row.input_tokens + row.output_tokens, format.compact),
      number("Amount due", "amount_due", amountDue),
      number("Share", (row) => share(row.amount_due, whole), format.percent),
    ]);
  };

/** A dimension's column. Adjustments and corrections have no value for it, nor have calls without that label. */
export const dimension = (head, name, show) =>
  text(head, name, (value, row) =>
    value === null ? h("span.quiet", row.calls ? "none" : format.NOT_MEASURED) : show(value, row),
  );

export const modelColumn = text("Model", (row) => (row.model === null ? "Adjustments" : modelName(row)));

/** The corrections that later statements carry for a closed month. The next open month has the last of them. */
async function correctionsOf(view) {
  const found = [];
  for (let month = view.month, isClosed = true; isClosed;) {
    month = monthAfter(month);
    const { closed, changes } = await view.statement("tenant", { month });
    found.push(...changes.filter(({ corrects }) => corrects === view.month).map((change) => ({ ...change, month })));
    isClosed = closed;
  }
  return found;
}

export const MONTH_STATE = {
  async show(view) {
    const { closed, closed_at, timezone } = await view.statement("tenant");
    const name = h("strong", `${format.billingMonth(view.month)}, in ${timezone}, is ${closed ? "closed" : "open"}. `);
    if (!closed) return h("p.notice", name, "Its amounts can change until it is closed.");
    const corrections = await correctionsOf(view);
    const months = [...new Set(corrections.map(({ month }) => month))];
    const link = (month) => [" ", h("a.link", { href: address({ month }) }, format.billingMonth(month))];
    return h(
      "p.notice",
      name,
      `It has not changed since ${format.minute(closed_at)}.`,
      months.length > 0 && [
        ` ${format.plural(corrections.length, "correction")} for it ${corrections.length > 1 ? "are" : "is"} due in`,
        months.map(link),
        ".",
      ],
    );
  },
};

function describe({ line, corrects, month, model, provider, reason }) {
  const what = reason ?? (model === null ? "Idle GPU time" : modelName({ provider, model }));
  if (month) return `Correction, due in ${format.billingMonth(month)}: ${what}`;
  return corrects ? `Correction of ${format.billingMonth(corrects)}: ${what}` : `${format.words(line)}: ${what}`;
}

export const CHANGES = {
  title: "Corrections and adjustments",
  hidden: true,
  async show(view) {
    const { closed, changes } = await view.statement("tenant");
    return table(
      [...changes, ...(closed ? await correctionsOf(view) : [])],
      [
        dimension("Tenant", "tenant", tenantLink),
        text("What", describe, prose),
        number("Calls", (row) => row.calls || null),
        number("Amount", "amount_due", format.moneyChange),
      ],
    );
  },
};

function downloadForm({ viewer, month, filters }) {
  const problem = problemLine();
  const save = async ({ format: kind, idle }) => {
    problem.report(null);
    const parts = ["fleetmeter", month, viewer.tenant, ...Object.values(filters), kind === "focus" && "focus"];
    const name = `${parts.filter(Boolean).join("-")}.${kind === "focus" ? "csv" : kind}`;
    await download(url("export", { month, format: kind, idle: idle || null, ...filters }), name).catch(problem.report);
  };
  const controls = form(
    ".controls",
    save,
    field("Format", select({ name: "format" }, FORMATS, setting("format"))),
    field("Idle GPU time", select({ name: "idle" }, IDLE_RULES, setting("idle"))),
    h("button.primary", "Download"),
  );
  return [keptInAddress(controls), problem.element];
}

export const statementFile = (view) => ({
  title: "Statement",
  controls: () => downloadForm(view),
  async show() {
    const tenant = view.viewer.tenant ?? view.filters.tenant;
    return h(
      "p.fine",
      `The lines behind this page: ${format.billingMonth(view.month)}, for ${tenant ?? "all tenants"}.`,
    );
  },
});

/** A tile for where the present month is heading. Forecasts go by tenant alone. */
export async function forecastTile(view, month) {
  const { tenant, node, model } = view.filters;
  if (!isPresent(month) || node || model) return null;
  const { forecast, low, high } = (await view.money("forecast", { tenant })).total;
  const spread = low === null ? "too early for a range" : `likely ${format.money(low)} to ${format.money(high)}`;
  return ["Forecast", format.money(forecast), `${spread}; before adjustments`];
}

/** A tile for the month's total. */
export async function dueTile(view) {
  const [{ total }, rows] = await Promise.all([view.statement("tenant"), duesBy(view, "tenant")]);
  const noPrice = sum(rows, (row) => row.no_price);
  const detail = noPrice
    ? h("span.warn", `${format.plural(noPrice, "call")} with no price`)
    : `for ${format.plural(total?.calls ?? 0, "call")}`;
  const isUnknown = noPrice && noPrice >= total.calls && !+total.amount_due;
  return ["Amount due", isUnknown ? "no price" : format.money(total?.amount_due ?? 0), detail];
}
