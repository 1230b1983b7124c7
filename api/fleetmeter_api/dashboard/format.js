// Figures as people read them. Null means not measured, and shows as a dash, never as zero.

import { bucketStart, DAY_MS, fromClockText, monthOf } from "./calendar.js";

export const NOT_MEASURED = "–";

const LOCALE = "en-US";
const measured = (format) => (value) => (value == null ? NOT_MEASURED : format(value));
const numbers = (options) => new Intl.NumberFormat(LOCALE, options).format;
const times = (options) => {
  const byZone = {};
  return measured((time) => {
    byZone[timeZone] ??= new Intl.DateTimeFormat(LOCALE, { hourCycle: "h23", timeZone, ...options });
    return byZone[timeZone].format(new Date(time));
  });
};

const whole = numbers({ maximumFractionDigits: 0 });
const threeDigits = numbers({ maximumSignificantDigits: 3 });

export const count = measured(whole);
export const figure = measured((value) => (Math.abs(value) >= 100 ? whole(value) : threeDigits(value)));
export const compact = measured(numbers({ notation: "compact", maximumSignificantDigits: 3 }));
const tenths = numbers({ style: "percent", maximumFractionDigits: 1 });
export const percent = measured((share) => (share > 0 && share < 0.0005 ? "<0.1%" : tenths(share)));
export const rate = measured((tokensPerSecond) => `${figure(tokensPerSecond)} tok/s`);
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export function words(name) {
  const spaced = name.replaceAll("_", " ").replace(/\b(gpu(?=s?\b)|kv\b)/g, (letters) => letters.toUpperCase());
  return spaced.charAt(0).toUpperCase() + spaced.slice(1);
}

export const duration = measured((ms) => {
  if (ms === 0) return "0 s";
  if (ms < 10) return `${+ms.toFixed(1)} ms`;
  if (ms < 999.5) return `${whole(ms)} ms`;
  if (ms < 600_000) return `${figure(ms / 1000)} s`;
  return ms < 7_200_000 ? `${figure(ms / 60_000)} min` : `${figure(ms / 3_600_000)} h`;
});
export const seconds = measured((value) => duration(value * 1000));

export const bytes = measured((value) => {
  const power = Math.min(Math.floor(Math.log10(value || 1) / 3), 4);
  return `${figure(value / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
});

let timeZone, cents, fractions, ticks, fourPlaces;

export function useUnits(currency, billingZone) {
  timeZone = billingZone;
  const style = { style: "currency", currency };
  cents = numbers(style);
  fractions = numbers({ ...style, maximumSignificantDigits: 2 });
  fourPlaces = numbers({ ...style, minimumFractionDigits: 4 });
  ticks = numbers({ ...style, trailingZeroDisplay: "stripIfInteger" });
}

// The API's money is a decimal string, which Intl rounds without passing it through a float.
export const money = measured((amount) => (+amount && Math.abs(amount) < 0.01 ? fractions(amount) : cents(amount)));
export const moneyChange = (amount) => (amount > 0 ? `+${money(amount)}` : money(amount));
export const smallMoney = measured((amount) => (+amount && amount < 0.0001 ? fractions(amount) : fourPlaces(amount)));
export const moneyTick = (amount) => (amount && amount < 0.1 ? fractions(amount) : ticks(amount));

const CLOCK = { hour: "2-digit", minute: "2-digit" };

/** A time names its year unless that is the present one. */
const yearOf = (time) => (monthOf(time).slice(0, 4) === monthOf(Date.now()).slice(0, 4) ? undefined : "numeric");

function dayAndClock(options) {
  const parts = { month: "short", day: "numeric", ...CLOCK, timeZoneName: "short", ...options };
  const [thisYear, anotherYear] = [times(parts), times({ ...parts, year: "numeric" })];
  return measured((time) => (yearOf(new Date(time)) ? anotherYear : thisYear)(time));
}

export const clock = times(CLOCK);
export const second = times({ ...CLOCK, second: "2-digit", timeZoneName: "short" });
export const day = times({ month: "short", day: "numeric" });
export const date = times({ month: "short", day: "numeric", year: "numeric" });
export const shortMonth = times({ month: "short", year: "numeric" });
export const month = times({ month: "long", year: "numeric" });
export const billingMonth = (name) => month(fromClockText(`${name}-15`));
export const minute = dayAndClock();
export const instant = dayAndClock({ second: "2-digit" });
export const weekday = times({ weekday: "short", month: "short", day: "numeric" });

export function between({ since, until }) {
  const wholeDays = [since, until].every((time) => bucketStart("day", time) === +time);
  const short = !wholeDays && until - since < 2 * DAY_MS;
  const parts = {
    timeZone,
    year: yearOf(since),
    month: "short",
    day: "numeric",
    ...(short && { hour: "2-digit", minute: "2-digit", hourCycle: "h23" }),
  };
  // A range excludes its end, so one that ends at midnight ends with the day before.
  return new Intl.DateTimeFormat(LOCALE, parts).formatRange(since, short ? until : until - 1);
}

export const ago = measured((time) => {
  const elapsed = Math.max(0, Date.now() - new Date(time)) / 1000;
  if (elapsed < 5) return "just now";
  if (elapsed < 90) return `${whole(elapsed)} s ago`;
  if (elapsed < 5400) return `${whole(elapsed / 60)} min ago`;
  return elapsed < 172_800 ? `${whole(elapsed / 3600)} h ago` : `${whole(elapsed / 86_400)} days ago`;
});
