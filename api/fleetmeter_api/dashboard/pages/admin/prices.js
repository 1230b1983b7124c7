import { h } from "../../dom.js";
import * as format from "../../format.js";
import { modelName } from "../../names.js";
import { label, pair } from "../../parts.js";
import { extra, number, table, text } from "../../table.js";
import { amount, changeButton, input } from "./dialog.js";

const RATES = {
  per_million_input: "Input per M",
  per_million_cached: "Cached per M",
  per_million_cache_write: "Cache write per M",
  per_million_output: "Output per M",
  per_second: "Per second",
};
// What tells one of a model's prices from another.
const SCOPE = ["tenant", "node", "service_tier", "region", "hours", "above_input_tokens"];

/** A rate in full, without the zeros that the API pads it with. */
const exact = (rate) => rate?.replace(/(\.\d*?)0+$/, "$1").replace(/\.$/, "");
const scopeOf = (price) =>
  SCOPE.filter((name) => price[name])
    .map((name) => `${format.words(name)} ${price[name]}`)
    .join(", ");

function effectOf({ effect }) {
  const { repriced_calls: repriced, earlier_calls: earlier, cost_change, notes } = effect;
  return [
    repriced > 0 &&
      `${format.plural(repriced, "stored call")} got this price. Charges changed by ${format.moneyChange(cost_change)}.`,
    earlier > 0 &&
      `It holds from now on. To reach the ${format.plural(earlier, "earlier call")} too, set it from ${format.date(effect.first_day)}.`,
    ...notes,
  ]
    .filter(Boolean)
    .map((line) => h("p", line));
}

/** Without `price`, for a new one. A rate that is emptied is removed. */
function priceDialog(viewer, price) {
  const request = (fields) => {
    const isRate = ([name]) => name in RATES;
    const emptied = Object.keys(RATES)
      .filter((name) => price?.[name])
      .map((name) => [name, null]);
    const rates = Object.fromEntries([...emptied, ...Object.entries(fields).filter(isRate)]);
    const kept = ["provider", "model", "currency", ...SCOPE].map((name) => [name, price?.[name] ?? undefined]);
    const others = Object.entries(fields).filter((entry) => !isRate(entry));
    return ["POST", "prices", { ...Object.fromEntries([...kept, ...others]), rates }];
  };
  return {
    title: price ? `Price of ${modelName(price)}` : "New price",
    action: "Set",
    intro: `Rates are in ${price?.currency ?? viewer.currency}, for a million tokens or for a second of a call.`,
    fields: [
      !price && [
        input("provider", "Provider", { required: true, value: "local" }),
        input("model", "Model", { required: true }),
        input("tenant", "Only for the tenant"),
      ],
      Object.entries(RATES).map(([name, text]) => amount(name, text, { value: exact(price?.[name]) })),
      input("from", "From, if not now", { type: "date" }),
    ],
    request,
    outcome: effectOf,
  };
}

async function show(view) {
  const { data } = await view.get("prices");
  const rows = data.filter(({ valid_until }) => !valid_until || Date.parse(valid_until) > Date.now());
  return table(rows, [
    text("Model", modelName, (name, price) => pair(label(name), scopeOf(price) && label(scopeOf(price)))),
    ...Object.entries(RATES).map(([name, head]) => number(head, name, (rate) => exact(rate) ?? format.NOT_MEASURED)),
    text("Currency", (price) => price.currency ?? view.viewer.currency),
    text("From", "valid_from", format.minute),
    view.may("POST prices") &&
      extra("Change", (price) => changeButton("Change", () => priceDialog(view.viewer, price))),
  ]);
}

export default (view) => ({
  title: "Prices",
  note: "Those that hold now or later",
  needs: "prices",
  controls: () =>
    view.may("POST prices") &&
    h(
      "div.controls",
      changeButton("New price", () => priceDialog(view.viewer), ".primary"),
    ),
  show,
  empty: ["No prices", "To take a provider's list prices, run `fleetmeter prices adopt`."],
});
