// Figures, times and users' text, as people read them.

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const UNSEEN = /[\p{Cc}\p{Bidi_Control}\u200b\u2028\u2029\ufeff]/gu;

export const sum = (numbers) => numbers.reduce((total, number) => total + (number ?? 0), 0);

export const exact = (number) => number.toLocaleString("en");

export const compact = (number) => COMPACT.format(number).replace("K", "k");

export const counted = (number, noun) => `${exact(number)} ${noun}${number === 1 ? "" : "s"}`;

export function duration(ms) {
  if (ms < 999.5) return `${ms < 10 ? Number(ms.toFixed(1)) : Math.round(ms)} ms`;
  const seconds = ms / 1000;
  if (seconds < 120) return `${seconds < 10 ? Number(seconds.toFixed(1)) : Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

/** In the reader's time zone, with the day unless it is today. */
export function clock(time) {
  const date = new Date(time);
  const hour = date.toLocaleTimeString("en", { hourCycle: "h23" });
  if (date.toDateString() === new Date().toDateString()) return hour;
  const year = date.getFullYear() === new Date().getFullYear() ? undefined : "numeric";
  return `${date.toLocaleDateString("en", { year, month: "short", day: "numeric" })} ${hour}`;
}

/** `[0, 1, 2, 5]` reads as `0–2, 5`. */
export function ranges(shards) {
  const runs = [];
  for (const shard of shards) {
    if (runs.at(-1)?.[1] === shard - 1) runs.at(-1)[1] = shard;
    else runs.push([shard, shard]);
  }
  const shown = runs.slice(0, 8).map(([first, last]) => (first === last ? first : `${first}–${last}`));
  return shown.join(", ") + (runs.length > shown.length ? ", …" : "");
}

export const shardList = (shards) => `${shards.length === 1 ? "shard" : "shards"} ${ranges(shards)}`;

/** Spells out characters that would hide, or would turn the text around them backwards. */
export function printable(text, limit = 500) {
  const shown = text.slice(0, limit).replace(UNSEEN, (it) => `\\u{${it.codePointAt(0).toString(16)}}`);
  return text.length > limit ? `${shown}…` : shown;
}

export const keyText = (key) => printable(key) || '""';
