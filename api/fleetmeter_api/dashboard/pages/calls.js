import { address, change, setting } from "../address.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { field, form, select } from "../forms.js";
import { modelName } from "../names.js";
import { CALLS_ELSEWHERE } from "../panels/calls.js";
import { badge, facts } from "../parts.js";
import { GREY, ranked, sum } from "../series.js";
import { number, table, text } from "../table.js";

const CALLS_PER_PAGE = 25;
const TONES = {
  ok: "good",
  cancelled: "quiet",
  refused: "warn",
  queue_timeout: "warn",
  interrupted: "bad",
  error: "bad",
};
const LABELS = { job: "Job", user: "User", key_id: "Key" };
const SORTS = ["newest", "oldest", "slowest", "costliest"];

const outcome = (call) =>
  badge(call.outcome.replace("_", " ") + (call.status >= 400 ? ` ${call.status}` : ""), TONES[call.outcome]);
// The ledger counts a local call with no price as free.
const hasNoPrice = (call) => call.cost === null || (call.provider === "local" && call.outcome === "ok" && !+call.cost);
const cost = (call) => (hasNoPrice(call) ? "no price" : format.smallMoney(call.cost));
const callAddress = ({ id, node, ended_at }) => address({ call: id, call_node: node, call_ended: ended_at });

const isOpen = ({ id, node }) => id === setting("call") && node === setting("call_node");

// A search may read every call in the range, so it is not asked again and again.
const isSearch = () =>
  ["search", ...Object.keys(LABELS), "sort", "cursor"].some((name) => setting(name) && setting(name) !== "newest");

function searchForm() {
  const submit = ({ target }) => target.form.requestSubmit();
  const choice = (name, choices) => select({ name, onchange: submit }, choices, setting(name));
  return form(
    ".controls",
    (fields) => change({ ...fields, cursor: null }),
    field(
      "Search",
      h("input", {
        name: "search",
        type: "search",
        placeholder: "Id, tenant, user or any name",
        value: setting("search"),
      }),
    ),
    Object.entries(LABELS).map(([name, text]) =>
      field(text, h("input", { name, placeholder: "Exact name", value: setting(name), size: 12 })),
    ),
    field("Outcome", choice("outcome", [["", "Any"], ...Object.keys(TONES).map((name) => [name, format.words(name)])])),
    field(
      "Order",
      choice(
        "sort",
        SORTS.map((name) => [name, `${format.words(name)} first`]),
      ),
    ),
    h("button", "Search"),
  );
}

async function list(view) {
  const asked = Object.fromEntries(
    ["search", ...Object.keys(LABELS), "outcome", "sort", "cursor"].map((name) => [name, setting(name)]),
  );
  const { data, next_cursor } = await view.report("calls", { ...asked, limit: CALLS_PER_PAGE });
  const columns = [
    text("Ended", "ended_at", (time, call) => h("a.link", { href: callAddress(call) }, format.instant(time))),
    text("Tenant", "tenant"),
    text("Job", "job"),
    text("Node", "node"),
    text("Model", modelName),
    text("Outcome", "outcome", (_, call) => outcome(call)),
    number("Input", "input_tokens"),
    number("Output", "output_tokens"),
    number("Queued", "queued_ms", format.duration),
    number("Ran", "seconds", format.seconds),
    number("Cost", cost, String),
  ];
  const pager =
    (asked.cursor || next_cursor) &&
    h(
      "div.pager",
      asked.cursor && h("a.button", { href: address({ cursor: null }) }, "First page"),
      next_cursor &&
        h(
          "a.button",
          { href: address({ cursor: next_cursor, call: null, call_node: null, call_ended: null }) },
          "Next page",
        ),
    );
  return data.length
    ? [
        table(data, columns, { fixed: true, rowAttributes: (call) => ({ "aria-current": isOpen(call) && "true" }) }),
        pager,
      ]
    : null;
}

/** An id alone names no call: two nodes may mint the same. */
async function detail(view) {
  const { data } = await view.get("calls", {
    id: setting("call"),
    node: setting("call_node"),
    since: setting("call_ended"),
    sort: "oldest",
    limit: 1,
  });
  const [call] = data;
  if (!call) return null;
  const close = h("a.button", { href: address({ call: null, call_node: null, call_ended: null }) }, "Close");
  return [
    h("div.spread", h("span", h("code", call.id), " ", outcome(call)), close),
    timeline(call),
    callFacts(call, await earlierAttempt(view, call)),
  ];
}

/** Among the tenant's earlier calls with that id, the one with the same prompt, or else the one on the same node. */
async function earlierAttempt(view, { retry_of, tenant, node, fingerprint, ended_at }) {
  if (retry_of === null) return undefined;
  const { data } = await view.get("calls", { id: retry_of, tenant, until: new Date(Date.parse(ended_at) + 1) });
  const likeness = (other) => 2 * (fingerprint !== null && other.fingerprint === fingerprint) + (other.node === node);
  return ranked(data, likeness)[0];
}

function phases(call) {
  const ranMs = call.seconds === null ? null : call.seconds * 1000;
  const promptMs = call.prompt_ms ?? call.first_token_ms;
  const decodeMs =
    call.decode_ms ??
    (ranMs === null || call.first_token_ms === null ? null : Math.max(ranMs - call.first_token_ms, 0));
  // The server's own timings leave out the network, and any wait inside it.
  const restMs = ranMs === null ? null : Math.max(ranMs - promptMs - decodeMs, 0);
  const measured = promptMs !== null || decodeMs !== null;
  return [
    { name: "Queue", ms: call.queued_ms, color: "var(--series-3)" },
    { name: measured ? "Network and server" : "At the server", ms: restMs, color: GREY },
    { name: "Prompt", ms: promptMs, color: "var(--series-2)", speed: call.prompt_tps },
    { name: "Decode", ms: decodeMs, color: "var(--series-1)", speed: call.decode_tps },
  ];
}

function timeline(call) {
  const parts = phases(call);
  const totalMs = sum(parts, ({ ms }) => ms);
  const width = (ms) => `${(100 * ms) / (totalMs || 1)}%`;
  const line = ({ name, ms, color, speed }, index) => {
    const start = width(sum(parts.slice(0, index), ({ ms }) => ms));
    return [
      h("span", name),
      h("span.track", ms !== null && h("i", { style: { marginLeft: start, width: width(ms), background: color } })),
      h(
        "span.number",
        speed != null && h("span.detail", `${format.rate(speed)} · `),
        ms === null ? h("span.quiet", "not measured") : format.duration(ms),
      ),
    ];
  };
  return h("div.timeline", parts.map(line));
}

function callFacts(call, earlier) {
  const tokens = (all, part, partName) =>
    all === null
      ? null
      : `${call.tokens_estimated ? "about " : ""}${format.count(all)}${part ? `, ${format.count(part)} ${partName}` : ""}`;
  const ifKnown = (value, shown) => (value === null ? null : shown(value));
  return facts({
    Ended: format.instant(call.ended_at),
    Tenant: call.tenant,
    Job: call.job,
    User: call.user,
    Key: call.key_id,
    Tags: ifKnown(call.tags, (tags) =>
      Object.entries(tags)
        .map(([name, value]) => `${name}=${value}`)
        .join(", "),
    ),
    Node: call.hardware ? `${call.node} (${call.hardware})` : call.node,
    Upstream: call.upstream,
    Model: modelName(call),
    Credential: call.credential,
    "Input tokens": tokens(call.input_tokens, call.cached_tokens, "cached"),
    "Output tokens": tokens(call.output_tokens, call.reasoning_tokens, "reasoning"),
    "First token": ifKnown(call.first_token_ms, format.duration),
    "Calls at once": ifKnown(call.concurrency, format.figure),
    Cost: cost(call),
    "Retry of": earlier ? h("a.link", { href: callAddress(earlier) }, earlier.id) : call.retry_of,
  });
}

export default {
  title: "Calls",
  question: "Find a call, and see where its time went.",
  filters: ["tenant", "node", "model"],
  byRange: true,
  panels: () => [
    CALLS_ELSEWHERE,
    setting("call") && {
      title: "One call",
      show: detail,
      once: true,
      empty: ["No such call", "It may belong to another tenant, or to an import that was undone."],
    },
    {
      title: "Calls",
      note: "Choose a call's time to see its timeline",
      controls: searchForm,
      show: list,
      once: isSearch(),
      empty: ["No calls match", "Widen the range, or clear the search and the filters."],
    },
  ],
};
