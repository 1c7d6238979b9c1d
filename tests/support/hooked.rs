//! Members whose leadership hooks keep one journal, and can be made to wait or fail.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;

use super::member::Member;
use super::process::{NSQSHARD, ROOT, Scratch};
use super::proxy::Link;
use super::servers::Etcd;
use super::{HTTP, get, wait_for, wait_until};

/// One line of `tests/data/hook.sh`.
#[derive(Clone, Debug)]
pub struct Note {
    /// Its place in the journal.
    pub line: usize,
    /// Such as `a promote starts`.
    pub what: String,
    pub epoch: u64,
    pub leader: String,
    pub address: String,
}

pub struct Hooks(PathBuf);

impl Hooks {
    pub fn new(scratch: &Scratch) -> Self {
        Self(scratch.write("journal", ""))
    }

    /// The `leadership` section, with the three `on_` hooks. In `more`, `PROBE` and `RANK` stand
    /// for those commands.
    pub fn section(&self, more: &str) -> String {
        let folder = self.0.parent().unwrap();
        let run = |hook| {
            format!("[{:?}, {folder:?}, {hook}]", Path::new(ROOT).join("tests/data/hook.sh"))
        };
        let more = more.replace("PROBE", &run("probe")).replace("RANK", &run("rank"));
        let [promote, demote, follow] = ["promote", "demote", "follow"].map(run);
        format!(
            "leadership: {{on_promote: {promote}, on_demote: {demote}, on_follow: {follow}, {more}}}\n"
        )
    }

    /// Sets a switch, such as `a.demote.hold`.
    pub fn set(&self, switch: &str) {
        fs::write(self.0.with_file_name(switch), "").unwrap();
    }

    pub fn clear(&self, switch: &str) {
        fs::remove_file(self.0.with_file_name(switch)).unwrap();
    }

    pub fn rank(&self, id: &str, rank: impl ToString) {
        fs::write(self.0.with_file_name(format!("{id}.rank.print")), rank.to_string()).unwrap();
    }

    pub fn journal(&self) -> Vec<Note> {
        let note = |(line, text): (usize, &str)| {
            let words: Vec<_> = text.strip_suffix('\n')?.split(' ').collect();
            Some(Note {
                line,
                what: words[..3].join(" "),
                epoch: words[3].parse().unwrap(),
                leader: words[4].to_owned(),
                address: words[5].to_owned(),
            })
        };
        let text = fs::read_to_string(&self.0).unwrap();
        text.split_inclusive('\n').enumerate().filter_map(note).collect()
    }

    /// The notes that contain `what`.
    pub fn all(&self, what: &str) -> Vec<Note> {
        self.journal().into_iter().filter(|note| note.what.contains(what)).collect()
    }

    /// Waits for the `n`th such note, counting from 1.
    #[track_caller]
    pub fn nth(&self, n: usize, what: &str) -> Note {
        wait_for(&format!("{what:?} #{n}"), || self.all(what).into_iter().nth(n - 1))
    }

    /// Waits for `n` more such notes.
    #[track_caller]
    pub fn more(&self, n: usize, what: &str) {
        self.nth(self.all(what).len() + n, what);
    }

    /// Who has begun a promotion, in order.
    pub fn promotions(&self) -> String {
        self.all("promote starts").iter().map(|note| &note.what[..1]).collect()
    }

    /// Epochs rise, and each leader's demotion has come and gone before the next promotion starts.
    #[track_caller]
    pub fn assert_one_leader_at_a_time(&self) {
        let (journal, promotions) = (self.journal(), self.all("promote starts"));
        assert!(promotions.len() > 1, "the leader never changed");
        for (old, new) in promotions.iter().zip(&promotions[1..]) {
            let mut own = journal
                .iter()
                .filter(|note| note.epoch == old.epoch && note.what.contains("mote "));
            let last = own.next_back().unwrap();
            assert!(old.epoch < new.epoch, "{old:?}, then {new:?}");
            assert!(last.what.contains("demote") && last.line < new.line, "{last:?} and {new:?}");
        }
    }
}

/// A cluster with etcd alone, of the real binary. Member `a` advertises `db-a`.
pub struct Hooked {
    pub members: BTreeMap<String, Member>,
    pub etcd: Etcd,
    pub hooks: Hooks,
    pub config: PathBuf,
    /// Whether members started from now on have one each.
    pub state_files: bool,
    pub scratch: Scratch,
}

impl Hooked {
    /// `settings` are for [`Hooks::section`].
    pub fn new(ttl: u64, settings: &str) -> Self {
        let scratch = Scratch::new();
        let (etcd, hooks) = (Etcd::start(&scratch, 1), Hooks::new(&scratch));
        etcd.record_an_earlier_leader();
        let config = format!(
            "cluster: test\netcd: {{endpoints: ['{}'], lease_ttl: {ttl}s}}\n{}",
            etcd.nodes[0].tcp,
            hooks.section(settings)
        );
        let config = scratch.write("config.yaml", config);
        Self { members: BTreeMap::new(), etcd, hooks, config, state_files: false, scratch }
    }

    /// Starts a member for each letter, and waits until the first leads and the others follow.
    pub fn led_by_first(mut self, ids: &str) -> Self {
        self.start(&ids[..1]);
        self.wait_for_leader(&ids[..1]);
        ids[1..].chars().for_each(|id| self.start(&id.to_string()));
        ids[1..].chars().for_each(|id| _ = self.hooks.nth(1, &format!("{id} follow ends")));
        self.wait_until_fit(&ids[1..]);
        let is_ready = |member: &Member| get(&member.admin, "/readyz").is_some();
        wait_until("members to be ready", || self.members.values().all(is_ready));
        self
    }

    pub fn spawn(&self, id: &str) -> Member {
        self.spawn_behind(id, Link::Open)
    }

    pub fn spawn_behind(&self, id: &str, link: Link) -> Member {
        let mut command = self.command(&["run", "--id", id]);
        command.env("NSQSHARD_LEADERSHIP__ADVERTISE", format!("db-{id}"));
        if self.state_files {
            command
                .env("NSQSHARD_LEADERSHIP__STATE_FILE", self.scratch.path(&format!("{id}.state")));
        }
        Member::start(&mut command, &self.etcd, link, self.scratch.path(&format!("{id}.log")))
    }

    pub fn start(&mut self, id: &str) {
        assert!(self.members.insert(id.to_owned(), self.spawn(id)).is_none());
    }

    pub fn kill(&mut self, id: &str) {
        self.members.remove(id).unwrap();
    }

    pub fn link(&self, id: &str, link: Link) {
        self.members[id].set_etcd_links(link);
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(NSQSHARD);
        command.arg("--config").arg(&self.config).args(arguments);
        command
    }

    /// Whether the command succeeded, and all that it printed.
    pub fn run(&self, arguments: &[&str]) -> (bool, String) {
        let Output { status, stdout, stderr } = self.command(arguments).output().unwrap();
        (status.success(), String::from_utf8([stdout, stderr].concat()).unwrap())
    }

    /// The status and body of a member's `GET /leader`.
    pub fn ask(&self, id: &str) -> (u16, Value) {
        let url = format!("http://{}/leader", self.members[id].admin);
        let answer = wait_for("an answer", || HTTP.get(&url).send().ok());
        (answer.status().as_u16(), answer.json().unwrap())
    }

    #[track_caller]
    pub fn steer(&self, id: &str, command: &Value) {
        let url = format!("http://{}/v1/steer", self.members[id].admin);
        HTTP.post(url).json(command).send().unwrap().error_for_status().unwrap();
    }

    /// Waits until `id` is promoted and says so. Returns its epoch.
    #[track_caller]
    pub fn wait_for_leader(&self, id: &str) -> u64 {
        wait_for(&format!("{id} to lead"), || {
            let (status, body) = self.ask(id);
            (status == 200).then(|| body["epoch"].as_u64().unwrap())
        })
    }

    /// Waits until the member of each letter is a candidate.
    #[track_caller]
    pub fn wait_until_fit(&self, ids: &str) {
        wait_until("members to be fit", || {
            let mut records = ids.chars().map(|id| self.etcd.record(&format!("members/{id}")));
            records.all(|record| !record.is_null() && record["unfit"].is_null())
        });
    }

    /// Waits until `id`'s status shows `text`.
    #[track_caller]
    pub fn wait_for_notice(&self, id: &str, text: &str) {
        let shows =
            || get(&self.members[id].admin, "/v1/status").is_some_and(|it| it.contains(text));
        wait_until(&format!("{text:?} in the status"), shows);
    }
}
