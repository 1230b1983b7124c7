// Every page, in the order of the tabs.
//
// A page has a `title`, a `question`, its `filters`, and `panels(view)`. It goes `byRange`, `byMonth`, both or neither.
// One that is `about` a node or a tenant has no tab, and is `under` another's. One that `needs` a route has a tab only
// for a key that may use it.

import admin from "./admin/index.js";
import calls from "./calls.js";
import capacity from "./capacity.js";
import cost from "./cost.js";
import fleet from "./fleet.js";
import limits from "./limits.js";
import node from "./node.js";
import overview from "./overview.js";
import pipeline from "./pipeline.js";
import tenant from "./tenant.js";

export const PAGES = { overview, fleet, node, cost, tenant, limits, calls, capacity, pipeline, admin };
