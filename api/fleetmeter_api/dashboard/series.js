// Rows into a chart's series, each name with the same colour on every page.

const COLORS = 8;
export const GREY = "var(--series-rest)";

const remembered = new Map();

/** A colour for each name. A name keeps the one that it first got, unless another in the same chart has it. */
export function colorsOf(dimension, names) {
  if (!remembered.has(dimension)) remembered.set(dimension, new Map());
  const known = remembered.get(dimension);
  for (const name of names) if (!known.has(name)) known.set(name, known.size % COLORS);
  const taken = new Map();
  for (const name of names.slice(0, COLORS)) {
    let index = known.get(name);
    while (taken.has(index)) index = (index + 1) % COLORS;
    taken.set(index, name);
  }
  const colors = new Map([...taken].map(([index, name]) => [name, `var(--series-${index + 1})`]));
  return (name) => colors.get(name) ?? GREY;
}

export const sum = (rows, value) => rows.reduce((total, row) => total + Number(value(row) ?? 0), 0);

/** The groups of rows that share a name, the heaviest first. */
const ranked = (rows, name, weight) =>
  [...Map.groupBy(rows, name)]
    .map(([name, rows]) => ({ name, rows, weight: sum(rows, weight) }))
    .sort((a, b) => b.weight - a.weight);

/** Colour the busiest names in the order of the alphabet, which stays the same when one overtakes another. */
export function reserveColors(rows, { dimension, name }) {
  const busiest = ranked(rows, name, (row) => row.calls).slice(0, COLORS);
  colorsOf(dimension, busiest.map(({ name }) => name).sort());
}

const bucketOf = (row) => +new Date(row.bucket);

/** For figures that add up. What the palette cannot tell apart is summed into one grey series. */
export function stackedSeries(rows, { dimension, name, value, x = bucketOf, weight = value }) {
  const groups = ranked(rows, name, weight).filter((group) => sum(group.rows, value) > 0);
  const shown = groups.slice(0, COLORS);
  const color = colorsOf(
    dimension,
    shown.map((group) => group.name),
  );
  const rest = groups.slice(COLORS);
  const points = (rows) => new Map([...Map.groupBy(rows, x)].map(([at, rows]) => [at, sum(rows, value)]));
  const series = shown.map(({ name, rows }) => ({ name, color: color(name), points: points(rows) }));
  if (rest.length)
    series.push({ name: `${rest.length} more`, color: GREY, points: points(rest.flatMap((group) => group.rows)) });
  return series;
}

/** For figures that do not add up. The lightest series are drawn in grey. */
export function lineSeries(rows, { dimension, name, value, x = bucketOf, weight = (row) => row.calls }) {
  const groups = ranked(rows, name, weight);
  const color = colorsOf(
    dimension,
    groups.map((group) => group.name),
  );
  return groups
    .map(({ name, rows }) => ({
      name,
      color: color(name),
      points: new Map(rows.filter((row) => value(row) != null).map((row) => [x(row), Number(value(row))])),
    }))
    .filter((series) => series.points.size);
}
