import { pageAddress } from "../../address.js";
import { send } from "../../api.js";
import { monthAfter, monthOf } from "../../calendar.js";
import { h } from "../../dom.js";
import * as format from "../../format.js";
import { problemLine } from "../../forms.js";
import { badge, pair, withCode } from "../../parts.js";
import { extra, number, table, text } from "../../table.js";
import { openDialog } from "./dialog.js";

const MONTHS_MAX = 12;
const DOUBTS_SHOWN = 10;

/** A dry run comes first, so that the dialog can say what would be frozen. */
async function askToClose(month) {
  const { statement, doubts } = await send("POST", "closings", { month, dry_run: true });
  const more = doubts.length - DOUBTS_SHOWN;
  const listed = [...doubts.slice(0, DOUBTS_SHOWN).map(({ text }) => withCode(text)), more > 0 && `And ${more} more.`];
  openDialog({
    title: `Close ${format.billingMonth(month)}`,
    action: "Close the month",
    intro: [
      h(
        "p",
        `This freezes its statement at ${format.money(statement.total?.amount_due ?? 0)}, for good. What changes later becomes a correction in the next open month.`,
      ),
      doubts.length > 0 &&
        h(
          "ul.warn",
          listed.filter(Boolean).map((doubt) => h("li", doubt)),
        ),
    ],
    fields: [
      doubts.length > 0 &&
        h("label.check", h("input", { name: "force", type: "checkbox", required: true }), "Close it all the same"),
    ],
    request: ({ force, reason }) => ["POST", "closings", { month, force: Boolean(force), reason }],
  });
}

async function show(view, problem) {
  const present = monthOf(Date.now());
  const [oldest] = (await view.get("calls", { sort: "oldest", limit: 1 })).data;
  const recent = Array.from({ length: MONTHS_MAX }, (_, back) => monthAfter(present, -back));
  const statements = [];
  // One at a time, since the API runs only a few reports at once.
  for (const month of recent.filter((month) => oldest && month >= monthOf(Date.parse(oldest.ended_at))))
    statements.push(await view.money("statement", { month, by: "" }));
  const close = ({ month, closed }) => {
    const onclick = () => askToClose(month).then(() => problem.report(null), problem.report);
    return !closed && month !== present && h("button", { type: "button", onclick }, "Close");
  };
  return table(statements, [
    text("Month", "month", (month) =>
      h(
        "a.link",
        { href: pageAddress("cost", { month, tenant: null, node: null, model: null }) },
        format.billingMonth(month),
      ),
    ),
    text("State", "closed_at", (time, { month }) =>
      time
        ? pair(badge("Closed", "good"), format.minute(time))
        : badge(month === present ? "Running" : "Open", month === present ? "quiet" : "warn"),
    ),
    number("Calls", (row) => row.total?.calls ?? 0),
    number("Amount due", (row) => row.total?.amount_due ?? 0, format.money),
    view.may("POST closings") && extra("Change", close),
  ]);
}

export default () => {
  const problem = problemLine();
  return {
    title: "Months",
    note: "The last twelve. A month can be closed once it has ended",
    needs: "audit",
    controls: () => problem.element,
    show: (view) => show(view, problem),
    empty: ["No calls in the last twelve months"],
  };
};
