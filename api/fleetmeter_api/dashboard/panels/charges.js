// A month's charges, day by day.

import { fromClockText } from "../calendar.js";
import { barChart } from "../charts/kinds.js";
import * as format from "../format.js";
import { modelName } from "../names.js";
import { monthPeriod } from "../range.js";
import { COLORS, GREY, palette, ranked, stackedSeries } from "../series.js";
import { duesBy } from "./dues.js";

const NO_CHARGES = ["No charges in this month", "A model has no charges until it has a price."];
// Less than this is what is left of rounding when floats are subtracted.
const AMOUNT_MIN = 1e-9;

/** The tenants that owe the most have the colours. */
export const tenantColors = async (view) =>
  palette(
    "tenant",
    (await duesBy(view, "tenant")).map((row) => row.tenant),
  );

const daily = async (view, parameters) =>
  view.rows("usage", { ...monthPeriod(view.month), bucket: "day", ...parameters });

function bars(series, month) {
  const { since, until } = monthPeriod(month);
  const range = { since: fromClockText(since), until: fromClockText(until), bucket: "day" };
  return barChart(series, { range, value: format.money, tick: format.moneyTick, zooms: false });
}

/** Thousands of tenants have too many days between them, so the rest are the total less those with a colour. */
async function byTenant(view) {
  const [tenants, color] = await Promise.all([duesBy(view, "tenant"), tenantColors(view)]);
  const tenant = tenants
    .slice(0, COLORS)
    .map((row) => row.tenant)
    .filter(Boolean);
  if (!tenant.length) return null;
  const [rows, totals] = await Promise.all([daily(view, { by: "tenant", tenant }), daily(view, { by: "" })]);
  const series = stackedSeries(rows, { name: (row) => row.tenant, color, value: (row) => row.cost });
  const rest = totals
    .map(({ bucket, cost }) => [
      Date.parse(bucket),
      series.reduce((left, { points }) => left - (points.get(Date.parse(bucket)) ?? 0), +cost),
    ])
    .filter(([, cost]) => cost > AMOUNT_MIN);
  if (rest.length) series.push({ name: "All others", color: GREY, points: new Map(rest) });
  return bars(series, view.month);
}

async function byModel(view) {
  const [models, rows] = await Promise.all([duesBy(view, "provider,model"), daily(view, { by: "provider,model" })]);
  const color = palette(
    "model",
    ranked(
      models.filter((row) => row.model),
      (row) => +row.charges,
    ).map(modelName),
  );
  return bars(stackedSeries(rows, { name: modelName, color, value: (row) => row.cost }), view.month);
}

const NOTE = "Calls at their prices, before markups and GPU cost";
export const CHARGES_BY_TENANT = {
  title: "Charges by tenant",
  note: NOTE,
  width: 6,
  show: byTenant,
  empty: NO_CHARGES,
};
export const CHARGES_BY_MODEL = { title: "Charges by model", note: NOTE, width: 6, show: byModel, empty: NO_CHARGES };
