// Budgets as they stand now, and who spent them.

import { pageAddress } from "../address.js";
import { clockText, monthOf } from "../calendar.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { tenantLink } from "../names.js";
import { badge, gauge, label, pair } from "../parts.js";
import { ranked, share } from "../series.js";
import { number, table, text } from "../table.js";

const NEARLY_SPENT = 0.8;
// The most rows that the API ranks.
const JOBS_MAX = 10_000;
const PERIODS = { day: "a day", month: "a month", total: "in all" };

const used = (budget) => share(budget.spent, budget.limit) ?? 1;

/** The date from which a budget counts. No call is older than the one for a total budget. */
const startOf = (per) =>
  ({ day: clockText(Date.now()).slice(0, 10), month: `${monthOf(Date.now())}-01`, total: "2015-01-01" })[per];

export function scopeOf({ job, user, key_id }) {
  const parts = Object.entries({ Job: job, User: user, Key: key_id }).filter(([, name]) => name);
  return parts.map((part) => part.join(" ")).join(", ") || "All calls";
}

export const budgets = async (view) => ranked((await view.get("budgets", { tenant: view.filters.tenant })).data, used);

function usedCell(part) {
  const [tone, color] =
    part >= 1 ? ["bad", "var(--bad)"] : part >= NEARLY_SPENT ? ["warn", "var(--series-3)"] : [null, "var(--accent)"];
  return gauge(part, color, [format.percent(part), tone && badge(part >= 1 ? "Spent" : "Nearly spent", tone)]);
}

export const budgetColumns = ({ withTenant }) => [
  withTenant && text("Tenant", "tenant", tenantLink),
  text("Covers", scopeOf),
  number("Limit", "limit", (limit, { per }) => `${format.money(limit)} ${PERIODS[per]}`),
  number("Spent", "spent", format.money),
  number("Left", "remaining", (left, { held }) => pair(format.money(left), +held > 0 && `${format.money(held)} held`)),
  { ...number("Used", used, usedCell), selector: ".level" },
  text("Resets", "resets_at", (time) => (time ? format.minute(time) : "never")),
];

/** Gives each budget the job that spent the most of it, in its own period. One that covers a job needs none. */
async function withSpenders(view, rows) {
  const costliest = async ({ per, tenant, job, user, key_id }) => {
    if (job) return undefined;
    const by = ["tenant", "job", user && "user", key_id && "key_id"].filter(Boolean).join();
    const answer = await view.get("usage", { since: startOf(per), by, top: JOBS_MAX, tenant: view.filters.tenant });
    answer.byTenant ??= Map.groupBy(answer.data, (row) => row.tenant);
    return answer.byTenant
      .get(tenant)
      ?.find((row) => (!user || row.user === user) && (!key_id || row.key_id === key_id));
  };
  return Promise.all(rows.map(async (budget) => ({ ...budget, spender: await costliest(budget) })));
}

function spenderCell(_, { spender, tenant, job, user, key_id, per }) {
  const found = { tenant, job: job ?? spender?.job, user, key_id, node: null, model: null };
  const href = pageAddress("calls", { ...found, since: startOf(per), until: null, sort: "costliest" });
  if (!+spender?.cost) return h("a.link", { href }, "Its calls");
  return pair(label(spender.job ?? "Calls with no job", href), format.money(spender.cost));
}

export const BUDGETS = {
  title: "Budgets",
  note: "As they stand now. They count calls at their prices",
  empty: ["No budgets", "An admin sets them under Admin, or with `fleetmeter budget set`."],
  show: async (view) =>
    table(await withSpenders(view, await budgets(view)), [
      ...budgetColumns({ withTenant: !view.viewer.tenant && !view.filters.tenant }),
      text("Most spent by", (row) => row.spender?.job, spenderCell),
    ]),
};
