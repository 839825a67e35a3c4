//! The sandbox's limits, by the sentry's own accounting.
//!
//! Tasks are counted as they are made. The rest never passes through the sentry, so one thread
//! samples it, and exists only if such a limit is set.

mod disk;
mod memory;
mod processor;
mod tasks;

use std::path::PathBuf;
use std::sync::OnceLock;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use parking_lot::Mutex;

pub use tasks::Admission;

use self::disk::Disk;
use self::processor::Throttle;
use crate::host::send_signal;
use crate::protocol::{Event, Limit, Limits};
use crate::sandbox::Sandbox;
use crate::tasks::Task;

const SAMPLE_INTERVAL: Duration = Duration::from_millis(20);
/// Sampling takes at most one part in this many of a processor.
const SAMPLING_SHARE: u32 = 10;
/// From the timeout's SIGTERM to its SIGKILL.
const GRACE: Duration = Duration::from_secs(2);

pub struct Limiter {
    limits: Limits,
    /// The processors that the guest may use, if not all.
    pub processors: Option<Vec<u8>>,
    admission: tasks::Count,
    reported: Mutex<Vec<Limit>>,
    sampler: OnceLock<Thread>,
    /// Held while every process is being killed.
    killing: Mutex<()>,
    disk: Mutex<Option<Disk>>,
}

impl Limiter {
    /// Applies to `init` what every guest is to inherit.
    pub fn new(limits: Limits, init: Pid) -> nix::Result<Self> {
        let processors =
            limits.processors.map(|count| processor::confine(init, count)).transpose()?;
        limits.disk.map(|bytes| disk::bound_each_file(init, bytes)).transpose()?;
        let (admission, reported, sampler, killing, disk) = Default::default();
        Ok(Self { limits, processors, admission, reported, sampler, killing, disk })
    }

    /// So that a command is not killed for what an earlier one did.
    pub fn wait_for_kills(&self) {
        drop(self.killing.lock());
    }

    /// A command has been queued.
    pub fn wake(&self) {
        self.sampler.get().inspect(|thread| thread.unpark());
    }

    /// Counts what the overlay holds before any command can add to it.
    pub fn measure_disk(&self, sandbox: &Sandbox, store: PathBuf) {
        *self.disk.lock() = self.limits.disk.map(|bytes| Disk::new(sandbox, store, bytes));
    }

    /// Once every guest is gone, since a short run may end between two samples.
    pub fn sample_disk_at_last(&self, sandbox: &Sandbox) {
        if self.disk.lock().as_mut().is_some_and(|disk| disk.is_exceeded_now(sandbox)) {
            self.report(sandbox, Limit::Disk);
        }
    }

    /// A write of the task's has met its limit on a file's size, which may be the sandbox's.
    pub fn file_grew_too_large(&self, sandbox: &Sandbox, task: &Task) {
        if self.limits.disk.is_some_and(|bytes| disk::is_bounded_by(task, bytes)) {
            self.report(sandbox, Limit::Disk);
        }
    }

    /// ENOSPC for more than the whole limit, which one call could take between two samples.
    pub fn admit_allocation(&self, sandbox: &Sandbox, length: u64) -> nix::Result<()> {
        if self.limits.disk.is_some_and(|bytes| length > bytes) {
            self.report(sandbox, Limit::Disk);
            return Err(nix::errno::Errno::ENOSPC);
        }
        Ok(())
    }

    pub fn needs_sampling(&self) -> bool {
        self.needs_frequent_samples() || self.limits.time.is_some()
    }

    fn needs_frequent_samples(&self) -> bool {
        let Limits { memory, disk, processors, .. } = self.limits;
        memory.is_some() || disk.is_some() || processors.is_some_and(|count| count.fract() > 0.0)
    }

    /// Tells the runner of each limit once.
    fn report(&self, sandbox: &Sandbox, limit: Limit) {
        let mut reported = self.reported.lock();
        if !reported.contains(&limit) {
            reported.push(limit);
            sandbox.report(&Event::Limit(limit));
        }
    }
}

fn signal_all(sandbox: &Sandbox, signal: i32) {
    for task in sandbox.tasks.leaders().iter().filter(|task| !task.process.role.is_usruns()) {
        _ = task.while_alive(|pid| send_signal(pid, signal));
    }
}

/// Goes on until they are gone, since one may be born while the others are killed.
fn kill_all(sandbox: &Sandbox) {
    let _killing = sandbox.limiter.killing.lock();
    while sandbox.tasks.leaders().iter().any(|task| !task.process.role.is_usruns()) {
        signal_all(sandbox, libc::SIGKILL);
        std::thread::sleep(SAMPLE_INTERVAL);
    }
}

/// The sampling thread.
pub fn run(sandbox: &'static Sandbox) {
    let (limiter, started) = (&sandbox.limiter, Instant::now());
    let Limits { memory, processors, time, .. } = limiter.limits;
    let mut throttle = processors.filter(|count| count.fract() > 0.0).map(Throttle::new);
    let mut terminated = false;
    limiter.sampler.get_or_init(thread::current);
    loop {
        let sampled = Instant::now();
        let is_empty = sandbox.commands.have_all_ended()
            && sandbox.tasks.leaders().iter().all(|task| task.process.role.is_usruns());
        if let Some(victim) = memory.and_then(|bytes| memory::victim(sandbox, bytes)) {
            limiter.report(sandbox, Limit::Memory);
            memory::kill_and_await(&victim);
        }
        if limiter.disk.lock().as_mut().is_some_and(|disk| disk.is_exceeded(sandbox)) {
            limiter.report(sandbox, Limit::Disk);
            kill_all(sandbox);
        }
        let mut pause = SAMPLE_INTERVAL.max(sampled.elapsed().min(GRACE) * SAMPLING_SHARE);
        if let Some(throttle) = &mut throttle {
            throttle.hold_back(sandbox);
        }
        match time.map(|allowed| (allowed, started.elapsed())) {
            Some((allowed, spent)) if spent >= allowed.saturating_add(GRACE) => kill_all(sandbox),
            Some((allowed, spent)) if spent >= allowed && terminated => {}
            Some((allowed, spent)) if spent >= allowed => {
                terminated = true;
                limiter.report(sandbox, Limit::Time);
                signal_all(sandbox, libc::SIGTERM);
                signal_all(sandbox, libc::SIGCONT);
            }
            Some((allowed, spent)) if limiter.needs_frequent_samples() => {
                pause = pause.min(allowed - spent)
            }
            Some((allowed, spent)) => pause = allowed - spent,
            // A server keeps hundreds of sandboxes that run nothing.
            None if is_empty => thread::park(),
            None => {}
        }
        thread::sleep(pause);
    }
}
