import { pageAddress } from "../address.js";
import { DAY_MS } from "../calendar.js";
import { barChart } from "../charts/kinds.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { serverName, tenantLink } from "../names.js";
import { outages } from "../outages.js";
import { FIRST_CALL } from "../panels/calls.js";
import { amountDue, duesBy, dueTile, forecastTile } from "../panels/dues.js";
import { liveNodes, serverColumn, verdictBadge, verdictGravity } from "../panels/servers.js";
import { badge, prose, tiles, withCode } from "../parts.js";
import { DEFAULT_SINCE } from "../range.js";
import { ranked, stackedSeries } from "../series.js";
import { extra, number, table, text } from "../table.js";
import { callsTile, hasFailed, nodesTile } from "./fleet.js";

const TENANTS_SHOWN = 5;
const FRESH = { since: null, until: null, month: null, tenant: null, node: null, model: null };

/** Where to look into an alert, as [text, page, settings]. */
function leads({ kind, tenant, job, user, key_id, node, model }) {
  const calls = (settings) => ["Calls", "calls", { tenant, job, user, key_id, node, model, ...settings }];
  if (kind === "pipeline_stuck") return [["Pipeline", "pipeline"]];
  if (kind === "out_of_money") return [["Limits", "limits"]];
  if (kind === "unpriced_calls") return [["Cost", "cost", { tenant, model }], calls()];
  if (kind.startsWith("budget")) return [["Budget", "tenant", { tenant }], calls({ since: "720h", sort: "costliest" })];
  if (node) return [["Node", "node", { node }], calls()];
  return tenant ? [["Tenant", "tenant", { tenant }], calls({ since: "24h", sort: "costliest" })] : [["Fleet", "fleet"]];
}

const links = (alert) =>
  h(
    "span.actions",
    leads(alert).map(([name, page, settings]) =>
      h("a.link", { href: pageAddress(page, { ...FRESH, ...settings }) }, name),
    ),
  );

async function attention(view) {
  // One dead node must not be lost among hundreds of spent budgets.
  const urgency = ({ severity, tenant }) => 2 * (severity === "critical") + (tenant === null);
  const [{ alerts }, down] = await Promise.all([view.get("alerts"), outages(view.viewer)]);
  // Something can be down before it has an alert, and then all is not well.
  if (!alerts.length && down.length) return down.map((line) => h("p.bad", line));
  return table(ranked(alerts, urgency), [
    text("Severity", "severity", (name) => badge(format.words(name), name === "critical" ? "bad" : "warn")),
    text("What", "text", (words) => prose(withCode(words))),
    text("Since", "since", format.ago),
    extra("Look at", links),
  ]);
}

/** Alerts judge the last hour and leave out busy nodes, so the Fleet page can show trouble that has no alert. */
async function ailingNodes(view) {
  const [{ data }, { alerts }] = await Promise.all([
    view.get("diagnosis", { since: DEFAULT_SINCE }),
    view.get("alerts"),
  ]);
  const alerted = new Set(alerts.filter(({ kind }) => kind === "bad_verdict").map(serverName));
  return table(
    data.filter((row) => verdictGravity(row.verdict) && !alerted.has(serverName(row))),
    [
      serverColumn,
      text("Verdict", "verdict", verdictBadge),
      text("Why", "reason", (reason, { advice }) => prose([reason, " ", withCode(advice ?? "")])),
      extra("Look at", ({ node, model }) => links({ kind: "bad_verdict", node, model })),
    ],
  );
}

const lastDay = (view) => view.get("usage", { since: "24h", by: "outcome", bucket: "hour" });

async function headline(view) {
  const [nodes, usage, due, forecast] = await Promise.all([
    liveNodes(view),
    lastDay(view),
    dueTile(view),
    forecastTile(view, view.month),
  ]);
  return tiles(
    nodesTile(nodes),
    callsTile(usage, "Calls in 24 h"),
    [`Due for ${format.billingMonth(view.month)}`, ...due.slice(1)],
    forecast,
  );
}

async function traffic(view) {
  const series = stackedSeries((await lastDay(view)).data, {
    name: (row) => (hasFailed(row) ? "Failed or refused" : "Served"),
    color: (name) => (name === "Served" ? "var(--series-1)" : "var(--bad)"),
    value: (row) => row.calls,
  });
  const range = { since: Date.now() - DAY_MS, until: Date.now(), bucket: "hour" };
  return barChart(series, { range, value: format.count, whole: true, zooms: false });
}

const largestTenants = async (view) =>
  table(
    (await duesBy(view, "tenant")).filter((row) => row.tenant).slice(0, TENANTS_SHOWN),
    [text("Tenant", "tenant", tenantLink), number("Calls", "calls"), number("Amount due", "amount_due", amountDue)],
    { fixed: true },
  );

export default {
  title: "Overview",
  question: "What needs attention now.",
  panels: () => [
    FIRST_CALL,
    { show: headline },
    {
      title: "Needs attention",
      show: attention,
      empty: ["Nothing needs attention", "No budget is nearly spent, and nothing is down, stuck or unpriced."],
    },
    { title: "Nodes to look at", note: "By the last 7 days", needs: "nodes", hidden: true, show: ailingNodes },
    { title: "Calls", note: "In the last 24 hours", width: 7, show: traffic, empty: ["No calls in 24 hours"] },
    {
      title: "Largest tenants",
      note: "This month so far",
      width: 5,
      show: largestTenants,
      empty: ["Nothing is due yet"],
    },
  ],
};
