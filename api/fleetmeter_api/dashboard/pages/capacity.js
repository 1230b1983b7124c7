import { change, setting } from "../address.js";
import { curveChart } from "../chart.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { BY_SERVER } from "../names.js";
import { badge, facts, field, form, label, named, number, pair, table, text, tiles } from "../parts.js";
import { colorsOf, lineSeries } from "../series.js";
import { CALLS_ELSEWHERE } from "./shared.js";

const TONES = {
  failing: "bad",
  throttled: "bad",
  short_of_kv_cache: "bad",
  slower_than_identical: "bad",
  too_small: "bad",
  oversubscribed: "bad",
  regressed: "bad",
  busy: "warn",
  prefill_bound: "warn",
  healthy: "good",
  not_enough_data: "quiet",
};
const RETRIES_SHOWN = 20;
const NO_LOCAL_CALLS = ["No local calls in this range", "Verdicts come from the calls that your own servers ran."];

// What the sizing form may put in the address, each with its name and its hint.
const SIZING = {
  agents: ["Agents", "as recorded"],
  growth: ["Or traffic times", "1"],
  first_token_s: ["First token p95, s", "default"],
  per_gpu_hour: ["Price per GPU-hour", "the node's"],
};

const verdict = (name) => badge(format.words(name).replace("kv", "KV"), TONES[name]);

async function verdicts(view) {
  const rows = await view.rows("diagnosis");
  const color = colorsOf(BY_SERVER.dimension, rows.map(BY_SERVER.name));
  const finding = (row) =>
    h(
      "article.finding",
      h(
        "div.spread",
        named(color(BY_SERVER.name(row)), h("h3", label(row.node)), h("span.quiet", label(row.model))),
        verdict(row.verdict),
      ),
      facts({
        Decode: format.rate(row.decode_tps),
        Queued: format.duration(row.queued_ms),
        "At once": format.figure(row.concurrency),
      }),
      h("p.quiet", row.reason),
      row.advice && h("p", h("strong", row.advice)),
      row.also.length > 0 && h("p.detail", "Also: ", row.also.map(verdict)),
    );
  return rows.length ? h("div.grid", rows.map(finding)) : null;
}

const againstConcurrency = (column) => async (view) => {
  const points = (await view.rows("diagnosis")).flatMap(({ node, model, curve }) =>
    curve.map((point) => ({ node, model, ...point })),
  );
  const series = lineSeries(points, { ...BY_SERVER, x: (point) => point.concurrency, value: (point) => point[column] });
  return series.length
    ? curveChart(series, {
        label: (at) => `${format.plural(at, "call")} at once`,
        value: format.rate,
        tick: format.figure,
      })
    : null;
};

function cacheUse(row) {
  if (row.cache === "stopped")
    return pair(badge("Stopped reusing", "bad"), `since ${format.minute(row.cache_stopped_since)}`);
  return { reused: badge("Reused", "good"), never: badge("Never reused", "warn") }[row.cache] ?? format.NOT_MEASURED;
}

async function retries(view) {
  const rows = (await view.get("retries", view.period)).data.filter((row) => row.retries && view.admits(row));
  const flaggedFirst = rows.toSorted((a, b) => (b.cache === "stopped") - (a.cache === "stopped"));
  const shown = table(flaggedFirst.slice(0, RETRIES_SHOWN), [
    text("Node and model", (row) => pair(h("strong", label(row.node)), label(row.model))),
    text("Tenant", (row) => label(row.tenant)),
    text("Cache on retry", cacheUse),
    number("Retries", (row) => pair(format.count(row.retries), `${format.percent(row.retry_rate)} of calls`)),
    number("Prompt done again", (row) =>
      pair(
        format.percent(row.reprocessed_share),
        `${format.compact(row.reprocessed_tokens)} tokens${row.estimated ? ", estimated" : ""}`,
      ),
    ),
    number("GPU wasted", (row) =>
      pair(
        format.seconds(row.wasted_gpu_seconds),
        row.wasted_gpu_cost === null ? "" : format.money(row.wasted_gpu_cost),
      ),
    ),
    number("Charges wasted", (row) => format.money(row.wasted_cost)),
    number("Against a first try", (row) =>
      row.retry_cost_ratio === null ? format.NOT_MEASURED : `${row.retry_cost_ratio.toFixed(2)}×`,
    ),
  ]);
  return (
    shown && [
      shown,
      rows.length > RETRIES_SHOWN &&
        h("p.fine", `${rows.length - RETRIES_SHOWN} more have fewer retries. Filter by node or model to see them.`),
    ]
  );
}

function sizingForm() {
  const input = ([name, [text, placeholder]]) =>
    field(
      text,
      h("input", {
        name,
        type: "number",
        min: 0,
        step: name === "agents" ? 1 : "any",
        placeholder,
        value: setting(name),
      }),
    );
  const against = field(
    "Against a cloud model",
    h("input", { name: "against", placeholder: "provider/model", value: setting("against") }),
  );
  return form(
    ".controls",
    (fields) => change({ ...fields, size: "yes" }),
    Object.entries(SIZING).map(input),
    against,
    h("button.primary", "Work it out"),
  );
}

async function sizing(view) {
  if (!setting("size"))
    return h(
      "p.fine",
      "It simulates the queue with the speeds that were measured, for the chosen model or else the busiest.",
    );
  const asked = Object.fromEntries([...Object.keys(SIZING), "against"].map((name) => [name, setting(name)]));
  const [plan] = await view.rows("size", asked);
  const between = (low, high, shown) => (low === high ? "" : `${shown(low)} to ${shown(high)}`);
  const sentences = (selector, lines) =>
    lines.length > 0 &&
    h(
      `ul${selector}`,
      lines.map((line) => h("li", line)),
    );
  return [
    h(
      "div.spread",
      h("h3", [plan.model, plan.hardware && `on ${plan.hardware}`].filter(Boolean).join(" ")),
      plan.meets_target ? badge("Meets the target", "good") : badge("Misses the target", "bad"),
    ),
    tiles(
      ["Nodes", format.count(plan.nodes), between(plan.nodes_low, plan.nodes_high, format.count)],
      [
        "Cards",
        format.count(plan.gpus),
        [between(plan.gpus_low, plan.gpus_high, format.count), `working ${format.percent(plan.gpu_utilization)}`]
          .filter(Boolean)
          .join("; "),
      ],
      ["Slots per node", format.count(plan.slots), `${format.percent(plan.utilization)} in use`],
      [
        "First token, p95",
        format.duration(plan.first_token_p95_ms),
        `queued ${format.duration(plan.queued_p95_ms)}; target ${format.seconds(plan.target_first_token_s)}`,
      ],
      [
        "A month",
        format.money(plan.monthly_cost),
        between(plan.monthly_cost_low, plan.monthly_cost_high, format.money),
      ],
      plan.cloud_model && [
        `On ${plan.cloud_model}`,
        format.money(plan.cloud_monthly_cost),
        `even at ${format.compact(plan.break_even_calls_per_month)} calls a month`,
      ],
    ),
    sentences(".warn", plan.beyond_measured),
    sentences(".fine", plan.assumptions),
  ];
}

export default {
  title: "Capacity",
  question: "Why a node is slow, what retries cost, and how many cards to buy.",
  filters: ["node", "model"],
  panels: ({ viewer }) => [
    CALLS_ELSEWHERE,
    { title: "Verdicts", note: "Worst first", show: verdicts, scrolls: true, empty: NO_LOCAL_CALLS },
    !viewer.tenant && {
      title: "Speed of one call",
      note: "Decode tokens a second, against calls at once",
      width: 6,
      show: againstConcurrency("decode_tps"),
      empty: NO_LOCAL_CALLS,
    },
    !viewer.tenant && {
      title: "Speed of the node",
      note: "Where this stops rising, more slots only add delay",
      width: 6,
      show: againstConcurrency("total_tps"),
      empty: NO_LOCAL_CALLS,
    },
    { title: "Retries", show: retries, empty: ["No retries in this range", "No call repeated an earlier one."] },
    !viewer.tenant && { title: "How many cards?", controls: sizingForm, show: sizing, once: true },
  ],
};
