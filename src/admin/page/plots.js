// Rate, backlog and latency, over the minutes that the page has been open.

import { byId, h, show } from "./dom.js";
import { compact, duration, sum } from "./format.js";

const SHORTEST_SPAN_MS = 60_000;
const LONGEST_SPAN_MS = 600_000;
/** Samples further apart than this are not joined. */
const GAP_MS = 10_000;

const total = (field) => (status) => sum(status.members.map((member) => member[field]));

const backlog = (field) => (status) =>
  status[field].some((it) => it.backlog !== null) ? sum(status[field].map((it) => it.backlog)) : null;

const meanMs = (latency, rate) => (status) => {
  const members = status.members.filter((member) => member[latency] !== null);
  const weight = (member) => Math.max(1, member[rate]);
  return members.length ? sum(members.map((it) => it[latency] * weight(it))) / sum(members.map(weight)) / 1000 : null;
};

/** No scale ends below `lowestTop`, so that tiny values do not fill the plot. */
const PLOTS = {
  rate: {
    title: "Messages a second",
    format: compact,
    lowestTop: 10,
    series: { handled: total("handled_per_second"), routed: total("routed_per_second") },
  },
  backlog: {
    title: "Backlog",
    format: compact,
    lowestTop: 100,
    series: { "on shards": backlog("shards"), "to route": backlog("sources") },
  },
  latency: {
    title: "Mean latency",
    format: duration,
    lowestTop: 10,
    series: {
      "to handle": meanMs("handle_latency_us", "handled_per_second"),
      "to route": meanMs("route_latency_us", "routed_per_second"),
    },
  },
};

const samples = [];

export function sample(status, at) {
  const read = ([id, plot]) => [id, Object.values(plot.series).map((measure) => measure(status))];
  samples.push({ at, ...Object.fromEntries(Object.entries(PLOTS).map(read)) });
  while (at - samples[0].at > LONGEST_SPAN_MS) samples.shift();
}

export function showPlots() {
  const now = samples.at(-1)?.at ?? 0;
  const age = now - (samples[0]?.at ?? 0);
  const span = Math.max(1, Math.ceil(age / SHORTEST_SPAN_MS)) * SHORTEST_SPAN_MS;
  for (const [id, { title, format, lowestTop, series }] of Object.entries(PLOTS)) {
    const top = roundedUp(Math.max(lowestTop, ...samples.flatMap((it) => it[id])));
    const names = Object.keys(series);
    const figures = names.map((name, n) => {
      const value = samples.at(-1)?.[id][n] ?? null;
      return h("li", { class: `series-${n}` }, h("b", {}, value === null ? "–" : format(value)), " ", name);
    });
    const lines = names.map((_, n) => {
      const points = samples.map((it) => ({ at: it.at, value: it[id][n] }));
      return h("path", { class: `series-${n}`, d: trace(points, now, span, top) });
    });
    const label = `${title} over the last ${duration(span)}, on a scale up to ${format(top)}`;
    const frame = { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": label };
    show(
      byId(id),
      h("h2", {}, title),
      h("ul", { class: "figures" }, figures),
      h("div", { class: "plot" }, h("span", {}, format(top)), h("svg", frame, lines.reverse())),
      h("div", { class: "axis" }, h("span", {}, `${span / 60_000} min ago`), h("span", {}, "now")),
    );
  }
}

/** Rounds up to 1, 2 or 5 times a power of ten. */
function roundedUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 5, 10].map((step) => step * power).find((top) => top >= value);
}

function trace(points, now, span, top) {
  const steps = points.map(({ at, value }, n) => {
    if (value === null) return "";
    const place = `${(100 - (100 * (now - at)) / span).toFixed(2)} ${(100 - (100 * value) / top).toFixed(1)}`;
    const before = points[n - 1];
    // A line of no length draws a lone sample as a dot.
    return before && before.value !== null && at - before.at < GAP_MS ? `L${place}` : `M${place}h0`;
  });
  return steps.join("");
}
