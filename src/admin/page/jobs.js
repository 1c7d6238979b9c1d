// Jobs: what is running, what comes next, and how the past runs ended.

import { button, runJob } from "./actions.js";
import { badge, byId, h, note, show, table } from "./dom.js";
import { clock, counted, duration, exact, printable } from "./format.js";

const TONES = { succeeded: "good", missed: "warn" };

export const lastRun = (job) => job.history.find((run) => run.outcome !== "missed");

export const endedBadly = (run) => run !== undefined && run.outcome !== "succeeded";

export function showJobs(status, usable) {
  byId("jobs").hidden = status.jobs.length === 0;
  const columns = { Job: "", Now: "", "Past runs": "wide", Actions: "unseen" };
  const mayRun = usable && status.leader !== null && !status.paused;
  show(
    byId("job-list"),
    table(
      columns,
      status.jobs.map((job) => row(job, mayRun)),
    ),
  );
}

function row(job, mayRun) {
  return h(
    "tr",
    { "data-key": job.name },
    h("th", { scope: "row" }, h("b", {}, job.name), note(job.schedule ?? "no schedule")),
    h("td", {}, now(job)),
    h("td", {}, job.history.length ? history(job) : note("none")),
    h("td", {}, h("div", { class: "buttons" }, button(runJob(job.name), mayRun && !job.running && !job.due))),
  );
}

function now({ running, due, next_fire }) {
  if (!running) return due ? badge("due", "accent") : note(next_fire ? `next at ${clock(next_fire)}` : "idle");
  const { items, items_remaining, members } = running;
  const on = members.length > 3 ? counted(members.length, "member") : members.join(", ");
  return [
    h("p", {}, badge("running", "accent"), on && ` on ${on}`),
    items > 1 && [
      h("progress", { value: items - items_remaining, max: items, "aria-label": "Items finished" }),
      note(`${exact(items_remaining)} of ${counted(items, "item")} remaining`),
    ],
  ];
}

function history(job) {
  const entry = (run) => h("li", { "data-key": run.number }, h("div", {}, brief(run), more(run)));
  return h(
    "details",
    {},
    h("summary", {}, brief(lastRun(job) ?? job.history[0])),
    h("ul", { class: "rows" }, job.history.map(entry)),
  );
}

function brief({ outcome, fire_time, duration_ms }) {
  const took = outcome === "missed" ? "" : `, took ${duration(duration_ms)}`;
  return [badge(outcome.replace("_", " "), TONES[outcome] ?? "bad"), ` ${clock(fire_time)}${took}`];
}

function more(run) {
  const facts = [
    run.member && `on ${run.member}`,
    run.exit_status && `exit status ${run.exit_status}`,
    run.attempts > 1 && counted(run.attempts, "attempt"),
    run.items && counted(run.items, "item"),
    run.failed_items && `${exact(run.failed_items)} failed`,
    run.reissued_items && `${exact(run.reissued_items)} given out again`,
    run.missed_fires && `${counted(run.missed_fires, "fire")} missed: ${run.missed_because}`,
  ];
  const lines = run.output.trimEnd().split("\n");
  const output = run.output !== "" && h("pre", {}, lines.map((line) => printable(line)).join("\n"));
  return [note(facts.filter(Boolean).join(", ")), output];
}
