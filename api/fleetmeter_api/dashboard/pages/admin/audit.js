import * as format from "../../format.js";
import { prose } from "../../parts.js";
import { table, text } from "../../table.js";

/** A value in the trail is JSON, or null where there was none. */
function readable(json) {
  const shown = (value) => (typeof value === "object" ? JSON.stringify(value) : value);
  const fields = Object.entries(JSON.parse(json ?? "{}")).filter(([, value]) => value !== null);
  return fields.map(([name, value]) => `${format.words(name)}: ${shown(value)}`).join(", ");
}

const words = (content) => (content ? prose(content) : format.NOT_MEASURED);

export default () => ({
  title: "Audit trail",
  note: "Every change, the newest first",
  needs: "audit",
  show: async (view) =>
    table((await view.get("audit")).data.toReversed(), [
      text("When", "made_at", format.instant),
      text("Who", "actor"),
      text("What", (row) => format.words(row.type)),
      text("Of", "subject"),
      text("Before", (row) => readable(row.before), words),
      text("After", (row) => readable(row.after), words),
      text("Reason", "reason"),
    ]),
  empty: ["Nothing has been changed yet"],
});
