import { h } from "../../dom.js";
import * as format from "../../format.js";
import { nodeLink } from "../../names.js";
import { extra, number, table, text } from "../../table.js";
import { amount, changeButton, input } from "./dialog.js";

const MAY_SET = "PUT node-costs/{node}";

/** Without `cost`, for a node that has none. */
const costDialog = ({ currency }, cost) => ({
  title: cost ? `Cost of ${cost.node}` : "New node cost",
  action: "Set",
  intro: `Give one of the two costs, in ${currency}.`,
  fields: [
    !cost && input("node", "Node", { required: true }),
    amount("gpus", "GPUs", { value: cost?.gpus, placeholder: "1" }),
    amount("per_gpu_hour", "Per GPU-hour", { value: cost?.per_gpu_hour && +cost.per_gpu_hour }),
    amount("per_month", "Or per month, in all", { value: cost?.per_month && +cost.per_month }),
    input("from", "From, if not now", { type: "date" }),
    input("until", "Until", { type: "date" }),
  ],
  request: ({ node = cost.node, gpus, ...fields }) => [
    "PUT",
    `node-costs/${encodeURIComponent(node)}`,
    { ...fields, gpus: gpus && Number(gpus) },
  ],
  outcome: ({ notes }) => notes.map((note) => h("p", note)),
});

async function show(view) {
  const { data } = await view.get("node-costs", { history: true });
  return table(
    data.filter(({ valid_until }) => !valid_until || Date.parse(valid_until) > Date.now()),
    [
      text("Node", "node", nodeLink),
      number("GPUs", "gpus", format.figure),
      number("Per GPU-hour", "per_gpu_hour", format.money),
      number("Per month", "per_month", format.money),
      text("From", "valid_from", format.minute),
      text("Until", "valid_until", format.minute),
      view.may(MAY_SET) && extra("Change", (cost) => changeButton("Change", () => costDialog(view.viewer, cost))),
    ],
  );
}

export default (view) => ({
  title: "Node costs",
  note: "Those that hold now or later",
  needs: "node-costs",
  controls: () =>
    view.may(MAY_SET) &&
    h(
      "div.controls",
      changeButton("New node cost", () => costDialog(view.viewer), ".primary"),
    ),
  show,
  empty: ["No node has a cost", "To read many from a sheet or a cloud's bill, run `fleetmeter nodes import`."],
});
