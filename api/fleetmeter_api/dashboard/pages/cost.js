import { pageAddress } from "../address.js";
import { download, url } from "../api.js";
import { barChart } from "../chart.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { BY_MODEL, BY_TENANT } from "../names.js";
import { badge, field, form, label, legend, meter, named, number, select, table, text, tiles } from "../parts.js";
import { DAY_MS } from "../range.js";
import { colorsOf, GREY, stackedSeries, sum } from "../series.js";
import { doWithout } from "../view.js";
import { CALLS_ELSEWHERE, costOf, NO_CALLS, share } from "./shared.js";

const JOBS_SHOWN = 10;
const NEARLY_SPENT = 0.8;
const [BUSY, IDLE] = [
  { name: "Busy", color: "var(--series-1)" },
  { name: "Idle", color: GREY },
];
const FORMATS = [
  ["xlsx", "Excel"],
  ["csv", "CSV"],
  ["focus", "FOCUS"],
  ["parquet", "Parquet"],
];

const NO_SPEND = [
  "No spend in this range",
  "A call costs nothing until its model has a price. Set one with `fleetmeter provider model`.",
];

/** Hardware is the whole fleet's or one node's. A tenant or a model has no idle time of its own. */
async function gpuCost(view) {
  return (await view.get("gpu-cost", { ...view.period, by: "node" })).data.filter((row) => view.admits(row));
}

async function headline(view) {
  const wholeNodes = !view.filters.tenant && !view.filters.model;
  const [{ total }, nodes] = await Promise.all([
    view.report("usage", { by: "tenant" }),
    wholeNodes ? gpuCost(view).catch(doWithout) : [],
  ]);
  const [bill, idle] = [sum(nodes ?? [], (row) => row.cost), sum(nodes ?? [], (row) => row.idle_cost)];
  const priced = total.calls - total.unpriced_calls;
  return tiles(
    [
      "Spend",
      costOf(total),
      total.unpriced_calls
        ? h("span.warn", `leaves out ${format.plural(total.unpriced_calls, "unpriced call")}`)
        : "charged to tenants",
    ],
    ["Per call", format.smallMoney(share(total.cost, priced)), `over ${format.plural(priced, "call")}`],
    bill && ["GPU cost", format.money(bill), `to run ${format.plural(nodes.length, "node")}`],
    bill && ["Idle", format.money(idle), `${format.percent(idle / bill)} of the GPU cost`],
  );
}

// Money is read by the day, once there are a few days to compare.
const bucketOf = ({ since, until, bucket }) => (bucket === "hour" && until - since > 3 * DAY_MS ? "day" : bucket);

const spendOverTime = (by, naming) => async (view) => {
  const bucket = bucketOf(view.range);
  const series = stackedSeries(await view.rows("usage", { by, bucket }), { ...naming, value: (row) => row.cost });
  return barChart(series, { range: { ...view.range, bucket }, value: format.money, tick: format.moneyTick });
};

async function jobs(view) {
  const { data, total } = await view.report("usage", { by: "tenant,job", top: JOBS_SHOWN });
  const rows = data.toSorted((a, b) => b.cost - a.cost);
  const color = colorsOf(BY_TENANT.dimension, [...new Set(rows.map((row) => row.tenant))]);
  return table(rows, [
    text("Tenant", (row) => named(color(row.tenant), label(row.tenant, pageAddress("cost", { tenant: row.tenant })))),
    text("Job", (row) =>
      row.job === null
        ? h("span.quiet", "no job")
        : label(row.job, pageAddress("calls", { tenant: row.tenant, job: row.job })),
    ),
    number("Calls", (row) => format.count(row.calls)),
    number("Tokens", (row) => format.compact(row.input_tokens + row.output_tokens)),
    number("Spend", costOf),
    number("Share", (row) => format.percent(row.cost && share(row.cost, total.cost))),
  ]);
}

async function budgets(view) {
  const rows = (await view.get("budgets")).data.filter((row) => view.admits(row));
  const used = (row) => share(row.spent, row.limit) ?? 1;
  const budget = (row) => {
    const [tone, color] =
      used(row) >= 1
        ? ["bad", "var(--bad)"]
        : used(row) >= NEARLY_SPENT
          ? ["warn", "var(--series-3)"]
          : [null, "var(--accent)"];
    const period = row.resets_at ? `until ${format.minute(row.resets_at)}` : "in all";
    return h(
      "div.budget",
      h(
        "div.spread",
        h(
          "span",
          h("strong", label(row.tenant)),
          row.job !== null && [" / ", label(row.job)],
          " ",
          tone && badge(tone === "bad" ? "Spent" : "Nearly spent", tone),
        ),
        `${format.money(row.spent)} of ${format.money(row.limit)}${row.resets_at ? ` a ${row.per}` : ""}`,
      ),
      meter({ share: used(row), color }, { share: share(row.held, row.limit), color: GREY }),
      h(
        "div.spread.detail",
        h("span", `${format.money(row.remaining)} left ${period}`),
        +row.held > 0 && h("span", `${format.money(row.held)} held`),
      ),
    );
  };
  return rows.length ? h("div.list", rows.toSorted((a, b) => used(b) - used(a)).map(budget)) : null;
}

async function nodeCosts(view) {
  const rows = (await gpuCost(view)).toSorted((a, b) => b.cost - a.cost);
  const part = (cost, { color }) => ({ share: share(cost, rows[0].cost), color });
  return table(rows, [
    text("Node", (row) => h("strong", label(row.node))),
    {
      head: legend([BUSY, IDLE]),
      cell: (row) => meter(part(row.busy_cost, BUSY), part(row.idle_cost, IDLE)),
      selector: ".bar",
    },
    number("In use", (row) => format.percent(row.utilization)),
    number("Busy", (row) => format.money(row.busy_cost)),
    number("Idle", (row) => format.money(row.idle_cost)),
    number("Per M tokens", (row) => format.money(row.cost_per_million_tokens)),
  ]);
}

function statementForm({ viewer, filters }) {
  const problem = h("p.problem", { role: "alert", hidden: true });
  const thisMonth = new Intl.DateTimeFormat("sv", { timeZone: viewer.billing_timezone }).format(new Date()).slice(0, 7);
  const save = async ({ month, format: kind, idle }) => {
    problem.hidden = true;
    const name = kind === "focus" ? `fleetmeter-${month}-focus.csv` : `fleetmeter-${month}.${kind}`;
    await download(url("export", { month, format: kind, idle, tenant: filters.tenant }), name).catch((error) => {
      Object.assign(problem, { textContent: error.message, hidden: false });
    });
  };
  return [
    form(
      ".controls",
      save,
      field(
        "Month",
        h("input", { name: "month", type: "month", value: thisMonth, required: true, pattern: "\\d{4}-\\d{2}" }),
      ),
      field("Format", select({ name: "format" }, FORMATS)),
      field(
        "Idle GPU time",
        select({ name: "idle" }, [
          ["line", "Own line"],
          ["share", "Shared out"],
        ]),
      ),
      h("button.primary", "Download"),
    ),
    problem,
  ];
}

export default {
  title: "Cost",
  question: "Who spent what, and what the hardware cost meanwhile.",
  filters: ["tenant", "node", "model"],
  panels: (view) => [
    CALLS_ELSEWHERE,
    { show: headline },
    {
      title: "Spend by tenant",
      note: `By ${bucketOf(view.range)}`,
      width: 6,
      show: spendOverTime("tenant", BY_TENANT),
      empty: NO_SPEND,
    },
    {
      title: "Spend by model",
      note: `By ${bucketOf(view.range)}`,
      width: 6,
      show: spendOverTime("provider,model", BY_MODEL),
      empty: NO_SPEND,
    },
    { title: "Costliest jobs", width: 7, show: jobs, empty: NO_CALLS },
    {
      title: "Budgets",
      note: "Now, whatever the range",
      width: 5,
      show: budgets,
      scrolls: true,
      empty: ["No budgets", "Set one with `fleetmeter budget set --tenant NAME --limit 5`."],
    },
    !view.viewer.tenant && {
      title: "GPU cost against idle",
      note: "Whole nodes, whoever used them",
      width: 7,
      show: nodeCosts,
      empty: ["No node has a cost", "Set one with `fleetmeter node NAME --per-gpu-hour 4.40`."],
    },
    {
      title: "Statement",
      note: (view.viewer.tenant ?? view.filters.tenant) ? "Of this tenant" : "Of all tenants",
      width: view.viewer.tenant ? 12 : 5,
      controls: () => statementForm(view),
      show: async () =>
        h(
          "p.fine",
          `A month runs from midnight in ${view.viewer.billing_timezone}. Its statement can change until the month is closed.`,
        ),
    },
  ],
};
