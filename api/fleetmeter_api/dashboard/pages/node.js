import { pageAddress } from "../address.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { tenantLink } from "../names.js";
import { CALLS_ELSEWHERE } from "../panels/calls.js";
import { nodeCosts, nodeShares } from "../panels/hardware.js";
import { condition, finding, liveNodes, servers, serverTrouble, slotGauge, SPEED_CHARTS } from "../panels/servers.js";
import { badge, facts, label, pair, tiles } from "../parts.js";
import { share, sum } from "../series.js";
import { number, table, text } from "../table.js";
import { callsTile } from "./fleet.js";

const unit = (name) => (value) => (value == null ? format.NOT_MEASURED : `${format.figure(value)} ${name}`);

async function headline(view) {
  const [[node], usage, cards] = await Promise.all([
    liveNodes(view),
    view.report("usage", { by: "outcome" }),
    view.rows("gpus"),
  ]);
  const { text, tone } = condition(node);
  const kwh = cards.some((card) => card.kwh !== null) ? sum(cards, (card) => card.kwh) : null;
  const tokens = usage.total.input_tokens + usage.total.output_tokens;
  const [name, count, failed] = callsTile(usage);
  return tiles(
    ["Now", h(`span.${tone}`, tone === "bad" ? "In trouble" : text), tone === "bad" ? text : node?.models.join(", ")],
    node?.alive && ["Running now", format.count(node.slots_in_use), `${node.queue_depth} waiting`],
    [name, h("a", { href: pageAddress("calls", { tenant: null, model: null }) }, count), failed],
    [
      "Energy",
      unit("kWh")(kwh),
      kwh === null ? "no card was sampled" : tokens > 0 && `${unit("Wh")((1e9 * kwh) / tokens)} per million tokens`,
    ],
  );
}

async function verdicts(view) {
  const [rows, { color }] = await Promise.all([view.rows("diagnosis"), servers(view)]);
  return rows.length
    ? h(
        "div.grid",
        rows.map((row) => finding(row, color)),
      )
    : null;
}

const serverTable = async (view) =>
  table((await liveNodes(view))[0]?.servers ?? [], [
    text("Upstream", "upstream"),
    text("Kind", "kind"),
    text(
      "State",
      (server) => serverTrouble(server) ?? server.state,
      (state, server) => badge(format.words(state), serverTrouble(server) ? "bad" : "good"),
    ),
    { ...number("Slots in use", "slots_in_use", (_, server) => slotGauge(server)), selector: ".level" },
  ]);

const cardTable = async (view) =>
  table(await view.rows("gpus"), [
    text("Card", "gpu", (gpu, card) => pair(label(card.hardware ?? "GPU"), label(gpu))),
    number("Working", "utilization", format.percent),
    number(
      "Memory",
      "memory_used_bytes",
      (used, card) => `${format.bytes(used)} of ${format.bytes(card.memory_total_bytes)}`,
    ),
    number("Power", "power_watts", unit("W")),
    number("Energy", "kwh", unit("kWh")),
    number("Hottest", "temperature_celsius_max", unit("°C")),
    text("Held back by", "throttle_reasons", (reasons) => (reasons ? badge(format.words(reasons), "warn") : "nothing")),
    text("Last sample", "last_sampled_at", format.ago),
  ]);

async function users(view) {
  const [[node], rows] = await Promise.all([nodeCosts(view), nodeShares(view)]);
  if (!node && !rows.length) return null;
  const bill =
    node &&
    facts({
      "Per GPU-hour": format.money(share(node.cost, node.hours)),
      "GPU-hours": format.figure(node.hours),
      Total: format.money(node.cost),
      Idle: format.money(node.idle_cost),
      "In use": format.percent(node.utilization),
    });
  return [
    bill ?? h("p.fine", "This node has no cost in that month."),
    table(rows, [
      text("Tenant", "tenant", tenantLink),
      number("Calls", "calls"),
      number("GPU time", "gpu_seconds", format.seconds),
      number("GPU cost", (row) => (node ? row.allocated_gpu_cost : null), format.money),
      number("Share of the node", (row) => share(row.allocated_gpu_cost, node?.cost), format.percent),
    ]),
  ];
}

export default {
  title: "Node",
  question: "How this node is doing, and who uses it.",
  about: "node",
  under: "fleet",
  needs: "nodes",
  filters: ["node"],
  byRange: true,
  byMonth: true,
  panels: ({ month }) => [
    CALLS_ELSEWHERE,
    { show: headline },
    { title: "Verdict", width: 6, show: verdicts, empty: ["No local calls in this range"] },
    { title: "Servers", note: "Now", width: 6, show: serverTable, empty: ["No proxy reports this node's servers"] },
    {
      title: "GPUs",
      note: "Over the range",
      show: cardTable,
      empty: [
        "No card was sampled in this range",
        "A proxy samples the NVIDIA cards of its own machine, or a DCGM exporter.",
      ],
    },
    { title: "Who used it", note: `In ${format.billingMonth(month)}`, show: users, empty: ["Nobody, in that month"] },
    ...SPEED_CHARTS,
  ],
};
