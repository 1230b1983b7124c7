import { stepChart } from "../charts/kinds.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { badge, gauge, label, pair } from "../parts.js";
import { ranked, stackedSeries, sum } from "../series.js";
import { number, table, text } from "../table.js";

const CHARTS_MAX = 12;
const REASONS = { 429: "cut by a 429", "5xx": "cut by a 5xx", recovery: "grew after clean calls" };
const NO_CREDENTIALS = [
  "No remote credentials",
  "A cap appears for each cloud provider's key that a proxy uses. Local servers have fixed slots.",
];

const is429 = (row) => row.status === 429;
const counted = (rows) => sum(rows, (row) => row.count);
// Throttles are counted by the day at the coarsest.
const rangeOf = ({ range }) => ({ ...range, bucket: range.bucket === "month" ? "day" : range.bucket });

/** Each credential with its cap now, its changes and its throttles. Those without money come first, then the most throttled. */
async function credentials(view) {
  const [{ data: caps, start }, changes, throttles] = await Promise.all([
    view.get("caps"),
    view.rows("caps", { history: true }),
    view.rows("throttles", { bucket: rangeOf(view).bucket }),
  ]);
  const [changesOf, throttlesOf] = [changes, throttles].map((rows) => Map.groupBy(rows, (row) => row.credential));
  const rows = caps.map((cap) => ({
    ...cap,
    start,
    changes: changesOf.get(cap.credential) ?? [],
    throttles: throttlesOf.get(cap.credential) ?? [],
  }));
  return ranked(
    ranked(rows, (row) => counted(row.throttles)),
    (row) => row.out_of_money,
  );
}

/** How many calls may run at once, and what sets that. */
function standing({ cap, ceiling, slots, out_of_money }) {
  if (out_of_money) return { calls: 0, words: "Out of money", tone: "bad" };
  if (slots && slots <= cap && slots < ceiling)
    return { calls: slots, words: `Set to ${format.plural(slots, "slot")}`, tone: "quiet" };
  return cap < ceiling
    ? { calls: cap, words: "Held back", tone: "warn" }
    : { calls: cap, words: "At its ceiling", tone: "good" };
}

function allowance(calls, { ceiling, slots }) {
  const most = Math.min(slots ?? ceiling, ceiling);
  return gauge(calls / most, calls < most ? "var(--series-3)" : "var(--accent)", `${calls} of ${most}`);
}

const credentialTable = async (view) =>
  table(await credentials(view), [
    text("Credential", "credential", (name) => h("strong", label(name))),
    text(
      "State",
      (row) => standing(row).words,
      (words, row) => badge(words, standing(row).tone),
    ),
    { ...number("Calls at once", (row) => standing(row).calls, allowance), selector: ".level" },
    text("Last change", "changed_at", (time, row) => (time ? pair(format.ago(time), REASONS[row.reason]) : "never")),
    number("In flight", "in_flight"),
    number("Waiting", "waiting"),
    number("429s", (row) => counted(row.throttles.filter(is429))),
    number("5xxs", (row) => counted(row.throttles.filter((throttle) => !is429(throttle)))),
  ]);

function history({ credential, start, slots, changes, throttles }, range) {
  const steps = changes.map((change) => [Date.parse(change.changed_at), change.cap]);
  // The history has the last change before the range. If there is none, the cap stood where it started.
  if (!(steps[0]?.[0] <= range.since)) steps.unshift([+range.since, start]);
  const marks = stackedSeries(throttles, {
    name: (row) => (is429(row) ? "429s" : "5xxs"),
    color: (name) => (name === "429s" ? "var(--bad)" : "var(--series-3)"),
    value: (row) => row.count,
  });
  const level = { name: "Cap", color: "var(--series-1)", points: new Map(steps) };
  return h(
    "article",
    h("div.head", h("h3", label(credential)), slots && h("p", `Its own ${format.plural(slots, "slot")} hold as well`)),
    stepChart(level, marks, { range, value: format.count, whole: true }),
  );
}

async function histories(view) {
  const rows = await credentials(view);
  const charts = rows.slice(0, CHARTS_MAX).map((row) => history(row, rangeOf(view)));
  return rows.length
    ? [...charts, rows.length > CHARTS_MAX && h("p.fine", `${rows.length - CHARTS_MAX} more were throttled less.`)]
    : null;
}

export default {
  title: "Limits",
  question: "How many calls each cloud credential may run at once, as its provider pushes back.",
  needs: "caps",
  byRange: true,
  panels: () => [
    {
      title: "Credentials",
      note: "As they stand now. 429s and 5xxs are counted over the range",
      show: credentialTable,
      empty: NO_CREDENTIALS,
    },
    {
      title: "Cap over time",
      note: "A 429 cuts it, and clean calls win it back. Marks show when the provider pushed back",
      show: histories,
      empty: ["No cap in this range"],
    },
  ],
};
