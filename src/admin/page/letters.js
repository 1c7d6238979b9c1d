// Dead letters. They are read only on request, since that takes them in flight for a moment.

import { post } from "./api.js";
import { byId, h, note, show } from "./dom.js";
import { clock, counted, exact, keyText, printable, sum } from "./format.js";

const BODY_CHARS = 2000;
// A listing reads every letter, so its time grows with their number.
const LISTING_TIMEOUT_MS = 3_600_000;

/** Null, or one of `{reading}`, `{error}` and the route's answer with its time. */
let listing = null;

export function showLetters(status, usable) {
  if (status.redacted) listing = null;
  const mayList = usable && !listing?.reading;
  const list = async () => {
    listing = { reading: true };
    showLetters(status, usable);
    listing = await post("dead-letters", {}, LISTING_TIMEOUT_MS).then(
      (answer) => ({ ...answer, at: Date.now() }),
      (error) => ({ error }),
    );
  };
  byId("list-letters").setAttribute("aria-disabled", !mayList);
  byId("list-letters").onclick = mayList ? list : null;
  const made = sum(status.members.map((member) => member.dead_lettered));
  const tally = `The running members have set aside ${counted(made, "message")}.`;
  show(byId("letter-list"), listing ? letters(listing) : note(tally));
}

function letters({ reading, error, letters, total, failures, warnings = [], at }) {
  if (reading) return note("Reading…");
  if (error) return h("p", { class: "bad" }, `They could not be read: ${printable(error.message)}`);
  const gaps = [...failures, ...warnings];
  const count = counted(total, "dead letter");
  const found = total ? `At least ${count}` : "None found";
  const summary = gaps.length ? `${found} at ${clock(at)}, but not all could be read.` : `${count} at ${clock(at)}.`;
  const oldest = `These are the oldest ${exact(letters.length)}${gaps.length ? " that were read" : ""}.`;
  return [
    note(total > letters.length ? `${summary} ${oldest}` : summary),
    gaps.map((gap) => h("p", { class: "bad" }, printable(gap))),
    h("ul", { class: "rows" }, letters.map(letter)),
  ];
}

function letter({ id, nsqd, timestamp, key, why, body, body_base64 }) {
  const summary = h(
    "summary",
    {},
    h("time", {}, clock(timestamp / 1e6)),
    " ",
    key !== null && [h("code", {}, keyText(key)), " "],
    h("span", { class: "muted" }, printable(why ?? "cause unknown")),
  );
  const origin = note(`${id} on ${nsqd}${body === undefined ? ", in base64" : ""}`);
  const text = h("pre", {}, printable(body ?? body_base64, BODY_CHARS));
  return h("li", { "data-key": `${nsqd} ${id}` }, h("details", {}, summary, text, origin));
}
