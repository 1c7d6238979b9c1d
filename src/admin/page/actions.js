// Every button that changes the cluster: what it asks first, what it sends, and what it says afterwards.

import { post } from "./api.js";
import { byId, h, show } from "./dom.js";
import { keyText, printable } from "./format.js";

const OUTCOME_SHOWN_MS = 6000;

const steer = (command, done) => async () => {
  await post("steer", command);
  return done;
};

export const pause = (shard) => ({
  label: "Pause",
  of: shard === undefined ? "the cluster" : `shard ${shard}`,
  consequence:
    shard === undefined
      ? "Routing, handlers and jobs stop until you resume. Messages wait in nsqd."
      : "Its messages wait in nsqd until you resume it.",
  run: steer({ action: "pause", shard }, "Paused."),
});

export const resume = (shard) => ({
  label: "Resume",
  of: shard === undefined ? "the cluster" : `shard ${shard}`,
  run: steer({ action: "resume", shard }, "Resumed."),
});

export const drain = () => ({
  label: "Drain",
  of: "the shards",
  consequence: "Routing stops until you resume, and the shards run empty. New messages wait on the source topics.",
  run: steer({ action: "drain" }, "Routing is stopping."),
});

export const cordon = (member) => ({
  label: "Cordon",
  of: member,
  consequence: "It hands over its work and any leadership, and is given neither until you uncordon it.",
  run: steer({ action: "cordon", member }, `Cordoned ${member}.`),
});

export const uncordon = (member) => ({
  label: "Uncordon",
  of: member,
  run: steer({ action: "uncordon", member }, `Uncordoned ${member}.`),
});

export const promote = (to) => ({
  label: "Promote",
  of: to,
  consequence: `The leader steps down, and then ${to} leads. Any leadership hooks run.`,
  run: steer({ action: "transfer_leader", to }, `Asked the leader to hand over to ${to}.`),
});

export const switchLeader = () => ({
  label: "Switch leader",
  consequence: "The leader steps down, and then another member is elected. Any leadership hooks run.",
  run: steer({ action: "transfer_leader" }, "Asked the leader to step down."),
});

export const runJob = (name) => ({
  label: "Run",
  of: name,
  consequence: "It starts now, whatever its schedule.",
  run: steer({ action: "run_job", name }, `Asked for a run of ${name}.`),
});

export const skip = (key) => ({
  label: "Skip",
  of: keyText(key),
  consequence: "The message that this key is stuck on becomes a dead letter, and the key moves on.",
  run: async () => {
    const { skipped } = await post("skip", { key });
    return skipped ? "The message is now a dead letter." : "That key is not stuck, so nothing was skipped.";
  },
});

/** A button that is not `usable` stays focusable, so that the keyboard keeps its place. */
export function button(action, usable) {
  const name = [action.label, action.of].filter(Boolean).join(" ");
  const onclick = usable ? () => perform(action, name) : null;
  return h("button", { "aria-label": name, "aria-disabled": !usable, onclick }, action.label);
}

async function perform(action, name) {
  if (action.consequence && !(await confirmed(action, name))) return;
  tell(`${name}…`, "busy");
  try {
    tell(await action.run(), "good");
  } catch (error) {
    tell(`${name} failed: ${printable(error.message)}`, "bad");
  }
}

function confirmed(action, name) {
  const dialog = byId("confirm");
  show(byId("question"), `${name}?`);
  show(byId("consequence"), action.consequence);
  show(byId("proceed"), action.label);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      if (dialog.open) return;
      // The message may name a key, which must not stay on the page once the token is gone.
      show(byId("question"));
      resolve(dialog.returnValue === "yes");
    };
  });
}

let fading;

/** A failure stays until it is dismissed. */
function tell(text, tone) {
  const clear = () => show(byId("outcome"));
  const dismiss = tone === "bad" && h("button", { onclick: clear }, "Dismiss");
  show(byId("outcome"), h("p", { class: tone }, h("span", {}, text), dismiss));
  clearTimeout(fading);
  if (tone === "good") fading = setTimeout(clear, OUTCOME_SHOWN_MS);
}
