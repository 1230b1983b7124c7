import { pageAddress } from "../address.js";
import { barChart, lineChart } from "../chart.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { BY_SERVER, modelName } from "../names.js";
import { badge, label, meter, named, number, pair, table, text, tiles } from "../parts.js";
import { coarsened } from "../range.js";
import { colorsOf, lineSeries, stackedSeries, sum } from "../series.js";
import { doWithout } from "../view.js";
import { CALLS_ELSEWHERE, costOf, NO_CALLS, share } from "./shared.js";

const SERVERS = "node,provider,model";
const NOT_MEASURED = ["Not measured in this range"];

/** The nodes that the proxies report now, or nothing for a key that may not see them. */
async function liveNodes(view) {
  const answer = await view.get("nodes").catch(doWithout);
  return answer?.data.filter(
    (node) => view.admits(node) && (!view.filters.model || node.models.includes(view.filters.model)),
  );
}

async function headline(view) {
  const [{ data, total }, nodes] = await Promise.all([view.report("usage", { by: "outcome" }), liveNodes(view)]);
  const alive = nodes?.filter((node) => node.alive);
  const failed = sum(
    data.filter(({ outcome }) => !["ok", "cancelled"].includes(outcome)),
    (row) => row.calls,
  );
  const now = (field) => format.count(sum(alive, (node) => node[field]));
  return tiles(
    nodes?.length && [
      "Nodes alive",
      `${alive.length} of ${nodes.length}`,
      alive.length < nodes.length ? h("span.bad", `${nodes.length - alive.length} silent`) : "all reporting",
    ],
    nodes?.length && ["Running now", now("slots_in_use"), `${now("queue_depth")} waiting`],
    ["Calls", format.count(total.calls), total.calls ? `${format.percent(failed / total.calls)} failed` : ""],
    [
      "Input tokens",
      format.compact(total.input_tokens),
      total.input_tokens ? `${format.percent(share(total.cached_tokens, total.input_tokens))} cached` : "",
    ],
    [
      "Output tokens",
      format.compact(total.output_tokens),
      total.calls ? `${format.count(share(total.output_tokens, total.calls))} a call` : "",
    ],
    [
      "Spend",
      costOf(total),
      total.unpriced_calls
        ? `leaves out ${format.plural(total.unpriced_calls, "unpriced call")}`
        : "charged to tenants",
    ],
  );
}

async function servers(view) {
  const [speeds, nodes] = await Promise.all([view.rows("speed", { by: SERVERS }), liveNodes(view)]);
  const live = new Map(nodes?.map((node) => [node.node, node]));
  const unused = (nodes ?? []).filter(({ node }) => !speeds.some((row) => row.node === node));
  const rows = [
    ...speeds.toSorted((a, b) => b.calls - a.calls),
    ...unused.map(({ node, models }) => ({ node, model: models.join(", "), calls: 0 })),
  ];
  const color = colorsOf(BY_SERVER.dimension, rows.filter((row) => row.calls).map(BY_SERVER.name));
  const median = (figure, shown) => (row) => shown(row[`${figure}_p50`]);
  const spread = (figure) => (row) =>
    pair(
      format.duration(row[`${figure}_p50`]),
      row[`${figure}_count`] ? `p95 ${format.duration(row[`${figure}_p95`])}` : "",
    );
  return table(rows, [
    text("Node and model", (row) =>
      pair(
        named(
          color(BY_SERVER.name(row)),
          label(row.node, pageAddress("calls", { node: row.node, model: row.calls && row.model })),
        ),
        label(modelName(row)),
      ),
    ),
    live.size && text("Last sign of life", (row) => signOfLife(live.get(row.node))),
    live.size && text("Slots in use", (row) => slots(live.get(row.node))),
    live.size &&
      number("Waiting", (row) =>
        live.get(row.node)?.alive ? format.count(live.get(row.node).queue_depth) : format.NOT_MEASURED,
      ),
    number("Calls", (row) => format.count(row.calls)),
    number("Queued", spread("queued_ms")),
    number("First token", spread("first_token_ms")),
    number("Prompt", median("prompt_tps", format.rate)),
    number("Decode", median("decode_tps", format.rate)),
  ]);
}

function signOfLife(node) {
  if (!node) return badge("not reporting", "quiet");
  const troubled = node.servers.filter(({ state }) => state === "resting" || state === "down");
  if (troubled.length) return badge(troubled.map(({ upstream, state }) => `${upstream} is ${state}`).join(", "), "bad");
  return badge(format.ago(node.last_seen_at), node.alive ? "good" : "bad");
}

function slots(node) {
  if (!node?.alive) return format.NOT_MEASURED;
  if (node.slots === null) return h("span.quiet", "remote");
  const full = node.slots_in_use >= node.slots;
  return h(
    "span.gauge",
    meter({ share: node.slots_in_use / node.slots, color: full ? "var(--series-3)" : "var(--accent)" }),
    `${node.slots_in_use} of ${node.slots}`,
  );
}

/** A report for each server and bucket. A large fleet gets coarser buckets, or each refresh would take megabytes. */
async function overTime(view, route) {
  const range = coarsened(view.range, (await view.rows("speed", { by: SERVERS })).length);
  return { range, rows: await view.rows(route, { by: SERVERS, bucket: range.bucket }) };
}

const speedOverTime = (column, figures) => async (view) => {
  const { range, rows } = await overTime(view, "speed");
  return lineChart(lineSeries(rows, { ...BY_SERVER, value: (row) => row[column] }), { range, ...figures });
};

async function slotsOverTime(view) {
  const { range, rows } = await overTime(view, "usage");
  const { since, until, bucket } = range;
  // The first and the last bucket are only partly in the range.
  const secondsIn = (start) => (Math.min(d3.time[bucket].offset(start, 1), until) - Math.max(start, since)) / 1000;
  const value = (row) => row.seconds / Math.max(secondsIn(new Date(row.bucket)), 60);
  return barChart(stackedSeries(rows, { ...BY_SERVER, value, weight: (row) => row.calls }), {
    range,
    value: format.figure,
  });
}

export default {
  title: "Fleet",
  question: "How fast each node and model is, and how busy.",
  filters: ["tenant", "node", "model"],
  panels: () => [
    CALLS_ELSEWHERE,
    { show: headline },
    {
      title: "Nodes and models",
      note: "Slots and waiting are the node's, now. Speeds are medians over the range.",
      show: servers,
      scrolls: true,
      empty: NO_CALLS,
    },
    {
      title: "Slots in use",
      note: "Mean calls at once",
      width: 6,
      show: slotsOverTime,
      empty: NOT_MEASURED,
    },
    {
      title: "Decode speed",
      note: "Median tokens a second, for one call",
      width: 6,
      show: speedOverTime("decode_tps_p50", { value: format.rate, tick: format.figure }),
      empty: NOT_MEASURED,
    },
    {
      title: "Queued",
      note: "p95",
      width: 4,
      show: speedOverTime("queued_ms_p95", { value: format.duration, bare: true }),
      empty: NOT_MEASURED,
    },
    {
      title: "First token",
      note: "p95, of streamed calls",
      width: 4,
      show: speedOverTime("first_token_ms_p95", { value: format.duration, bare: true }),
      empty: NOT_MEASURED,
    },
    {
      title: "Prompt speed",
      note: "Median tokens a second",
      width: 4,
      show: speedOverTime("prompt_tps_p50", { value: format.rate, tick: format.compact, bare: true }),
      empty: NOT_MEASURED,
    },
  ],
};
