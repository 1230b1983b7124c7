// What pages say when they have no calls to show.

import { address } from "../address.js";
import { bucketEnd, bucketStart, DAY_MS } from "../calendar.js";
import { h } from "../dom.js";
import * as format from "../format.js";

export const NO_CALLS = ["No calls in this range", "Widen the range or clear the filters."];

// What the shell gives a special meaning, even in the middle of a word.
const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

const newestCall = async (view, parameters) => (await view.optional("calls", { ...parameters, limit: 1 }))[0];

/** For a range without calls. It points to the last week that has some, as after importing an old log. */
export const CALLS_ELSEWHERE = {
  hidden: true,
  async show(view) {
    if (await newestCall(view, { ...view.period, ...view.filters })) return null;
    const last = await newestCall(view, view.filters);
    if (!last) return null;
    const until = bucketEnd("day", bucketStart("day", Date.parse(last.ended_at)));
    const week = address({ since: new Date(until - 7 * DAY_MS).toISOString(), until: new Date(until).toISOString() });
    return h(
      "p.notice",
      `This range has no calls. The last one was on ${format.date(last.ended_at)}. `,
      h("a.link", { href: week }, "Show that week"),
    );
  },
};

/** For books without any call. */
export const FIRST_CALL = {
  title: "Make the first call",
  hidden: true,
  needs: "roles",
  async show(view) {
    if ((await view.get("calls", { limit: 1 })).data.length) return null;
    const [roles, nodes] = await Promise.all([view.optional("roles"), view.optional("nodes")]);
    const listening = roles.find(({ url }) => url)?.url;
    if (!listening)
      return h("p", "No proxy is running. To meter a server, run ", h("code", "fleetmeter up --upstream URL"));
    const proxy = listening.replace(/\/\/(0\.0\.0\.0|\[::\])/, `//${location.hostname}`);
    const model = nodes.flatMap((node) => node.models)[0] ?? "MODEL";
    const body = JSON.stringify({ model, messages: [{ role: "user", content: "Hello" }] });
    const who = view.viewer.key_id ? '"Authorization: Bearer $TENANT_KEY"' : "'X-Fleetmeter-Tenant: acme'";
    const lines = [
      `curl ${shellQuoted(`${proxy}/v1/chat/completions`)}`,
      `-H ${who}`,
      "-H 'Content-Type: application/json'",
      `-d ${shellQuoted(body)}`,
    ];
    return [
      h(
        "p",
        "Give your clients ",
        h("code", `${proxy}/v1`),
        " as their base URL, or try this. It shows here within seconds.",
      ),
      h("pre", lines.join(" \\\n  ")),
    ];
  },
};
