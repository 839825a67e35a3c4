//! Keeps a task and the worker that serves it on one processor while it opens files or starts a
//! program.
//!
//! Calls and answers hand one processor back and forth, but adding a descriptor wakes the task and
//! then the worker in the ordinary way: on an idle processor, which costs more than all the rest of
//! an open. So both are pinned first, and stay so while that task alone makes file calls. Any other
//! call unpins them before it is handled, so no guest sees or inherits the narrow mask. A timer
//! does after [`PIN_TIMEOUT`], so that the scheduler is soon free again.
//!
//! Its lock comes before a task's.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::time::{Duration, Instant};

use nix::Result;
use nix::errno::Errno;
use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;
use parking_lot::Mutex;
use syscalls::Sysno::{self, *};

use crate::abi::Syscall;
use crate::arch::{FSTATAT, LEGACY_FILE_CALLS};
use crate::host::Wakeup;
use crate::task::Task;

const PIN_TIMEOUT: Duration = Duration::from_millis(5);

/// Calls that do not tell or pass on an affinity, and start no thread short of slow work.
#[rustfmt::skip]
const FILE_CALLS: &[Sysno] = &[
    openat, FSTATAT, fstat, statx, getdents64, readlinkat, faccessat2, unlinkat, mkdirat,
    utimensat, fchmod, fchown, fadvise64, getcwd, execveat, prctl,
];

pub struct CpuPinning {
    pin: Mutex<Option<Pin>>,
    /// The pinned task's id, or 0.
    pinned: AtomicI32,
    timer: &'static Wakeup,
    is_timer_wanted: AtomicBool,
    expires_at: Mutex<Option<Instant>>,
    /// The next open is left to the scheduler, which may know of a better processor.
    skips_next: AtomicBool,
}

/// A task and some of the sentry's threads, each with the mask that it had before.
struct Pin {
    task: (Arc<Task>, CpuSet),
    threads: Vec<(Pid, CpuSet)>,
}

impl Pin {
    fn new(task: &Arc<Task>, threads: &[Pid]) -> Result<Self> {
        let (cpu, mut here) = (sched_getcpu()?, CpuSet::new());
        let mask = task.while_alive(sched_getaffinity)?;
        if !mask.is_set(cpu)? {
            return Err(Errno::EINVAL);
        }
        here.set(cpu)?;
        let mut pin = Self { task: (task.clone(), mask), threads: Vec::new() };
        task.while_alive(|tid| sched_setaffinity(tid, &here))?;
        for &thread in threads {
            pin.threads.push((thread, sched_getaffinity(thread)?));
            sched_setaffinity(thread, &here)?;
        }
        Ok(pin)
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.threads.iter().for_each(|(thread, mask)| _ = sched_setaffinity(*thread, mask));
        _ = self.task.0.while_alive(|tid| sched_setaffinity(tid, &self.task.1));
    }
}

impl CpuPinning {
    pub fn new(timer: &'static Wakeup) -> Self {
        let (pin, pinned, is_timer_wanted, expires_at, skips_next) = Default::default();
        Self { pin, pinned, timer, is_timer_wanted, expires_at, skips_next }
    }

    pub fn is_pinned(&self) -> bool {
        self.pinned.load(Relaxed) != 0
    }

    /// Pins `task` and the sentry's `threads` to the processor that the caller is on.
    pub fn pin(&self, task: &Arc<Task>, threads: &[Pid]) {
        if self.skips_next.swap(false, Relaxed) {
            return;
        }
        let mut pin = self.pin.lock();
        *pin = None;
        *pin = Pin::new(task, threads).ok();
        self.pinned.store(if pin.is_some() { task.tid.as_raw() } else { 0 }, Relaxed);
        if pin.is_some() && !self.is_timer_wanted.swap(true, Relaxed) {
            self.timer.wake();
        }
    }

    pub fn unpin(&self) {
        let mut pin = self.pin.lock();
        *pin = None;
        self.pinned.store(0, Relaxed);
    }

    pub fn before_call(&self, caller: Pid, call: Syscall) {
        let is_file_call = || call.is_among(FILE_CALLS) || call.is_among(LEGACY_FILE_CALLS);
        match self.pinned.load(Relaxed) {
            0 => {}
            pinned if pinned == caller.as_raw() && is_file_call() => {}
            _ => self.unpin(),
        }
    }

    pub fn tick(&self, now: Instant) -> Option<Instant> {
        let mut expires_at = self.expires_at.lock();
        if expires_at.take_if(|at| *at <= now).is_some() {
            self.expire();
        }
        if self.is_timer_wanted.load(Relaxed) {
            expires_at.get_or_insert(now + PIN_TIMEOUT);
        }
        *expires_at
    }

    fn expire(&self) {
        let mut pin = self.pin.lock();
        let was_pinned = pin.take().is_some();
        self.pinned.store(0, Relaxed);
        self.skips_next.store(was_pinned, Relaxed);
        // While opens go on the timer keeps running, which spares each new pin a wake-up.
        self.is_timer_wanted.store(was_pinned, Relaxed);
    }
}
