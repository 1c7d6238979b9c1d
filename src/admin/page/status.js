// What several panels need to know about a status.

/** Whether what came from etcd may have changed since. */
export const isOutOfDate = ({ served_by }) => !served_by.joined || !served_by.etcd.answers;

/** If not, its members, owners, jobs and events are unknown, though they look empty. */
export const hasRecords = ({ served_by }) => served_by.etcd.age_seconds !== null;

export const NO_RECORDS = "Unknown until etcd answers.";

export const isResharding = ({ reshard }) => reshard !== null && !["done", "failed"].includes(reshard.step);

export const stuckKeys = ({ members }) => members.flatMap((it) => it.stuck_keys);

/** Otherwise the key is only parked or postponed. A member's report leaves out the first two states. */
export const isStuck = ({ state }) => !state || ["failing", "unanswered", "exhausted"].includes(state);

export const canLead = (member) => !member.cordoned && !member.leaving && !member.locked_out && !member.unfit;

/** The status as the member serves it without the token. */
export const redacted = (status) => ({
  ...status,
  redacted: true,
  redacted_notices: status.redacted_notices + status.problems.length,
  notices: [],
  problems: [],
  events: [],
  members: status.members.map((it) => ({ ...it, notices: [], stuck_keys: [], busiest_keys: [] })),
  reshard: status.reshard && { ...status.reshard, detail: "" },
  jobs: status.jobs.map((job) => ({ ...job, history: job.history.map((run) => ({ ...run, output: "" })) })),
});
