//! Processor placement: how many workers the load calls for, whether a call and its answer share
//! one processor, and when a task is pinned to its worker's. The processor limit, in `limits`,
//! narrows the set that all of this chooses from.

mod callers;
mod pinning;

use std::mem::replace;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::time::Instant;

use nix::unistd::{Pid, getpid, gettid};
use parking_lot::Mutex;

use self::callers::RecentCallers;
use self::pinning::CpuPinning;
use crate::abi::Syscall;
use crate::host::Wakeup;
use crate::platform::Listener;
use crate::task::{NextStep, Task};

/// How many calls are watched before the number of workers is reconsidered.
const WINDOW: u32 = 256;

pub struct Placement {
    listener: &'static Listener,
    may_wake_synchronously: bool,
    pinning: CpuPinning,
    last_caller: AtomicI32,
    /// Whether tasks run side by side. It changes under `load`'s lock.
    is_spread: AtomicBool,
    load: Mutex<Load>,
}

#[derive(Default)]
struct Load {
    callers: RecentCallers,
    /// Workers beyond the first.
    extra_workers: usize,
    /// This window's calls, and those of them that came from another task than the one before.
    calls: u32,
    switches: u32,
}

impl Placement {
    /// `timer` wakes the thread that calls [`Self::tick`].
    pub fn new(listener: &'static Listener, sync_wake_up: bool, timer: &'static Wakeup) -> Self {
        if sync_wake_up && listener.wake_synchronously(true).is_err() {
            tracing::debug!("no synchronous wake-up before Linux 6.6: served calls are slower");
        }
        Self {
            listener,
            may_wake_synchronously: sync_wake_up,
            pinning: CpuPinning::new(timer),
            last_caller: 0.into(),
            is_spread: false.into(),
            load: Mutex::default(),
        }
    }

    /// Does what is due at `now`, and returns when to call it again.
    pub fn tick(&self, now: Instant) -> Option<Instant> {
        self.pinning.tick(now)
    }

    pub(super) fn before_call(&self, caller: Pid, call: Syscall) {
        self.pinning.before_call(caller, call);
    }

    pub(super) fn unpin(&self) {
        self.pinning.unpin();
    }

    /// Called on the worker that serves `task`.
    pub(super) fn prepare(&self, task: &Arc<Task>, step: NextStep) {
        let calls_alone = || !self.is_spread.load(Relaxed);
        match step {
            NextStep::AddDescriptor if !self.pinning.is_pinned() && calls_alone() => {
                self.pinning.pin(task, &[gettid()]);
            }
            NextStep::AddDescriptor => {}
            NextStep::Exec => {
                self.unpin();
                // An exec takes many turns with the tracer too. Any thread but the leader changes
                // its id on the way, and could not be unpinned.
                if task.is_leader() && calls_alone() {
                    self.pinning.pin(task, &[gettid(), getpid()]);
                }
            }
            NextStep::Other => self.unpin(),
        }
    }

    /// Tasks that run side by side are served side by side, each on its own processor.
    pub(super) fn after_call(
        &self,
        caller: Pid,
        is_alive: impl Fn(Pid) -> bool,
        add_worker: impl Fn() -> bool,
        remove_worker: impl Fn(),
    ) {
        let is_switch = self.last_caller.swap(caller.as_raw(), Relaxed) != caller.as_raw();
        if !is_switch && !self.is_spread.load(Relaxed) {
            return;
        }
        // No worker waits for another here. One call more or less decides nothing.
        let Some(mut load) = self.load.try_lock() else { return };
        let now = Instant::now();
        load.callers.note(caller, now, is_alive);
        let is_spread = load.callers.are_side_by_side(now);
        if self.is_spread.swap(is_spread, Relaxed) != is_spread {
            // It would draw them all onto one processor, and leave the others idle.
            _ = self.listener.wake_synchronously(self.may_wake_synchronously && !is_spread);
        }
        let wanted = load.extra_workers_wanted(is_spread, is_switch).min(usable_cores() - 1);
        if load.extra_workers < wanted {
            load.extra_workers += usize::from(add_worker());
        } else {
            (wanted..replace(&mut load.extra_workers, wanted)).for_each(|_| remove_worker());
        }
    }
}

impl Load {
    /// Every call wakes all workers that wait, so one is added only while most calls are another task's.
    fn extra_workers_wanted(&mut self, is_spread: bool, is_switch: bool) -> usize {
        (self.calls, self.switches) = (self.calls + 1, self.switches + u32::from(is_switch));
        let mut wanted = self.extra_workers;
        if self.calls == WINDOW {
            wanted += usize::from(self.switches > WINDOW / 2);
            wanted = wanted.saturating_sub(usize::from(self.switches < WINDOW / 16));
            (self.calls, self.switches) = (0, 0);
        }
        if is_spread { wanted.max(1) } else { 0 }
    }
}

fn usable_cores() -> usize {
    static CORES: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
    *CORES.get_or_init(|| std::thread::available_parallelism().map_or(1, usize::from))
}
