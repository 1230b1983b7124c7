// What the nodes cost in a month, and each tenant's share of that.

import { h } from "../dom.js";
import * as format from "../format.js";
import { nodeLink, tenantLink } from "../names.js";
import { meter, named } from "../parts.js";
import { monthPeriod } from "../range.js";
import { ranked, share } from "../series.js";
import { extra, number, table, text } from "../table.js";
import { tenantColors } from "./charges.js";

const TENANTS_NAMED_MAX = 3;

export const NO_NODE_COST = [
  "No node has a cost in this month",
  "An admin sets one under Admin, or with `fleetmeter node`.",
];

/** Whole nodes, since a tenant or a model has no idle time of its own. */
export async function nodeCosts(view) {
  const { data } = await view.money("gpu-cost", { ...monthPeriod(view.month), by: "node", node: view.filters.node });
  const withHours = (row) => ({ ...row, hours: (row.gpu_seconds + row.idle_gpu_seconds) / 3600 });
  return ranked(data.map(withHours), (row) => +row.cost);
}

/** The statement's GPU cost for each node and tenant, the largest first. */
export async function nodeShares(view) {
  const { data } = await view.statement("node,tenant");
  return ranked(
    data.filter((row) => row.node !== null && row.tenant !== null),
    (row) => +row.allocated_gpu_cost,
  );
}

async function nodeTable(view) {
  const [nodes, shares, color] = await Promise.all([nodeCosts(view), nodeShares(view), tenantColors(view)]);
  const sharesOf = Map.groupBy(shares, (row) => row.node);
  const users = ({ node, cost }) => {
    const rows = sharesOf.get(node) ?? [];
    const more = rows.length - TENANTS_NAMED_MAX;
    const entry = (row) => named(color(row.tenant), tenantLink(row.tenant), format.money(row.allocated_gpu_cost));
    return [
      meter(...rows.map((row) => ({ share: share(row.allocated_gpu_cost, cost), color: color(row.tenant) }))),
      h(
        "div.legend",
        rows.slice(0, TENANTS_NAMED_MAX).map(entry),
        more > 0 && h("span", `and ${format.count(more)} more`),
      ),
    ];
  };
  return table(nodes, [
    text("Node", "node", nodeLink),
    number("Per GPU-hour", (row) => share(row.cost, row.hours), format.money),
    number("GPU-hours", "hours", format.figure),
    number("Total", "cost", format.money),
    number("Idle", "idle_cost", format.money),
    number("In use", "utilization", format.percent),
    number("Per M tokens", "cost_per_million_tokens", format.money),
    extra("Tenants' shares", users, ".bar"),
  ]);
}

export const NODE_COSTS = {
  title: "Nodes",
  note: "What each one cost, and who used it",
  needs: "gpu-cost",
  show: nodeTable,
  empty: NO_NODE_COST,
};
