// Rows into a chart's series. A page chooses one palette for each kind of name, and all its panels use that.

import * as format from "./format.js";

export const COLORS = 8;
export const GREY = "var(--series-rest)";

// For each kind of name, the colour that each name last had.
const remembered = new Map();

/** Gives the first eight names a colour each and the rest grey. A name keeps its colour from page to page if it can. */
export function palette(kind, names) {
  if (!remembered.has(kind)) remembered.set(kind, new Map());
  const known = remembered.get(kind);
  const chosen = [...new Set(names)].slice(0, COLORS).sort();
  const holders = Array(COLORS).fill(null);
  for (const name of chosen) if (known.has(name)) holders[known.get(name)] ??= name;
  for (const name of chosen) if (!holders.includes(name)) holders[holders.indexOf(null)] = name;
  for (const name of chosen) known.set(name, holders.indexOf(name));
  return (name) => (chosen.includes(name) ? `var(--series-${holders.indexOf(name) + 1})` : GREY);
}

export const sum = (rows, value) => rows.reduce((total, row) => total + Number(value(row) ?? 0), 0);
export const share = (part, whole) => (+whole ? part / whole : null);

/** The largest first. */
export const ranked = (rows, weight) => rows.toSorted((a, b) => weight(b) - weight(a));

const bucketOf = (row) => Date.parse(row.bucket);

/** For figures that add up. The names without a colour are summed into one grey series. */
export function stackedSeries(rows, { name, color, value }) {
  const counted = rows.filter((row) => value(row) > 0);
  const groups = Map.groupBy(counted, (row) => (color(name(row)) === GREY ? null : name(row)));
  const points = (rows) => new Map([...Map.groupBy(rows, bucketOf)].map(([at, rows]) => [at, sum(rows, value)]));
  const rest = groups.get(null);
  groups.delete(null);
  const series = ranked([...groups], ([, rows]) => sum(rows, value)).map(([name, rows]) => ({
    name,
    color: color(name),
    points: points(rows),
  }));
  if (rest)
    series.push({ name: format.plural(new Set(rest.map(name)).size, "other"), color: GREY, points: points(rest) });
  return series;
}

/** For figures that do not add up. Each name has its own line, and the grey ones come last. */
export function lineSeries(rows, { name, color, value, x = bucketOf }) {
  const measured = rows.filter((row) => value(row) != null);
  return [...Map.groupBy(measured, name)]
    .map(([name, rows]) => ({
      name,
      color: color(name),
      points: new Map(rows.map((row) => [x(row), Number(value(row))])),
    }))
    .sort((a, b) => (a.color === GREY) - (b.color === GREY) || a.name.localeCompare(b.name));
}
