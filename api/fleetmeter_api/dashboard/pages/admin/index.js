import { address, setting } from "../../address.js";
import { h } from "../../dom.js";
import audit from "./audit.js";
import budgets from "./budgets.js";
import keys from "./keys.js";
import months from "./months.js";
import nodeCosts from "./node-costs.js";
import prices from "./prices.js";

// Each is a function from the view to a panel.
const SECTIONS = { keys, budgets, prices, "node-costs": nodeCosts, months, audit };

export default {
  title: "Admin",
  question: "Keys, budgets, prices and months, and who changed them.",
  needs: "keys",
  panels(view) {
    const allowed = Object.entries(SECTIONS)
      .map(([name, section]) => [name, section(view)])
      .filter(([, { needs }]) => view.may(needs));
    const [chosen, panel] = allowed.find(([name]) => name === setting("section")) ?? allowed[0];
    const link = ([section, { title }]) =>
      h("a", { href: address({ section, search: null }), "aria-current": section === chosen && "true" }, title);
    const sections = () => h("div.ranges.sections", { role: "group", "aria-label": "Sections" }, allowed.map(link));
    return [{ controls: sections, show: async () => [] }, panel];
  },
};
