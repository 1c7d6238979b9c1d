// What is wrong with the cluster, if anything, judged from one status.

import { clock, counted, printable, shardList } from "./format.js";
import { endedBadly, lastRun } from "./jobs.js";

const VERDICTS = { bad: "Work is held up", warn: "Needs attention", good: "All is well" };

export const isOutOfDate = (status) => !status.served_by.joined;

export function silence(status, answeredAt, error) {
  const texts = status
    ? [
        `What is shown is from ${clock(answeredAt)}. This page keeps trying.`,
        !status.served_by.standalone && "The cluster may be well: every other member serves this page too.",
      ]
    : [`This page keeps trying: ${error.message}.`];
  return {
    tone: "bad",
    verdict: `${status?.served_by.id ?? "The member"} is not answering`,
    findings: texts.filter(Boolean).map((text) => ({ tone: "bad", text })),
  };
}

export function health(status) {
  if (isOutOfDate(status)) {
    const texts = status.redacted ? ["What is shown may be out of date."] : status.notices;
    const findings = texts.map((text) => ({ tone: "bad", text: printable(text) }));
    return { tone: "bad", verdict: `${status.served_by.id} is not in the cluster`, findings };
  }
  const tagged = (tone, texts) => texts.filter(Boolean).map((text) => ({ tone, text: printable(text) }));
  const findings = [...tagged("bad", faults(status)), ...tagged("warn", warnings(status))];
  const tone = findings[0]?.tone ?? "good";
  return { tone, verdict: status.paused && tone === "warn" ? "Paused" : VERDICTS[tone], findings };
}

const isResharding = ({ reshard }) => reshard && !["done", "failed"].includes(reshard.step);

function noticesOf({ members }, asFaults) {
  const isFault = (member, n) => member.notice_kinds?.[n]?.kind === "mostly_keyless";
  return members.flatMap((it) => it.notices.filter((_, n) => isFault(it, n) === asFaults).map((text) => `${it.id}: ${text}`));
}

function faults(status) {
  const mayRest = status.paused || status.draining || isResharding(status);
  const unowned = status.reshard?.step === "releasing" ? [] : status.unowned_shards;
  const down = status.homes.filter((it) => !it.up).map((it) => it.home);
  return [
    !status.leader && "There is no leader",
    status.leader && status.shard_count > 0 && !status.routing && !mayRest && "Nothing is being routed",
    unowned.length > 0 && `No member owns ${shardList(unowned)}`,
    down.length > 0 && `No answer from the nsqd at ${down.join(", ")}`,
    ...noticesOf(status, true),
  ];
}

function mixedVersions(members) {
  const versions = [...new Set(members.map((it) => it.version))].sort();
  const share = (version) => `${version} on ${counted(members.filter((it) => it.version === version).length, "member")}`;
  return versions.length > 1 && `Mixed versions: ${versions.map(share).join(", ")}`;
}

function warnings(status) {
  const { members, reshard } = status;
  const paused = status.paused ? [] : status.shards.filter((it) => it.paused).map((it) => it.shard);
  const failed = status.jobs.filter((job) => endedBadly(lastRun(job)));
  const unready =
    status.shard_count > 0 && members.some((it) => it.consumes) ? members.filter((it) => !it.consumes) : [];
  return [
    status.paused && "The cluster is paused",
    status.draining && "A drain has stopped routing",
    paused.length > 0 && `Paused: ${shardList(paused)}`,
    isResharding(status) && `Resharding from ${reshard.from} to ${counted(reshard.to, "shard")}: ${reshard.step}`,
    status.leader && status.leader_epoch === null && `${status.leader} is elected, but not yet promoted`,
    status.cordoned.length > 0 && `Cordoned: ${status.cordoned.join(", ")}`,
    ...members.filter((it) => it.unfit).map((it) => `${it.id} is unfit to lead`),
    mixedVersions(members),
    ...members.filter((it) => it.locked_out).map((it) => `${it.id} is locked out, and does no work`),
    ...unready.map((it) => `${it.id} has no handler that is ready`),
    ...failed.map((job) => `The last run of ${job.name} did not succeed`),
    status.redacted_notices > 0 && `Hidden without the token: ${counted(status.redacted_notices, "notice")}`,
    ...status.notices,
    ...noticesOf(status, false),
  ];
}
