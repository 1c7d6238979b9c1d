//! Services that hooks and jobs leave running, and that write to the output they inherited.

use std::fs;
use std::path::Path;

use crate::support::hooked::Hooked;
use crate::support::wait_until;

/// The service writes more than a pipe holds before each beat. It ends with its folder, or when
/// `run` is removed. The starter waits while there is a `hold`.
const STARTER: &str = r#"cd "$(dirname "$0")"
mkdir started 2>/dev/null || exit 0
setsid sh -c 'while [ -e run ]; do
    printf "%70000s\n" out; printf "%70000s\n" err >&2; echo >>beats; sleep 0.02
done' &
until [ -e beats ]; do sleep 0.02; done
while [ -e hold ]; do sleep 0.02; done"#;

/// Adds `settings`, in which `START` is the command that starts the service.
fn cluster_with(settings: &str) -> Hooked {
    let cluster = Hooked::new(30, "");
    let start = format!("[sh, {:?}]", cluster.scratch.write("start.sh", STARTER));
    cluster.scratch.write("run", "");
    let config = fs::read_to_string(&cluster.config).unwrap();
    cluster.scratch.write("config.yaml", config + &settings.replace("START", &start));
    cluster
}

#[track_caller]
fn wait_for_beats(cluster: &Hooked) {
    let beats = || fs::read(cluster.scratch.path("beats")).unwrap_or_default().len();
    let before = beats();
    wait_until("the service to go on", || beats() >= before + 10);
}

/// How many processes have inherited the member's environment.
fn descendants(mark: &Path) -> usize {
    let environments = fs::read_dir("/proc").unwrap().flatten();
    let environments = environments.filter_map(|it| fs::read(it.path().join("environ")).ok());
    environments.filter(|it| String::from_utf8_lossy(it).contains(mark.to_str().unwrap())).count()
}

#[test]
fn a_service_that_on_promote_started_outlives_a_restart_and_leaves_nothing_behind() {
    let mut cluster = cluster_with("leadership.on_promote: START");
    cluster.state_files = true;
    cluster.start("a");
    let epoch = cluster.wait_for_leader("a");
    cluster.members["a"].process.freeze();
    wait_for_beats(&cluster);
    cluster.kill("a");
    wait_for_beats(&cluster);
    cluster.start("a");
    assert_eq!(cluster.wait_for_leader("a"), epoch);
    assert!(cluster.members.get_mut("a").unwrap().process.terminate().success());
    wait_for_beats(&cluster);

    let mark = cluster.scratch.path("a.state");
    assert!(descendants(&mark) > 0);
    fs::remove_file(cluster.scratch.path("run")).unwrap();
    wait_until("every process to end", || descendants(&mark) == 0);
}

#[test]
fn a_service_outlives_a_member_that_dies_during_the_hook_that_started_it() {
    for settings in ["leadership.on_promote: START", "leadership.probe: {run: START, timeout: 1m}"]
    {
        let mut cluster = cluster_with(settings);
        cluster.scratch.write("hold", "");
        cluster.start("a");
        wait_for_beats(&cluster);
        cluster.kill("a");
        wait_for_beats(&cluster);
    }
}

#[test]
fn a_daemon_that_a_finished_job_left_outlives_the_member() {
    let settings = "jobs: [{name: j, schedule: '0 0 1 1 *', run: START}]";
    let mut cluster = cluster_with(settings);
    cluster.start("a");
    cluster.wait_for_leader("a");
    let (has_succeeded, printed) = cluster.run(&["jobs", "run", "j", "--wait"]);
    assert!(has_succeeded, "{printed}");
    wait_for_beats(&cluster);
    cluster.kill("a");
    wait_for_beats(&cluster);
}
