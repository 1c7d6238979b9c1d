//! Child processes that end when they are dropped, and the folder that holds their output.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{LazyLock, Mutex};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::{wait_for, wait_until};

pub const NSQSHARD: &str = env!("CARGO_BIN_EXE_nsqshard");
pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// A pinned server or tool, built on first use. A name such as `nsqd-1.2.1` is an older server.
pub fn tool(name: &'static str) -> Command {
    if name.contains('-') {
        return older_server(name);
    }
    static BUILT: LazyLock<()> = LazyLock::new(|| {
        let built = Command::new(Path::new(ROOT).join("scripts/build-servers")).status();
        assert!(built.unwrap().success(), "the servers did not build; is Go installed?");
    });
    *BUILT;
    Command::new(Path::new(ROOT).join(".tools/bin").join(name))
}

fn older_server(name: &'static str) -> Command {
    static BUILT: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let binary = Path::new(ROOT).join(".tools/bin").join(name);
    let mut built = BUILT.lock().unwrap();
    if built.insert(name) {
        let mut build = Command::new("go");
        build.current_dir(Path::new(ROOT).join("scripts/servers/older").join(name));
        let status = build.args(["build", "-o"]).arg(&binary).arg("tool").status();
        assert!(status.unwrap().success(), "{name} did not build");
    }
    Command::new(binary)
}

/// Built on first use.
pub fn example(name: &'static str) -> Command {
    static BUILT: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut built = BUILT.lock().unwrap();
    if built.insert(name) {
        let mut build = Command::new(env!("CARGO"));
        build.current_dir(ROOT).args(["build", "--quiet", "--example", name]);
        build.args((!cfg!(debug_assertions)).then_some("--release"));
        assert!(
            without_cargos_variables(&mut build).status().unwrap().success(),
            "{name} did not build"
        );
    }
    Command::new(Path::new(NSQSHARD).with_file_name("examples").join(name))
}

/// Build scripts watch some of the variables that cargo sets for a test, and would run again.
pub fn without_cargos_variables(command: &mut Command) -> &mut Command {
    let is_cargos =
        |name: &String| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    std::env::vars().map(|(name, _)| name).filter(is_cargos).fold(command, Command::env_remove)
}

/// The Go module in this folder of the repository, built on first use.
pub fn go_program(folder: &'static str) -> Command {
    static BUILT: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let binary = Path::new(ROOT).join(".tools/bin").join(folder.replace('/', "-"));
    let mut built = BUILT.lock().unwrap();
    if built.insert(folder) {
        let build = Command::new("go")
            .current_dir(ROOT)
            .args(["-C", folder, "build", "-o"])
            .arg(&binary)
            .status();
        assert!(build.unwrap().success(), "{folder} did not build");
    }
    Command::new(binary)
}

/// A free loopback address, with the next port free too. It is below the ephemeral ports, so it
/// stays free across a restart.
pub fn free_address() -> String {
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| fastrand::u32(..10_000).into());
    let mut ports = std::iter::repeat_with(|| {
        12_000 + NEXT.fetch_add(1, Ordering::Relaxed) as u16 % 10_000 * 2
    });
    // Connecting, unlike binding, leaves nothing for a child that is being forked to inherit.
    let is_free = |port| std::net::TcpStream::connect(("127.0.0.1", port)).is_err();
    format!("127.0.0.1:{}", ports.find(|&port| is_free(port) && is_free(port + 1)).unwrap())
}

pub fn listener() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

/// Kept, and named, if the test fails.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::Builder::new().prefix("nsqshard-test-").tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.path(name), content).unwrap();
        self.path(name)
    }

    /// Changes a file in one step, so that a running member never reads half of it.
    #[track_caller]
    pub fn edit(&self, file: &Path, old: &str, new: &str) {
        let text = fs::read_to_string(file).unwrap();
        assert!(text.contains(old), "no {old:?} in {text}");
        fs::rename(self.write("edited", text.replace(old, new)), file).unwrap();
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.disable_cleanup(true);
            eprintln!("the logs are in {}", self.0.path().display());
        }
    }
}

pub struct Process {
    pub child: Child,
    log: PathBuf,
}

impl Process {
    /// Appends its stderr to `log`.
    pub fn start(command: &mut Command, log: PathBuf) -> Self {
        let stderr = File::options().create(true).append(true).open(&log).unwrap();
        Self { child: command.stdin(Stdio::null()).stderr(stderr).spawn().unwrap(), log }
    }

    /// Its stderr is a pipe.
    pub fn with_unread_log(command: &mut Command) -> Self {
        let child = command.stdin(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        Self { child, log: PathBuf::new() }
    }

    /// Its threads then compete with each other, and leave other tests the rest of the machine.
    pub fn confine_to_one_cpu(&self) {
        let allowed = self.status_field("Cpus_allowed_list");
        let mut taskset = Command::new("taskset");
        taskset.args([
            "--all-tasks",
            "--pid",
            "--cpu-list",
            allowed.split(['-', ',']).next().unwrap(),
        ]);
        assert!(taskset.arg(self.child.id().to_string()).output().unwrap().status.success());
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    /// Returns once every thread has stopped, which can be some time after the signal.
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
        let runs = |thread: fs::DirEntry| {
            fs::read_to_string(thread.path().join("status"))
                .is_ok_and(|it| !it.contains("State:\tT"))
        };
        let threads = format!("/proc/{}/task", self.child.id());
        wait_for("a process to stop", || {
            (!fs::read_dir(&threads).unwrap().flatten().any(runs)).then_some(())
        });
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    #[track_caller]
    pub fn exit(&mut self) -> ExitStatus {
        wait_for("a process to exit", || self.child.try_wait().unwrap())
    }

    #[track_caller]
    pub fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.exit()
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("{text:?} in {}", self.log.display()), || self.log().contains(text));
    }

    /// A line of `/proc/PID/status` that is in KiB, such as `VmHWM`, in MiB.
    pub fn memory(&self, field: &str) -> f64 {
        self.status_field(field).parse::<f64>().unwrap() / 1024.0
    }

    fn status_field(&self, field: &str) -> String {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().to_owned()
    }

    pub fn cpu_seconds(&self) -> f64 {
        let threads = fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap();
        let times = threads
            .filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("schedstat")).ok());
        times.map(|line| line.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e9).sum()
    }

    pub fn open_files(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.child.id())).unwrap().count()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
