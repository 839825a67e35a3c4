//! The limit on resident memory. Reserved address space is free, so Go and the JVM start, and so
//! are mapped files, which the kernel can drop. What the sentry has grown by counts too.
//!
//! Measuring costs time for each process, page or descriptor. So each measurement waits its share,
//! unless the host's own totals, which cost nothing, say that the limit may have been reached.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::pace::Pace;
use crate::fd::{self, Files};
use crate::host::{read_host_file, send_signal};
use crate::task::{Fields, Platform, Task, Tasks};

/// Where to read a process's memory, and the fields for its private and its shared part.
struct Source(&'static str, &'static [&'static str], &'static str);

/// Quick, but counts in full for each process what a fork left shared.
const ROUGH: Source = Source("status", &["RssAnon", "VmSwap", "VmPTE"], "RssShmem");
const EXACT: Source = Source("smaps_rollup", &["Pss_Anon", "SwapPss"], "Pss_Shmem");
/// A bound on the pause, should the sampler be held up.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

struct Usage {
    task: Arc<Task>,
    private: u64,
    shared: u64,
}

fn bytes(fields: &Fields, name: &str) -> Option<u64> {
    Some(fields.all(name).next()?.strip_suffix(" kB")?.parse::<u64>().ok()? << 10)
}

/// One for each address space, which threads and a vfork share.
fn measure(tasks: &Tasks, Source(file, private, shared): &Source) -> Vec<Usage> {
    let mut measured = FxHashSet::default();
    let read = |task: Arc<Task>| {
        let space = Some(task.process.address_space()).filter(|space| !measured.contains(space))?;
        let fields = Fields(task.read_proc(file).ok()?);
        // A thread that has exited has no figures, and another may.
        let usage = Usage {
            shared: bytes(&fields, shared)?,
            private: private.iter().filter_map(|name| bytes(&fields, name)).sum(),
            task,
        };
        measured.insert(space);
        Some(usage)
    };
    let guests = tasks.all().into_iter().filter(|task| !task.process.role.is_internal());
    guests.filter_map(read).collect()
}

/// Some fields of one of the host's files.
fn host_figures<const N: usize>(path: &str, names: [&str; N]) -> [u64; N] {
    let fields = Fields(read_host_file(path).unwrap_or_default());
    names.map(|name| bytes(&fields, name).unwrap_or(0))
}

fn sentry_size() -> u64 {
    host_figures("/proc/self/status", ["RssAnon", "VmSwap"]).iter().sum()
}

/// How far one of the host's totals has risen. Others' memory that is freed meanwhile does not
/// hide a rise for longer than a tick.
#[derive(Default)]
struct Rise {
    last: u64,
    sum: u64,
}

impl Rise {
    fn update(&mut self, now: u64) {
        self.sum += now.saturating_sub(std::mem::replace(&mut self.last, now));
    }
}

pub struct MemoryWatch<'a> {
    limit: u64,
    tasks: &'a Tasks,
    files: &'a Files,
    platform: &'a Platform,
    /// The memory that System V segments take, attached or not.
    segment_bytes: &'a dyn Fn() -> u64,
    sentry_at_start: u64,
    /// What the last measurement found.
    used: u64,
    /// By how much the rough figure was too high when both were last taken.
    overcount: u64,
    /// The size of each memory file, and a process that holds it.
    memory_files: FxHashMap<u64, (nix::unistd::Pid, u64)>,
    /// The host's anonymous and shared memory since that measurement, and its shared memory since
    /// the memory files were last found.
    rise: Rise,
    shared_rise: Rise,
    rough_pace: Pace,
    exact_pace: Pace,
    files_pace: Pace,
}

impl<'a> MemoryWatch<'a> {
    pub fn new(
        limit: u64,
        tasks: &'a Tasks,
        files: &'a Files,
        platform: &'a Platform,
        segment_bytes: &'a dyn Fn() -> u64,
    ) -> Self {
        let (used, overcount, memory_files, rise, shared_rise) = Default::default();
        let (rough_pace, exact_pace, files_pace) = Default::default();
        let sentry_at_start = sentry_size();
        Self {
            limit,
            tasks,
            files,
            platform,
            segment_bytes,
            sentry_at_start,
            used,
            overcount,
            memory_files,
            rise,
            shared_rise,
            rough_pace,
            exact_pace,
            files_pace,
        }
    }

    pub fn headroom(&self) -> u64 {
        self.limit.saturating_sub(self.used)
    }

    /// Kills the largest processes, as Linux would choose, until the sandbox is within its limit.
    /// `before_kill` runs before each. Returns whether the guest's memory has grown.
    pub fn enforce(&mut self, before_kill: impl Fn()) -> bool {
        let [anonymous, shared] = host_figures("/proc/meminfo", ["AnonPages", "Shmem"]);
        self.rise.update(anonymous + shared);
        self.shared_rise.update(shared);
        let headroom = self.headroom();
        if self.shared_rise.sum > headroom || self.files_pace.is_due(headroom) {
            self.find_memory_files();
        }
        if self.rise.sum <= headroom && !self.rough_pace.is_due(headroom) {
            return false;
        }
        let before = self.used;
        // Pages that a fork left shared are copied without any rough figure changing.
        let risen = std::mem::take(&mut self.rise.sum);
        let tasks = self.tasks;
        let all = self.rough_pace.run(|| measure(tasks, &ROUGH));
        let rough = self.total(&all);
        self.overcount = if rough > self.limit { self.overcount.saturating_sub(risen) } else { 0 };
        self.used = rough.saturating_sub(self.overcount);
        if self.used > self.limit {
            self.pause_and_kill(before_kill);
        } else if rough > self.limit && self.exact_pace.is_due(0) {
            self.measure_exactly();
        }
        self.used > before
    }

    /// Nothing grows while the memory is measured exactly, or while a victim's is freed.
    fn pause_and_kill(&mut self, before_kill: impl Fn()) {
        let mut running = self.tasks.all();
        running.retain(|task| task.stat().is_ok_and(|stat| stat.state() == b'R'));
        let running: Vec<_> = running.iter().map(|task| task.tid).collect();
        self.platform.tracer.pause(running.clone(), Instant::now() + LONGEST_PAUSE);
        loop {
            if !self.memory_files.is_empty() {
                self.find_memory_files();
            }
            let all = self.measure_exactly();
            let weight = |usage: &&Usage| {
                let held =
                    self.memory_files.values().filter(|(pid, _)| *pid == usage.task.process.pid);
                usage.private + usage.shared + held.map(|(_, bytes)| bytes).sum::<u64>()
            };
            let Some(largest) = all.iter().max_by_key(weight).filter(|_| self.used > self.limit)
            else {
                break;
            };
            before_kill();
            self.kill_and_await(&largest.task);
        }
        self.platform.tracer.pause(running, Instant::now());
    }

    /// Returns the rough figures.
    fn measure_exactly(&mut self) -> Vec<Usage> {
        let tasks = self.tasks;
        let rough = measure(tasks, &ROUGH);
        self.used = match self.total(&rough) {
            used if used <= self.limit || rough.len() == 1 => used,
            _ => {
                let exact = self.exact_pace.run(|| measure(tasks, &EXACT));
                self.total(&exact)
            }
        };
        self.overcount = self.total(&rough).saturating_sub(self.used);
        rough
    }

    fn find_memory_files(&mut self) {
        let Self { tasks, files, memory_files, .. } = self;
        memory_files.clear();
        self.shared_rise.sum = 0;
        _ = self.files_pace.run(|| {
            fd::survey(tasks, |task, _, real| {
                if files.is_memory_file(real) && real.blocks > 0 {
                    memory_files.insert(real.ino, (task.process.pid, real.blocks * 512));
                }
            })
        });
    }

    fn total(&self, all: &[Usage]) -> u64 {
        let in_files = self.memory_files.values().map(|(_, bytes)| bytes).sum::<u64>();
        let private: u64 = all.iter().map(|usage| usage.private).sum();
        // A memory file that is mapped shows in both figures.
        let shared = all
            .iter()
            .map(|usage| usage.shared)
            .sum::<u64>()
            .max(in_files + (self.segment_bytes)());
        private + shared + sentry_size().saturating_sub(self.sentry_at_start)
    }

    /// Its memory is free once its last thread is gone, and no other should die for it before.
    fn kill_and_await(&self, task: &Task) {
        loop {
            let mut threads = self.tasks.threads_of(task.process.pid);
            threads.retain(|thread| Arc::ptr_eq(&thread.process, &task.process));
            if threads.is_empty() {
                return;
            }
            // Through each, since any one of them may have ended.
            for thread in &threads {
                _ = thread.while_alive(|tid| send_signal(tid, libc::SIGKILL));
            }
            self.platform
                .tracer
                .pause(threads.iter().map(|task| task.tid).collect(), Instant::now());
            std::thread::sleep(Duration::from_micros(500));
        }
    }
}
