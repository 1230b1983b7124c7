import { h } from "../../dom.js";
import { budgetColumns, budgets, scopeOf } from "../../panels/budgets.js";
import { extra, table } from "../../table.js";
import { amount, changeButton, choice, input } from "./dialog.js";

const scope = ({ tenant, job, user, key_id, per }) => ({ tenant, job, user, key_id, per });
const notes = (answer) => answer.notes.map((note) => h("p", note));
const limit = ({ currency }, value) => amount("limit", `Limit, ${currency}`, { required: true, value });

const newBudget = (viewer) => ({
  title: "New budget",
  action: "Set",
  intro: "It covers all of a tenant's calls, or those of one of its jobs, users or keys.",
  fields: [
    input("tenant", "Tenant", { required: true }),
    input("job", "Job"),
    input("user", "User"),
    input("key_id", "Key's id"),
    choice("per", "Period", { month: "Each month", day: "Each day", total: "In all" }),
    limit(viewer),
  ],
  request: (fields) => ["PUT", "budgets", fields],
  outcome: notes,
});

function actions(budget, viewer) {
  const title = `${budget.tenant}: ${scopeOf(budget)}`;
  const request = (method) => (fields) => [method, "budgets", { ...scope(budget), ...fields }];
  return h(
    "span.actions",
    changeButton("Change", () => ({
      title,
      fields: [limit(viewer, +budget.limit)],
      request: request("PUT"),
      outcome: notes,
    })),
    changeButton("Remove", () => ({
      title,
      intro: "These calls will no longer have this limit.",
      request: request("DELETE"),
    })),
  );
}

export default (view) => ({
  title: "Budgets",
  needs: "budgets",
  controls: () =>
    view.may("PUT budgets") &&
    h(
      "div.controls",
      changeButton("New budget", () => newBudget(view.viewer), ".primary"),
    ),
  show: async (view) =>
    table(await budgets(view), [
      ...budgetColumns({ withTenant: true }),
      view.may("PUT budgets") && extra("Change", (budget) => actions(budget, view.viewer)),
    ]),
  empty: ["No budgets"],
});
