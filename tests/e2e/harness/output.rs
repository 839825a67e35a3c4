//! Running commands with a deadline, and asserting on what they print.

use std::io::Read;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStdin, Command};
use std::sync::{Arc, LazyLock, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Far longer than anything takes on a loaded machine: it only turns a hang into a failure.
/// `USRUN_TEST_DEADLINE` sets other seconds.
static DEADLINE: LazyLock<Duration> = LazyLock::new(|| {
    let seconds = std::env::var("USRUN_TEST_DEADLINE").map_or(120, |value| value.parse().unwrap());
    Duration::from_secs(seconds)
});

/// Polls until `check` yields a value, or gives up at the deadline.
pub(super) fn poll<T>(mut check: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        match check() {
            None if start.elapsed() < *DEADLINE => {
                std::thread::sleep(
                    (start.elapsed() / 8)
                        .clamp(Duration::from_millis(1), Duration::from_millis(50)),
                );
            }
            outcome => return outcome,
        }
    }
}

/// Waits until `check` holds.
#[track_caller]
pub fn eventually(what: &str, mut check: impl FnMut() -> bool) {
    assert!(poll(|| check().then_some(())).is_some(), "gave up waiting until {what}");
}

/// Waits until `parent`, a process of the test's own, has a child.
pub fn child_of(parent: Pid) -> Pid {
    let line = format!("\nPPid:\t{parent}\n");
    let is_child = |pid: &i32| {
        std::fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|s| s.contains(&line))
    };
    let find = || {
        let entries = std::fs::read_dir("/proc").unwrap().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).find(is_child)
    };
    Pid::from_raw(poll(find).expect("no child came"))
}

/// How a command ended.
#[derive(Debug, PartialEq, Eq)]
pub struct Output {
    /// The exit status, or minus the signal that killed the process itself.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// Asserts success, and returns the standard output.
    #[track_caller]
    pub fn ok(self) -> String {
        self.exits(0).stdout
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Output {
        let Output { stdout, stderr, .. } = &self;
        assert_eq!(self.code, code, "\n--- stdout\n{stdout}\n--- stderr\n{stderr}");
        self
    }

    /// Asserts that standard error holds `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Output {
        assert!(self.stderr.contains(text), "{text:?} is not in:\n{}", self.stderr);
        self
    }
}

pub trait Execute {
    fn start(&mut self) -> Running;

    #[track_caller]
    fn run(&mut self) -> Output {
        self.start().finish()
    }
}

impl Execute for Command {
    fn start(&mut self) -> Running {
        let mut child = self.spawn().unwrap_or_else(|error| panic!("{self:?}: {error}"));
        let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
        Running { child, stdout: Collector::of(stdout), stderr: Collector::of(stderr) }
    }
}

/// Gathers what a stream yields, on a thread.
pub(super) struct Collector {
    bytes: Arc<Mutex<Vec<u8>>>,
    thread: Option<JoinHandle<()>>,
}

impl Collector {
    pub(super) fn of(stream: Option<impl Read + Send + 'static>) -> Collector {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let shared = Arc::clone(&bytes);
        let thread = stream.map(|mut stream| {
            std::thread::spawn(move || {
                let mut buffer = [0; 1 << 14];
                while let Ok(count @ 1..) = stream.read(&mut buffer) {
                    shared.lock().unwrap().extend(&buffer[..count]);
                }
            })
        });
        Collector { bytes, thread }
    }

    pub(super) fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock().unwrap()).into_owned()
    }

    fn has_ended(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }
}

/// A command that runs. Dropping this kills it.
pub struct Running {
    child: Child,
    stdout: Collector,
    stderr: Collector,
}

impl Running {
    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().try_into().unwrap())
    }

    /// The sentry of this usrun, once it has one.
    pub fn sentry(&self) -> Pid {
        child_of(self.pid())
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    /// The command's input, if it was piped.
    pub fn take_stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().unwrap()
    }

    /// Waits until standard output holds `text`, and returns all of it so far.
    #[track_caller]
    pub fn wait_for(&self, text: &str) -> String {
        poll(|| (self.stdout.has_ended() || self.stdout.text().contains(text)).then_some(()));
        let (stdout, stderr) = (self.stdout.text(), self.stderr.text());
        assert!(
            stdout.contains(text),
            "{text:?} never came\n--- stdout\n{stdout}\n--- stderr\n{stderr}"
        );
        stdout
    }

    /// Waits until the command has ended, and with it all that holds its output open.
    #[track_caller]
    pub fn finish(mut self) -> Output {
        let has_ended = || self.stdout.has_ended() && self.stderr.has_ended();
        let status = poll(|| self.child.try_wait().unwrap().filter(|_| has_ended()));
        let (stdout, stderr) = (self.stdout.text(), self.stderr.text());
        let Some(status) = status else {
            panic!("the command hangs\n--- stdout\n{stdout}\n--- stderr\n{stderr}");
        };
        Output { code: status.code().or(status.signal().map(|n| -n)).unwrap(), stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
