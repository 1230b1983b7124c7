// How many cards a workload needs.

import { change, setting } from "../address.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { field, form, keptInAddress } from "../forms.js";
import { badge, tiles } from "../parts.js";

// What the form may put in the address, each with its label, its hint and, for a number, its step.
const FIELDS = {
  agents: ["Agents", "as recorded", 1],
  think_s: ["Pause between calls, s", "0", "any"],
  growth: ["Or traffic times", "1", "any"],
  prompt_tokens: ["Prompt tokens", "as recorded", 1],
  cached_tokens: ["Of those, cached", "0", 1],
  output_tokens: ["Reply tokens", "as recorded", 1],
  first_token_s: ["First token p95, s", "default", "any"],
  gpus: ["Cards in a node", "the node's", 1],
  per_gpu_hour: ["Price per GPU-hour", "the node's", "any"],
  against: ["Against a cloud model", "provider/model"],
};

function sizingForm() {
  const input = ([name, [text, placeholder, step]]) =>
    field(text, h("input", { name, placeholder, value: setting(name), ...(step && { type: "number", min: 0, step }) }));
  const submit = (fields) => change({ ...fields, size: "yes" });
  return keptInAddress(
    form(".controls", submit, Object.entries(FIELDS).map(input), h("button.primary", "Work it out")),
  );
}

const sentences = (selector, lines) =>
  lines.length > 0 &&
  h(
    `ul${selector}`,
    lines.map((line) => h("li", line)),
  );
const joined = (...parts) => parts.filter(Boolean).join("; ");

async function sizing(view) {
  if (!setting("size"))
    return h(
      "p.fine",
      "It simulates the queue with the speeds that were measured, for the chosen node or model, or else the busiest.",
    );
  const [plan] = await view.rows("size", Object.fromEntries(Object.keys(FIELDS).map((name) => [name, setting(name)])));
  const spread = (name, shown) => {
    const [low, high] = [plan[`${name}_low`], plan[`${name}_high`]];
    return low !== high && `${shown(low)} ${high === null ? "or more" : `to ${shown(high)}`}`;
  };
  const rate =
    plan.per_gpu_hour === null ? "give a price per GPU-hour" : `at ${format.money(plan.per_gpu_hour)} a GPU-hour`;
  return [
    h(
      "div.spread",
      h("h3", [plan.model, plan.hardware].filter(Boolean).join(" on ")),
      plan.meets_target ? badge("Meets the target", "good") : badge("Misses the target", "bad"),
    ),
    tiles(
      [
        "Cards",
        format.count(plan.gpus),
        joined(spread("gpus", format.count), `working ${format.percent(plan.gpu_utilization)}`),
      ],
      [
        "Nodes",
        format.count(plan.nodes),
        joined(spread("nodes", format.count), `${format.plural(plan.slots, "slot")} each`),
      ],
      [
        "First token, p95",
        format.duration(plan.first_token_p95_ms),
        `queued ${format.duration(plan.queued_p95_ms)}; target ${format.seconds(plan.target_first_token_s)}`,
      ],
      ["A month", format.money(plan.monthly_cost), joined(rate, spread("monthly_cost", format.money))],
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

export const SIZING = { title: "How many cards?", needs: "size", controls: sizingForm, show: sizing, once: true };
