import { address, change, setting } from "../address.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { field, form } from "../forms.js";
import { roleName } from "../outages.js";
import { badge, prose, tiles } from "../parts.js";
import { ranked, sum } from "../series.js";
import { number, table, text } from "../table.js";

const REJECTS_MAX = 200;
const NO_REJECTS = ["No rejects in this range", "Every line that arrived was stored."];

const waiting = ({ waiting, unit }) => (unit === "bytes" ? format.bytes(waiting) : format.plural(waiting, "record"));
const pipeline = (view) => view.report("pipeline", { search: setting("search"), limit: REJECTS_MAX });

function health(report, roles) {
  const isUp = (wanted) => roles.some(({ role, state }) => role === wanted && state === "up");
  if (roles.some(({ role }) => role === "worker") && !isUp("worker"))
    return [h("span.bad", "Stopped"), "no worker is running"];
  if (!report.healthy) return [h("span.bad", "Stuck"), "events wait until it moves"];
  const troubled = roles.filter(({ state }) => state !== "up").length;
  return troubled
    ? [h("span.warn", "Degraded"), `${format.plural(troubled, "part")} not up`]
    : [h("span.good", "Healthy"), "nothing is held up"];
}

async function headline(view) {
  const [report, { data: roles }] = await Promise.all([pipeline(view), view.get("roles")]);
  const lag = (unit, name, detail) => {
    const lags = report.lags.filter((lag) => lag.unit === unit);
    return lags.length && [name, waiting({ unit, waiting: sum(lags, (lag) => lag.waiting) }), detail];
  };
  return [
    report.problem && h("p.problem", { role: "alert" }, report.kafka_error ?? report.problem),
    tiles(
      ["Pipeline", ...health(report, roles)],
      lag("records", "Lag in Kafka", "not yet in the ledger"),
      lag("bytes", "Lag in the spool", "on the API's machine"),
      ["Last commit", format.ago(report.committed_at), "an idle pipeline commits nothing"],
      ["Rejects", format.count(report.rejects), "lines set aside in this range"],
    ),
  ];
}

const parts = async (view) =>
  table(
    ranked((await view.get("roles")).data, ({ state }) => state !== "up"),
    [
      text("Part", (row) => roleName(row.role)),
      text("Name", (row) => row.name || "none is running"),
      text("State", "state", (state) => badge(format.words(state), state === "up" ? "good" : "bad")),
      text("Last seen", "last_seen_at", format.ago),
    ],
  );

const lags = async (view) =>
  table(
    ranked((await pipeline(view)).lags, (lag) => lag.stalled_s),
    [
      text("Log", "log"),
      number("Waiting", "waiting", (count, lag) => (count ? waiting(lag) : badge("Caught up", "good"))),
      number("Unmoved for", (lag) => lag.stalled_s || null, format.seconds),
    ],
  );

async function reasons(view) {
  const { rejects, rejects_by_reason: rows } = await pipeline(view);
  const others = rejects - sum(rows, (row) => row.rejects);
  const shown = table(rows, [
    text("Reason", "reason", (reason) => h("a.prose.link", { href: address({ search: reason }) }, reason)),
    number("Lines", "rejects"),
    text("Last", "last_rejected_at", format.ago),
  ]);
  return shown && [shown, others > 0 && h("p.fine", `${format.plural(others, "more line")} had rarer reasons.`)];
}

const searchForm = () =>
  form(
    ".controls",
    change,
    field(
      "Search",
      h("input", {
        name: "search",
        type: "search",
        placeholder: "Id, node, tenant or reason",
        value: setting("search"),
      }),
    ),
    h("button", "Search"),
  );

async function latest(view) {
  const { latest_rejects: rows, matching_rejects: matching } = await pipeline(view);
  const shown = table(rows, [
    text("When", "rejected_at", format.instant),
    text("Reason", "reason", prose),
    text("Origin", "origin", prose),
    text("Known fields", "fields", (fields) =>
      prose(fields ? h("samp", fields.replaceAll(',"', ', "')) : format.NOT_MEASURED),
    ),
  ]);
  const cut = `These are the latest ${rows.length} of ${format.count(matching)}. Search, or narrow the range, for the others.`;
  return shown && [matching > rows.length && h("p.fine", cut), shown];
}

export default {
  title: "Pipeline health",
  tab: "Pipeline",
  question: "Whether events are reaching the books, and which could not.",
  needs: "pipeline",
  byRange: true,
  panels: () => [
    { show: headline },
    { title: "Parts", note: "Now", width: 7, show: parts, empty: ["No part has reported yet"] },
    {
      title: "Lag",
      note: "Now, for each log",
      width: 5,
      show: lags,
      empty: ["No log to read", "A log appears once a proxy has written to the spool, or Kafka is set."],
    },
    { title: "Rejects by reason", show: reasons, empty: NO_REJECTS },
    {
      title: "Rejects",
      note: "The lines beside them were stored",
      controls: searchForm,
      show: latest,
      empty: setting("search") ? ["No reject has that text"] : NO_REJECTS,
    },
  ],
};
