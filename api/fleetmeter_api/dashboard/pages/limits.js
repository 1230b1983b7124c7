import { stepChart } from "../chart.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { badge, label, meter, number, pair, table, text } from "../parts.js";
import { stackedSeries, sum } from "../series.js";

const CHARTS_MAX = 12;
const REASONS = { 429: "cut by a 429", "5xx": "cut by a 5xx", recovery: "grew after clean calls" };
const NO_CREDENTIALS = [
  "No remote credentials",
  "A cap appears for each cloud provider's key that a proxy uses. Local servers have fixed slots.",
];

const is429 = (row) => row.status === 429;
// Throttles are counted by the day at the coarsest.
const rangeOf = ({ range }) => ({ ...range, bucket: range.bucket === "month" ? "day" : range.bucket });

/** Each credential with its cap now, its changes and its throttles, the most throttled first. */
async function credentials(view) {
  const [{ data: caps }, changes, throttles] = await Promise.all([
    view.get("caps"),
    view.rows("caps", { history: true }),
    view.rows("throttles", { bucket: rangeOf(view).bucket }),
  ]);
  const [changesOf, throttlesOf] = [changes, throttles].map((rows) => Map.groupBy(rows, (row) => row.credential));
  return caps
    .map((cap) => ({
      ...cap,
      changes: changesOf.get(cap.credential) ?? [],
      throttles: throttlesOf.get(cap.credential) ?? [],
    }))
    .sort((a, b) => sum(b.throttles, (row) => row.count) - sum(a.throttles, (row) => row.count));
}

async function standing(view) {
  const throttled = (wanted) => (row) => format.count(sum(row.throttles.filter(wanted), (row) => row.count));
  const cap = ({ cap, ceiling }) =>
    h(
      "span.gauge",
      meter({ share: cap / ceiling, color: cap < ceiling ? "var(--series-3)" : "var(--accent)" }),
      `${cap} of ${ceiling}`,
    );
  return table(await credentials(view), [
    text("Credential", (row) => h("strong", label(row.credential))),
    text("State", (row) => (row.cap < row.ceiling ? badge("Held back", "warn") : badge("At its ceiling", "good"))),
    text("Cap", cap),
    text("Last change", (row) => (row.changed_at ? pair(format.ago(row.changed_at), REASONS[row.reason]) : "never")),
    number("In flight", (row) => format.count(row.in_flight)),
    number("Waiting", (row) => format.count(row.waiting)),
    number("429s", throttled(is429)),
    number(
      "5xxs",
      throttled((row) => !is429(row)),
    ),
  ]);
}

function history({ credential, cap, changed_at, changes, throttles }, range) {
  // Before its first change a cap stood where it started, which the API does not tell.
  const levels =
    changes.length || changed_at
      ? changes.map((change) => [+new Date(change.changed_at), change.cap])
      : [[+range.since, cap]];
  const colors = { "429s": "var(--bad)", "5xxs": "var(--series-3)" };
  const marks = stackedSeries(throttles, {
    dimension: "status",
    name: (row) => (is429(row) ? "429s" : "5xxs"),
    value: (row) => row.count,
  }).map((series) => ({ ...series, color: colors[series.name] }));
  const level = { name: "Cap", color: "var(--series-1)", points: new Map(levels) };
  return (
    levels.length > 0 &&
    h("article", h("h3", label(credential)), stepChart(level, marks, { range, value: format.count, whole: true }))
  );
}

async function histories(view) {
  const charts = (await credentials(view)).map((row) => history(row, rangeOf(view))).filter(Boolean);
  const more = charts.length - CHARTS_MAX;
  return charts.length
    ? [...charts.slice(0, CHARTS_MAX), more > 0 && h("p.fine", `${more} more were throttled less.`)]
    : null;
}

export default {
  title: "Limits",
  question: "How many calls each cloud credential may run at once, as its provider pushes back.",
  filters: [],
  panels: () => [
    {
      title: "Credentials",
      note: "Caps are those of now. 429s and 5xxs are counted over the range.",
      show: standing,
      empty: NO_CREDENTIALS,
    },
    {
      title: "Cap over time",
      note: "A 429 cuts it, and clean calls win it back. Marks show when the provider pushed back.",
      show: histories,
      empty: ["No cap in this range"],
    },
  ],
};
