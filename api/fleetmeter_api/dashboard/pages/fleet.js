import { h } from "../dom.js";
import * as format from "../format.js";
import { modelName, nodeLink, serverName } from "../names.js";
import { CALLS_ELSEWHERE, FIRST_CALL, NO_CALLS } from "../panels/calls.js";
import { condition, liveNodes, servers, slotGauge, SPEED_CHARTS, verdictBadge } from "../panels/servers.js";
import { badge, label, named, pair, tiles } from "../parts.js";
import { share, sum } from "../series.js";
import { number, table, text } from "../table.js";

export const hasFailed = ({ outcome }) => outcome !== "ok" && outcome !== "cancelled";

/** `usage` is by outcome. */
export function callsTile({ data, total }, name = "Calls") {
  const failed = sum(data.filter(hasFailed), (row) => row.calls);
  return [name, format.count(total.calls), total.calls ? `${format.percent(failed / total.calls)} failed` : ""];
}

export function nodesTile(nodes) {
  const troubled = nodes.filter((node) => condition(node).tone === "bad");
  const silent = troubled.filter((node) => !node.alive).length;
  const troubles = [
    silent && `${silent} silent`,
    troubled.length > silent && `${troubled.length - silent} with a server in trouble`,
  ];
  const detail = troubled.length ? h("span.bad", troubles.filter(Boolean).join(", ")) : "all reporting";
  return nodes.length && ["Nodes up", `${nodes.length - troubled.length} of ${nodes.length}`, detail];
}

async function headline(view) {
  const [usage, nodes] = await Promise.all([view.report("usage", { by: "outcome" }), liveNodes(view)]);
  const { calls, input_tokens, cached_tokens, output_tokens } = usage.total;
  const now = (field) => format.count(sum(nodes, (node) => node[field]));
  return tiles(
    nodesTile(nodes),
    nodes.length && ["Running now", now("slots_in_use"), `${now("queue_depth")} waiting`],
    callsTile(usage),
    [
      "Input tokens",
      format.compact(input_tokens),
      input_tokens ? `${format.percent(cached_tokens / input_tokens)} cached` : "",
    ],
    [
      "Output tokens",
      format.compact(output_tokens),
      calls ? `${format.count(share(output_tokens, calls))} a call` : "",
    ],
  );
}

async function serverTable(view) {
  const { rows, color } = await servers(view);
  const isLive = rows.some((row) => row.live);
  const name = (_, row) =>
    pair(
      named(color(serverName(row)), view.may("nodes") ? nodeLink(row.node) : label(row.node)),
      label(modelName(row)),
    );
  const wait = (head, figure) =>
    number(head, `${figure}_p50`, (median, row) =>
      pair(format.duration(median), median != null && `p95 ${format.duration(row[`${figure}_p95`])}`),
    );
  const ifAlive =
    (field) =>
    ({ live }) =>
      live?.alive ? live[field] : null;
  return table(rows, [
    text("Node and model", serverName, name),
    isLive &&
      text(
        "Now",
        (row) => condition(row.live).text,
        (words, row) => badge(words, condition(row.live).tone),
      ),
    view.may("diagnosis") &&
      text("Verdict", "verdict", (verdict) => (verdict ? verdictBadge(verdict) : format.NOT_MEASURED)),
    isLive && {
      ...number("Slots in use", ifAlive("slots_in_use"), (used, row) =>
        used === null ? format.NOT_MEASURED : slotGauge(row.live),
      ),
      selector: ".level",
    },
    isLive && number("Waiting", ifAlive("queue_depth")),
    number("Calls", "calls"),
    wait("Queued", "queued_ms"),
    wait("First token", "first_token_ms"),
    number("Prompt", "prompt_tps_p50", format.rate),
    number("Decode", "decode_tps_p50", format.rate),
  ]);
}

export default {
  title: "Fleet",
  question: "How fast each node and model is, and how busy.",
  filters: ["tenant", "node", "model"],
  byRange: true,
  panels: () => [
    FIRST_CALL,
    CALLS_ELSEWHERE,
    { show: headline },
    // The table does without verdicts if they fail, so this says that they did.
    { needs: "diagnosis", hidden: true, show: (view) => view.report("diagnosis", { tenant: null }).then(() => null) },
    {
      title: "Nodes and models",
      note: "Those in trouble come first. Slots and waiting are the node's, now. Speeds are medians over the range",
      show: serverTable,
      empty: NO_CALLS,
    },
    ...SPEED_CHARTS,
  ],
};
