import { h } from "../dom.js";
import * as format from "../format.js";
import { badge, label, number, table, text, tiles } from "../parts.js";
import { sum } from "../series.js";

const NO_REJECTS = ["No rejects in this range", "Every line that arrived was stored."];

const waiting = ({ waiting, unit }) => (unit === "bytes" ? format.bytes(waiting) : format.plural(waiting, "record"));
const prose = (content) => h("span.prose", content);

async function headline(view) {
  const report = await view.report("pipeline");
  const lag = (unit, name, detail) => {
    const lags = report.lags.filter((lag) => lag.unit === unit);
    return lags.length && [name, waiting({ unit, waiting: sum(lags, (lag) => lag.waiting) }), detail];
  };
  return [
    report.problem && h("p.problem", { role: "alert" }, report.kafka_error ?? report.problem),
    tiles(
      [
        "Pipeline",
        report.healthy ? h("span.good", "Healthy") : h("span.bad", "Stuck"),
        report.healthy ? "nothing is held up" : "events wait until it moves",
      ],
      lag("records", "Lag in Kafka", "not yet in the ledger"),
      lag("bytes", "Lag in the spool", "on the API's machine"),
      ["Last commit", format.ago(report.committed_at), "an idle pipeline commits nothing"],
      ["Rejects", format.count(report.rejects), "lines set aside in this range"],
    ),
  ];
}

const lags = async (view) =>
  table(
    (await view.report("pipeline")).lags.toSorted((a, b) => b.stalled_s - a.stalled_s),
    [
      text("Log", (lag) => h("strong", label(lag.log))),
      number("Waiting", (lag) => (lag.waiting ? waiting(lag) : badge("Caught up", "good"))),
      number("Unmoved for", (lag) => (lag.stalled_s ? format.seconds(lag.stalled_s) : format.NOT_MEASURED)),
    ],
  );

const reasons = async (view) =>
  table((await view.report("pipeline")).rejects_by_reason, [
    text("Reason", (row) => prose(row.reason)),
    number("Lines", (row) => format.count(row.rejects)),
    number("Last", (row) => format.ago(row.last_rejected_at)),
  ]);

const latest = async (view) =>
  table((await view.report("pipeline")).latest_rejects, [
    text("When", (row) => format.instant(row.rejected_at)),
    text("Reason", (row) => prose(row.reason)),
    text("Origin", (row) => prose(row.origin)),
    text("Known fields", (row) =>
      prose(row.fields ? h("samp", row.fields.replaceAll(',"', ', "')) : format.NOT_MEASURED),
    ),
  ]);

export default {
  title: "Pipeline health",
  tab: "Pipeline",
  question: "Whether events are reaching the books, and which could not.",
  filters: [],
  panels: () => [
    { show: headline },
    {
      title: "Lag",
      note: "Now, for each log",
      width: 5,
      show: lags,
      empty: ["No log to read", "A log appears once a proxy has written to the spool, or Kafka is set."],
    },
    { title: "Rejects by reason", width: 7, show: reasons, empty: NO_REJECTS },
    { title: "Latest rejects", note: "The lines beside them were stored", show: latest, empty: NO_REJECTS },
  ],
};
