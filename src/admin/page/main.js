// Polls the status, and hands it to each panel.

import { button, drain, pause, resume, switchLeader } from "./actions.js";
import { getStatus, token } from "./api.js";
import { byId, h, show } from "./dom.js";
import { showEvents } from "./events.js";
import { counted } from "./format.js";
import { health, isOutOfDate, silence } from "./health.js";
import { showJobs } from "./jobs.js";
import { showKeys } from "./keys.js";
import { showLetters } from "./letters.js";
import { canLead, showMembers } from "./members.js";
import { sample, showPlots } from "./plots.js";
import { showShards } from "./shards.js";

// Each status costs every nsqd a reading of its stats, so a tab that nobody sees asks less often.
const INTERVAL_MS = { visible: 1000, hidden: 8000 };
const FINDINGS_SHOWN = 6;

let wake = () => {};
let tokenChanges = 0;

async function poll() {
  let status = null;
  let answeredAt = null;
  for (;;) {
    const askedAfter = tokenChanges;
    const answer = await getStatus().catch((error) => error);
    if (askedAfter !== tokenChanges) continue;
    if (answer instanceof Error) {
      showHealth(silence(status, answeredAt, answer), status);
    } else {
      [status, answeredAt] = [answer, Date.now()];
      if (!isOutOfDate(status)) sample(status, answeredAt);
      showHealth(health(status), status);
    }
    if (status) showPanels(status, status === answer && !isOutOfDate(status));
    await new Promise((resolve) => {
      wake = resolve;
      setTimeout(resolve, INTERVAL_MS[document.visibilityState]);
    });
  }
}

function showHealth({ tone, verdict, findings }, status) {
  document.title = [tone !== "good" && verdict, status?.cluster, "nsqshard"].filter(Boolean).join(" · ");
  byId("health").className = tone;
  show(byId("verdict"), verdict);
  const items = findings.map((it) => h("li", { class: it.tone }, h("span", {}, it.text)));
  const rest = items.splice(FINDINGS_SHOWN);
  const more = h("details", {}, h("summary", {}, `${rest.length} more`), h("ul", {}, rest));
  show(byId("findings"), items, rest.length > 0 && h("li", { "data-key": "more" }, more));
}

function showPanels(status, isCurrent) {
  const usable = isCurrent && !status.redacted;
  const hasStream = status.shard_count > 0;
  byId("panels").hidden = false;
  byId("panels").classList.toggle("stale", !isCurrent);
  for (const panel of document.querySelectorAll(".stream")) panel.hidden = !hasStream;
  showHeader(status, usable);
  showAccess(status);
  showMembers(status, usable);
  showJobs(status, usable);
  showEvents(status);
  if (!hasStream) return;
  showPlots();
  showShards(status, usable);
  showKeys(status, usable);
  showLetters(status, usable);
}

function showHeader(status, usable) {
  const { members, leader, shard_count, paused, draining, served_by } = status;
  const facts = [
    shard_count > 0 ? counted(shard_count, "shard") : "no stream",
    ...(served_by.standalone
      ? ["standalone"]
      : [counted(members.length, "member"), leader ? `led by ${leader}` : "no leader"]),
    `seen from ${served_by.id}`,
  ];
  show(byId("cluster"), status.cluster);
  show(byId("summary"), facts.join(" · "));

  const hasHeir = leader !== null && members.some((it) => it.id !== leader && canLead(it));
  const isHalted = paused || draining || status.shards.some((it) => it.paused);
  const controls = {
    pause: button(pause(), usable && !paused),
    drain: shard_count > 0 && button(drain(), usable && !draining),
    resume: button(resume(), usable && isHalted),
    switch: !served_by.standalone && button(switchLeader(), usable && hasHeir),
    lock: token.get() && !status.redacted && h("button", { onclick: () => useToken(null) }, "Lock"),
  };
  const shown = Object.entries(controls).filter(([, control]) => control);
  show(
    byId("controls"),
    shown.map(([key, control]) => h("span", { "data-key": key }, control)),
  );
}

function showAccess({ redacted, served_by }) {
  byId("access").hidden = !redacted;
  byId("token-form").hidden = !served_by.takes_token;
  const why = !served_by.takes_token
    ? `Keys, notices, events and the controls are locked: ${served_by.refusal}.`
    : token.get()
      ? "That token was refused."
      : "Keys, notices, events and the controls need the admin token.";
  show(byId("access-text"), why);
}

function useToken(value) {
  if (value) token.set(value);
  else token.forget();
  tokenChanges += 1;
  wake();
}

byId("token-form").onsubmit = (event) => {
  event.preventDefault();
  useToken(byId("token").value.trim());
  event.target.reset();
};
document.onvisibilitychange = () => wake();
// A page that has stopped must not go on saying that all is well.
poll().catch((error) => {
  const findings = [{ tone: "bad", text: `Reload it. The cause: ${error}` }];
  showHealth({ tone: "bad", verdict: "This page has stopped", findings }, null);
  byId("panels").classList.add("stale");
});
