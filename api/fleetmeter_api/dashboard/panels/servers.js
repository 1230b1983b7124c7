// How nodes and their models are doing, for the pages that show them.

import { barChart, lineChart } from "../charts/kinds.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { nodeLink, serverName } from "../names.js";
import { badge, facts, gauge, label, named, pair, withCode } from "../parts.js";
import { coarsened } from "../range.js";
import { lineSeries, palette, ranked, stackedSeries } from "../series.js";
import { text } from "../table.js";

const BY = "node,provider,model";
const NOT_MEASURED = ["Not measured in this range"];
const VERDICT_TONES = { busy: "warn", prefill_bound: "warn", healthy: "good", not_enough_data: "quiet" };
const GRAVITY = { bad: 2, warn: 1 };

const verdictTone = (name) => VERDICT_TONES[name] ?? "bad";
export const verdictBadge = (name) => badge(format.words(name), verdictTone(name));
export const verdictGravity = (name) => (name ? (GRAVITY[verdictTone(name)] ?? 0) : 0);

export const serverColumn = text("Node and model", serverName, (_, row) =>
  pair(h("strong", label(row.node)), label(row.model)),
);

/** The nodes that the proxies report now. A tenant's key gets none. */
export async function liveNodes(view) {
  const { model } = view.filters;
  const nodes = view.may("nodes") ? (await view.get("nodes")).data : [];
  return nodes.filter((node) => view.admits(node) && (!model || !node.models.length || node.models.includes(model)));
}

export const serverTrouble = ({ state, out_of_money }) =>
  out_of_money ? "out of money" : { down: "down", resting: "failing" }[state];

/** A node's state now, in words and as a tone. */
export function condition(node) {
  if (!node) return { text: "Not reporting", tone: "quiet" };
  if (!node.alive) return { text: `Silent, last seen ${format.ago(node.last_seen_at)}`, tone: "bad" };
  const troubles = node.servers.filter(serverTrouble).map((server) => `${server.upstream} is ${serverTrouble(server)}`);
  return troubles.length ? { text: troubles.join(", "), tone: "bad" } : { text: "Up", tone: "good" };
}

export function slotGauge({ slots, slots_in_use }) {
  if (!slots) return slots === null ? h("span.quiet", `${slots_in_use}, remote`) : format.NOT_MEASURED;
  return gauge(
    slots_in_use / slots,
    slots_in_use >= slots ? "var(--series-3)" : "var(--accent)",
    `${slots_in_use} of ${slots}`,
  );
}

const diagnoses = (view) =>
  view.optional("diagnosis", { ...view.period, node: view.filters.node, model: view.filters.model });

/** Each node and model with its speeds, its `live` node and its verdict. Those in trouble come first, then the busiest. */
export async function servers(view) {
  const [speeds, nodes, findings] = await Promise.all([
    view.rows("speed", { by: BY }),
    liveNodes(view),
    diagnoses(view),
  ]);
  const live = new Map(nodes.map((node) => [node.node, node]));
  const verdicts = new Map(findings.map((row) => [serverName(row), row.verdict]));
  const used = new Set(speeds.map((row) => row.node));
  const unused = nodes
    .filter(({ node }) => !used.has(node))
    .map(({ node, models }) => ({ node, model: models.join(", "), calls: 0 }));
  const rows = [...speeds, ...unused].map((row) => ({
    ...row,
    live: live.get(row.node),
    verdict: verdicts.get(serverName(row)),
  }));
  const gravity = (row) => (condition(row.live).tone === "bad" ? 3 : verdictGravity(row.verdict));
  const ordered = ranked(
    ranked(rows, (row) => row.calls),
    gravity,
  );
  return { rows: ordered, color: palette("server", ordered.filter((row) => row.calls).map(serverName)) };
}

export const finding = (row, color) =>
  h(
    "article.finding",
    h(
      "div.spread",
      named(color(serverName(row)), h("h3", nodeLink(row.node)), h("span.quiet", label(row.model))),
      verdictBadge(row.verdict),
    ),
    facts({
      Decode: format.rate(row.decode_tps),
      Queued: format.duration(row.queued_ms),
      "At once": format.figure(row.concurrency),
    }),
    h("p.quiet", row.reason),
    row.advice && h("p", h("strong", withCode(row.advice))),
    row.also.length > 0 && h("p.detail", "Also: ", row.also.map(verdictBadge)),
  );

/** A report for each server and bucket. A large fleet gets coarser buckets, or each refresh would take megabytes. */
async function overTime(view, route, parameters) {
  const { rows, color } = await servers(view);
  const range = coarsened(view.range, rows.length);
  return { range, color, rows: await view.rows(route, { ...parameters, bucket: range.bucket }) };
}

async function slotsOverTime(view) {
  const { range, rows, color } = await overTime(view, "occupancy");
  const series = stackedSeries(rows, { name: serverName, color, value: (row) => row.slots_in_use });
  return barChart(series, { range, value: format.figure });
}

const speedOverTime = (column, figures) => async (view) => {
  const { range, rows, color } = await overTime(view, "speed", { by: BY });
  return lineChart(lineSeries(rows, { name: serverName, color, value: (row) => row[column] }), { range, ...figures });
};

export const SPEED_CHARTS = [
  ["Slots in use", "Mean calls at once", 6, slotsOverTime],
  [
    "Decode speed",
    "Median tokens a second, for one call",
    6,
    speedOverTime("decode_tps_p50", { value: format.rate, tick: format.figure }),
  ],
  ["Queued", "p95", 4, speedOverTime("queued_ms_p95", { value: format.duration, bare: true })],
  [
    "First token",
    "p95, of streamed calls",
    4,
    speedOverTime("first_token_ms_p95", { value: format.duration, bare: true }),
  ],
  [
    "Prompt speed",
    "Median tokens a second",
    4,
    speedOverTime("prompt_tps_p50", { value: format.rate, tick: format.compact, bare: true }),
  ],
].map(([title, note, width, show]) => ({ title, note, width, show, empty: NOT_MEASURED }));
