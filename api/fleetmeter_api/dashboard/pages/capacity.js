import { curveChart } from "../charts/kinds.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { nodeLink, serverName } from "../names.js";
import { CALLS_ELSEWHERE } from "../panels/calls.js";
import { finding, serverColumn, servers, verdictBadge, verdictGravity } from "../panels/servers.js";
import { SIZING } from "../panels/sizing.js";
import { badge, pair } from "../parts.js";
import { lineSeries, ranked } from "../series.js";
import { number, table, text } from "../table.js";

const CARDS_MAX = 8;
const NO_LOCAL_CALLS = ["No local calls in this range", "Verdicts come from the calls that your own servers ran."];

/** The worst have a card each. A larger fleet also gets a table of all. */
async function verdicts(view) {
  const [rows, { color }] = await Promise.all([view.rows("diagnosis"), servers(view)]);
  if (!rows.length) return null;
  const isLarge = rows.length > CARDS_MAX;
  const worst = isLarge ? rows.filter((row) => verdictGravity(row.verdict)).slice(0, CARDS_MAX) : rows;
  const all =
    isLarge &&
    table(rows, [
      text("Node", "node", nodeLink),
      text("Model", "model"),
      text("Verdict", "verdict", verdictBadge),
      number("Decode", "decode_tps", format.rate),
      number("Queued", "queued_ms", format.duration),
      number("At once", "concurrency", format.figure),
    ]);
  return [
    worst.length > 0 &&
      h(
        "div.grid",
        worst.map((row) => finding(row, color)),
      ),
    all,
  ];
}

const againstConcurrency = (column) => async (view) => {
  const [rows, { color }] = await Promise.all([view.rows("diagnosis"), servers(view)]);
  const points = rows.flatMap(({ node, model, curve }) => curve.map((point) => ({ node, model, ...point })));
  const series = lineSeries(points, {
    name: serverName,
    color,
    x: (point) => point.concurrency,
    value: (point) => point[column],
  });
  const label = (at) => `${format.plural(at, "call")} at once`;
  return series.length ? curveChart(series, { label, value: format.rate, tick: format.figure }) : null;
};

function cacheUse(cache, row) {
  if (cache === "stopped")
    return pair(badge("Stopped reusing", "bad"), `since ${format.minute(row.cache_stopped_since)}`);
  return { reused: badge("Reused", "good"), never: badge("Never reused", "warn") }[cache] ?? format.NOT_MEASURED;
}

async function retries(view) {
  const rows = (await view.rows("retries")).filter((row) => row.retries);
  return table(
    ranked(rows, (row) => row.cache === "stopped"),
    [
      serverColumn,
      text("Tenant", "tenant"),
      text("Cache on retry", "cache", cacheUse),
      number("Retries", "retries", (count, row) =>
        pair(format.count(count), `${format.percent(row.retry_rate)} of calls`),
      ),
      number("Prompt done again", "reprocessed_share", (share, row) =>
        pair(
          format.percent(share),
          `${format.compact(row.reprocessed_tokens)} tokens${row.estimated ? ", estimated" : ""}`,
        ),
      ),
      number("GPU wasted", "wasted_gpu_seconds", (seconds, { wasted_gpu_cost: cost }) =>
        pair(format.seconds(seconds), cost && format.money(cost)),
      ),
      number("Charges wasted", "wasted_cost", format.money),
      number("Against a first try", "retry_cost_ratio", (ratio) =>
        ratio === null ? format.NOT_MEASURED : `${ratio.toFixed(2)}×`,
      ),
    ],
  );
}

const OF_THE_FLEET = { needs: "diagnosis", empty: NO_LOCAL_CALLS };

export default {
  title: "Capacity",
  question: "Why a node is slow, what retries cost, and how many cards to buy.",
  filters: ["node", "model"],
  byRange: true,
  panels: () => [
    CALLS_ELSEWHERE,
    { title: "Verdicts", note: "Worst first", show: verdicts, ...OF_THE_FLEET },
    {
      title: "Speed of one call",
      note: "Decode tokens a second, against calls at once",
      width: 6,
      show: againstConcurrency("decode_tps"),
      ...OF_THE_FLEET,
    },
    {
      title: "Speed of the node",
      note: "Where this stops rising, more slots only add delay",
      width: 6,
      show: againstConcurrency("total_tps"),
      ...OF_THE_FLEET,
    },
    { title: "Retries", show: retries, empty: ["No retries in this range", "No call repeated an earlier one."] },
    SIZING,
  ],
};
