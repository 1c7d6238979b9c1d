// Stuck keys, the busiest keys, and where a key lives.

import { button, skip } from "./actions.js";
import { post } from "./api.js";
import { byId, h, note, show } from "./dom.js";
import { compact, counted, duration, keyText, printable } from "./format.js";
import { choose } from "./shards.js";

const BUSIEST_SHOWN = 5;
/** A member reports no more of a key than this. */
const REPORTED_CHARS = 200;
const STATES = {
  failing: "Its oldest message is being retried.",
  unanswered: "Its call has had no answer yet.",
  exhausted: "It has used its attempts, and waits for nsqshard keys retry.",
  postponed: "The handler has postponed it.",
  dropping: "Its messages are being dead-lettered.",
  paused: "Its shard is paused.",
  flowing: "The handler is working through them.",
};

/** The latest lookup: a key, with the error that it met or the shard count that it was made under. */
let found = null;
let redraw = () => {};

const mayBeCut = (key) => [...key].length >= REPORTED_CHARS;

const keyName = (key) => h("code", {}, keyText(key), mayBeCut(key) && "…");

export function showKeys(status, usable) {
  redraw = () => showKeys(status, usable);
  const stuck = status.members.flatMap((it) => it.stuck_keys).sort((a, b) => b.seconds - a.seconds);
  const busiest = status.members.flatMap((it) => it.busiest_keys).sort((a, b) => b.per_second - a.per_second);
  const list = (items, none) =>
    items.length ? h("ul", { class: "rows" }, items) : note(status.redacted ? "Keys need the token." : none);
  show(
    byId("stuck-list"),
    list(
      stuck.map((it) => stuckKey(it, usable)),
      "No key is stuck.",
    ),
  );
  const busy = busiest.slice(0, BUSIEST_SHOWN).map((it) => busyKey(it, busiest[0].per_second));
  show(byId("busiest-list"), list(busy, "No key is busy."));

  if (status.redacted || (found?.place && found.shardCount !== status.shard_count)) found = null;
  for (const control of byId("lookup-form").elements) control.disabled = status.redacted;
  byId("lookup-form").onsubmit = (event) => {
    event.preventDefault();
    locate(byId("key").value, status.shard_count);
  };
  const hint = status.redacted ? "This needs the token." : "Shows its shard, topic and owner.";
  show(byId("place"), found ? place(found, status, stuck, usable) : note(hint));
}

function stuckKey({ key, shard, seconds, error, keys, parked, state }, usable) {
  const isStuck = !state || state === "exhausted";
  const others = keys > 1 ? `, with ${counted(keys - 1, "other key")}` : "";
  return h(
    "li",
    { "data-key": key },
    h(
      "div",
      {},
      keyName(key),
      note(`for ${seconds ? duration(1000 * seconds) : "under 1 s"} on shard ${shard}${others}`),
      parked > 0 && note(`${counted(parked, "message")} parked`),
      state && note(STATES[state]),
      isStuck && h("p", { class: "bad" }, error === null ? "No answer yet" : printable(error)),
      isStuck && mayBeCut(key) && note("To skip it, enter the whole key under Find a key."),
    ),
    isStuck && !mayBeCut(key) && button(skip(key), usable),
  );
}

function busyKey({ key, per_second }, most) {
  return h(
    "li",
    { class: "busy" },
    keyName(key),
    h("progress", { value: per_second, max: most, "aria-hidden": true }),
    h("span", { class: "number" }, `${compact(per_second)}/s`),
  );
}

async function locate(key, shardCount) {
  try {
    found = { key, shardCount, place: await post("locate", { key }) };
    choose(found.place.shard);
  } catch (error) {
    found = { error };
  }
  redraw();
}

function place({ key, place, error }, status, stuck, usable) {
  if (error) return h("p", { class: "bad" }, `The lookup failed: ${printable(error.message)}`);
  const { shard, topic, home, owner } = status.shards[place.shard] ?? place;
  const facts = { Key: h("code", {}, keyText(key)), Shard: shard, Owner: owner ?? "none", Topic: topic, Home: home };
  return [
    h(
      "dl",
      {},
      Object.entries(facts).map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]),
    ),
    place.waiting &&
      note(`${counted(place.waiting.messages, "message")} waiting at the lookup. ${STATES[place.waiting.state]}`),
    stuck.some((it) => it.shard === shard) &&
      h("div", { class: "detail" }, note("Its shard has a stuck key."), button(skip(key), usable)),
  ];
}
