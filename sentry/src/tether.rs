//! Keeps a task and the receiver that serves it on one processor while it opens files or
//! starts a program.
//!
//! Calls and answers hand one processor back and forth, but adding a descriptor wakes the task and
//! then the receiver in the ordinary way: on an idle processor, which costs more than all the rest
//! of an open. So both are pinned first, and stay so while that task alone makes file calls. Any
//! other call unpins them before it is handled, so no guest sees or inherits the narrow mask, and
//! housekeeping does after [`TERM`], so that the scheduler is soon free again.
//!
//! Its lock comes before a task's.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::Relaxed};
use std::time::Duration;

use nix::Result;
use nix::errno::Errno;
use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::{Pid, getpid, gettid};
use parking_lot::Mutex;
use syscalls::Sysno::{self, *};

use crate::call::Call;
use crate::tasks::Task;

pub const TERM: Duration = Duration::from_millis(5);

/// Calls that do not tell or pass on an affinity, and start no thread short of slow work.
#[rustfmt::skip]
const FILE_CALLS: [Sysno; 24] = [
    openat, newfstatat, fstat, statx, readlink, getdents64, access, open, stat, lstat, readlinkat,
    faccessat2, unlink, unlinkat, mkdir, mkdirat, rename, utimensat, fchmod, fchown, fadvise64,
    getcwd, execveat, prctl,
];

#[derive(Default)]
pub struct Tether {
    tie: Mutex<Option<Tie>>,
    /// The tied task's id, or 0.
    tied: AtomicI32,
    /// Housekeeping is running its clock.
    is_timed: AtomicBool,
    /// The next open is left to the scheduler, which may know of a better processor.
    is_due_a_break: AtomicBool,
}

/// A task and some of the sentry's threads, each with the mask that it had before.
struct Tie {
    task: (Arc<Task>, CpuSet),
    threads: Vec<(Pid, CpuSet)>,
}

impl Tie {
    fn new(task: &Arc<Task>, threads: &[Pid]) -> Result<Tie> {
        let (cpu, mut here) = (sched_getcpu()?, CpuSet::new());
        let mask = task.while_alive(sched_getaffinity)?;
        if !mask.is_set(cpu)? {
            return Err(Errno::EINVAL);
        }
        here.set(cpu)?;
        let mut tie = Tie { task: (task.clone(), mask), threads: Vec::new() };
        task.while_alive(|tid| sched_setaffinity(tid, &here))?;
        for &thread in threads {
            tie.threads.push((thread, sched_getaffinity(thread)?));
            sched_setaffinity(thread, &here)?;
        }
        Ok(tie)
    }
}

impl Drop for Tie {
    fn drop(&mut self) {
        self.threads.iter().for_each(|(thread, mask)| _ = sched_setaffinity(*thread, mask));
        _ = self.task.0.while_alive(|tid| sched_setaffinity(tid, &self.task.1));
    }
}

/// The caller is about to be given a descriptor.
pub fn for_open(call: &Call) {
    if call.sandbox.tether.tied.load(Relaxed) == 0 {
        tie(call, &[gettid()]);
    }
}

/// The caller is about to execute a program, which takes many turns with the tracer too.
pub fn for_exec(call: &Call) {
    call.sandbox.tether.release();
    // Any other thread changes its id on the way, and could not be unpinned.
    if call.task.is_leader() {
        tie(call, &[gettid(), getpid()]);
    }
}

fn tie(call: &Call, threads: &[Pid]) {
    let tether = &call.sandbox.tether;
    if !call.sandbox.receivers.is_alone() || tether.is_due_a_break.swap(false, Relaxed) {
        return;
    }
    let mut tie = tether.tie.lock();
    *tie = None;
    *tie = Tie::new(call.task, threads).ok();
    tether.tied.store(if tie.is_some() { call.task.tid.as_raw() } else { 0 }, Relaxed);
    if tie.is_some() && !tether.is_timed.swap(true, Relaxed) {
        call.sandbox.housekeeping.wake();
    }
}

impl Tether {
    pub fn before_call(&self, caller: Pid, number: i32) {
        let is_file_call = || FILE_CALLS.iter().any(|call| call.id() == number);
        match self.tied.load(Relaxed) {
            0 => {}
            tied if tied == caller.as_raw() && is_file_call() => {}
            _ => self.release(),
        }
    }

    pub fn release(&self) {
        let mut tie = self.tie.lock();
        *tie = None;
        self.tied.store(0, Relaxed);
    }

    /// Whether [`Self::expire`] is to be called within [`TERM`].
    pub fn is_timed(&self) -> bool {
        self.is_timed.load(Relaxed)
    }

    pub fn expire(&self) {
        let mut tie = self.tie.lock();
        let was_tied = tie.take().is_some();
        self.tied.store(0, Relaxed);
        self.is_due_a_break.store(was_tied, Relaxed);
        // While opens go on the clock keeps running, which spares each new tie a wake-up.
        self.is_timed.store(was_tied, Relaxed);
    }
}
