import { key as ownKey } from "../../api.js";
import { h } from "../../dom.js";
import * as format from "../../format.js";
import { badge, label, pair, prose } from "../../parts.js";
import { extra, table, text } from "../../table.js";
import { amount, changeButton, choice, input } from "./dialog.js";

const ROLES = ["tenant", "tenant-admin", "read-only", "finance", "admin", "node"];
const LIMITS = { rpm: "Requests a minute", tpm: "Tokens a minute", concurrency: "Calls at once" };

const listed = (text) =>
  text
    ?.split(",")
    .map((item) => item.trim())
    .filter(Boolean);
const pathOf = (key) => `keys/${encodeURIComponent(key.id)}`;

function secretOf({ secret, is_first, key }) {
  // From the first key on the API asks for one, and whoever made it should not be shut out.
  if (is_first && key.role === "admin") ownKey.set(secret);
  return [
    h("p", "Copy the key now. It is stored nowhere, and cannot be shown again."),
    h("pre", secret),
    is_first && h("p", "This is the first key. From now on, every proxy and this dashboard ask for one."),
  ];
}

function newKey({ tenant }) {
  const isFirst = !ownKey.get();
  const roles = Object.fromEntries((tenant ? ["tenant"] : ROLES).map((role) => [role, role]));
  const request = ({ models, tags, ...fields }) => {
    const limits = Object.keys(LIMITS).map((name) => [name, fields[name] && Number(fields[name])]);
    const pairs = listed(tags)?.map((tag) => /([^=]*)=?(.*)/.exec(tag).slice(1));
    const body = {
      tenant,
      ...fields,
      ...Object.fromEntries(limits),
      models: listed(models),
      tags: pairs && Object.fromEntries(pairs),
    };
    return ["POST", "keys", body];
  };
  return {
    title: "New key",
    action: "Create",
    intro: isFirst && "Once any key exists, everything needs one. So make an admin's key first.",
    fields: [
      choice("role", "Role", roles, isFirst ? "admin" : "tenant"),
      !tenant && input("tenant", "Tenant", { placeholder: "for a tenant's roles" }),
      input("name", "Name"),
      input("user", "User"),
      input("models", "Models", { placeholder: "all, or qwen*, gpt-5" }),
      input("tags", "Tags", { placeholder: "project=atlas" }),
      input("expires", "Expires", { placeholder: "never, or 90d, or a date" }),
      Object.entries(LIMITS).map(([name, text]) => amount(name, text, { min: 1, step: 1 })),
    ],
    request,
    outcome: secretOf,
  };
}

const rotation = (key) => ({
  title: `Rotate ${key.id}`,
  intro: "A new key gets this one's terms. This one works until the overlap ends.",
  fields: [input("overlap", "Overlap", { placeholder: "24h" })],
  request: (fields) => ["POST", `${pathOf(key)}/rotate`, fields],
  outcome: secretOf,
});

const revocation = (key, viewer) => ({
  title: `Revoke ${key.id}`,
  intro: `${key.id === viewer.key_id ? "You are signed in with this key. " : ""}It stops working within seconds, for good.`,
  request: (fields) => ["DELETE", pathOf(key), fields],
});

function terms(key) {
  const tags = Object.entries(key.tags ?? {}).map((tag) => tag.join("="));
  const limits = Object.entries(LIMITS).map(
    ([name, text]) => key[name] && `${format.count(key[name])} ${text.toLowerCase()}`,
  );
  return [key.user && `user ${key.user}`, ...tags, key.models?.join(", "), ...limits].filter(Boolean).join("; ");
}

function stateOf(state, key) {
  const [end] = [key.revoked_at, key.expires_at].filter(Boolean).sort();
  return pair(
    badge(format.words(state), state === "valid" ? "good" : "quiet"),
    state === "valid" && end && `until ${format.minute(end)}`,
  );
}

async function show(view) {
  const actions = (key) =>
    key.state === "valid" &&
    h(
      "span.actions",
      changeButton("Rotate", () => rotation(key)),
      changeButton("Revoke", () => revocation(key, view.viewer)),
    );
  return table((await view.get("keys")).data.toReversed(), [
    text(
      "Key",
      (key) => `${key.id} ${key.name ?? ""}`,
      (_, key) => pair(label(key.id), key.name && label(key.name)),
    ),
    text("Role", "role"),
    text("Tenant", "tenant"),
    text("Terms", terms, (words) => (words ? prose(words) : format.NOT_MEASURED)),
    text("State", "state", stateOf),
    text("Last used", "last_used_at", (time) => (time ? format.ago(time) : "never")),
    view.may("POST keys") && extra("Change", actions),
  ]);
}

export default (view) => ({
  title: "Keys",
  needs: "keys",
  controls: () =>
    view.may("POST keys") &&
    h(
      "div.controls",
      changeButton("New key", () => newKey(view.viewer), ".primary"),
    ),
  show,
  empty: ["No keys", "Until there is one, whoever is on this machine is an admin."],
});
