// The cluster's recent events, newest first.

import { badge, byId, h, note, show } from "./dom.js";
import { clock, printable } from "./format.js";

const TONES = { election: "accent", failover: "bad", loss: "bad", recovery: "warn", restart: "warn", reshard: "accent" };

export function showEvents({ events, redacted }) {
  const item = ({ time, kind, text }) =>
    h(
      "li",
      { "data-key": `${time} ${text}` },
      h("time", { datetime: time }, clock(time)),
      h("span", {}, badge(kind, TONES[kind])),
      h("span", {}, printable(text)),
    );
  const none = note(redacted ? "Events need the token." : "Nothing has happened yet.");
  show(byId("event-list"), events.length ? h("ol", { class: "events" }, events.map(item)) : none);
}
