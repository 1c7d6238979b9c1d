// The members, the cordons of ids that are no longer members, and any lock-out of old versions.

import { cordon, promote, uncordon } from "./actions.js";
import { button } from "./buttons.js";
import { badge, byId, h, note, numberCell, show, table } from "./dom.js";
import { clock, compact, exact, printable, shardList, spaced } from "./format.js";
import { canLead, hasRecords, NO_RECORDS } from "./status.js";

export function showMembers(status, usable) {
  const hasStream = status.shard_count > 0;
  const figures = hasStream ? { Shards: "number", "Handled/s": "number" } : {};
  const gone = status.cordoned.filter((id) => !status.members.some((it) => it.id === id));
  const rows = [
    ...status.members.map((member) => present(member, status, usable)),
    ...gone.map((id) => absent(id, Object.keys(figures).length, usable)),
  ];
  const columns = { Member: "", Role: "", ...figures, Actions: "unseen" };
  const list = rows.length ? table(columns, rows) : note(hasRecords(status) ? "No member is known." : NO_RECORDS);
  // That of packed shards is a setting, and does not end by itself.
  const lockOuts = status.requirements.filter((it) => it.capability !== "packs");
  show(byId("member-list"), lockOuts.map(lockOut), h("div", { "data-key": "list" }, list));
}

function lockOut({ capability, since, roles, shards }) {
  const holders = [...roles.map((it) => `the ${it}`), ...(shards.length > 0 ? [shardList(shards)] : [])];
  return note(
    `Versions without the capability “${capability}” are locked out, so do not roll back to one: ` +
      `the state of ${holders.join(" and ")} has needed it since ${clock(since)}.`,
  );
}

function present(member, status, usable) {
  const { id } = member;
  const leads = id === status.leader;
  const troubles = ["cordoned", "leaving", "unfit", "locked_out"].filter((it) => member[it]);
  const figures = status.shard_count > 0 && [
    numberCell(exact(member.shards.length), member.shards.length === 1 ? "shard" : "shards"),
    numberCell(compact(member.handled_per_second), "handled/s"),
  ];
  const buttons = [
    button(promote(id), usable && !leads && status.leader !== null && canLead(member)),
    button(member.cordoned ? uncordon(id) : cordon(id, member.cordon_warning), usable),
  ];
  return h(
    "tr",
    { "data-key": id },
    h("th", { scope: "row" }, h("b", {}, id), note(member.admin), note(`version ${printable(member.version)}`)),
    h(
      "td",
      {},
      leads ? badge("leader", "accent") : badge("follower"),
      troubles.map((it) => [" ", badge(spaced(it), "warn")]),
      leads && status.leader_address && note(`at ${status.leader_address}`),
    ),
    figures,
    h("td", {}, (!status.served_by.standalone || member.cordoned) && h("div", { class: "buttons" }, buttons)),
  );
}

function absent(id, figures, usable) {
  return h(
    "tr",
    { "data-key": id },
    h("th", { scope: "row" }, h("b", {}, id)),
    h("td", { colspan: 1 + figures }, badge("gone"), " ", badge("cordoned", "warn")),
    h("td", {}, h("div", { class: "buttons" }, button(uncordon(id), usable))),
  );
}
