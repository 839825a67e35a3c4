//! Processor placement: how many workers the load calls for, whether a call and its answer share
//! one processor, and when a task is pinned to its worker's. The processor limit, in `limits`,
//! narrows the set that all of this chooses from.

mod callers;
mod pinning;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicUsize};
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
/// How long processes count as running side by side after they last took turns.
const SPREAD_WINDOWS: u32 = 3;

pub struct Placement {
    listener: &'static Listener,
    /// Whether synchronous wake-up may be used. Locked while the listener is told.
    sync_wake_up: Mutex<bool>,
    pinning: CpuPinning,
    /// Workers beyond the first that the load calls for.
    extra_workers: AtomicUsize,
    last_caller: AtomicI32,
    calls: AtomicU32,
    /// How many of this window's calls came from another task than the one before.
    switches: AtomicU32,
    recent: Mutex<RecentCallers>,
    /// For so many more windows, processes count as running side by side.
    spread_for: AtomicU32,
}

impl Placement {
    /// `timer` wakes the thread that calls [`Self::tick`].
    pub fn new(listener: &'static Listener, sync_wake_up: bool, timer: &'static Wakeup) -> Self {
        if sync_wake_up && listener.wake_synchronously(true).is_err() {
            tracing::debug!("no synchronous wake-up before Linux 6.6: served calls are slower");
        }
        Self {
            listener,
            sync_wake_up: sync_wake_up.into(),
            pinning: CpuPinning::new(timer),
            extra_workers: 0.into(),
            last_caller: 0.into(),
            calls: 0.into(),
            switches: 0.into(),
            recent: Mutex::default(),
            spread_for: 0.into(),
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
        let calls_alone = || self.extra_workers.load(Relaxed) == 0;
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

    /// Callers that keep taking turns want to run at once, and can be served at once.
    pub(super) fn after_call(
        &self,
        caller: &Task,
        add_worker: impl Fn() -> bool,
        remove_worker: impl Fn(),
    ) {
        let add_up_to = |most: usize| {
            if self.extra_workers.load(Relaxed) < most.min(usable_cores() - 1) {
                self.extra_workers.fetch_add(usize::from(add_worker()), Relaxed);
            }
        };
        if self.last_caller.swap(caller.tid.as_raw(), Relaxed) != caller.tid.as_raw() {
            self.switches.fetch_add(1, Relaxed);
            let process = caller.process.pid;
            if self.recent.try_lock().is_some_and(|mut recent| recent.is_rotation(process))
                && self.spread_for.swap(SPREAD_WINDOWS, Relaxed) == 0
            {
                self.choose_wake_up();
                add_up_to(1);
            }
        }
        if self.calls.fetch_add(1, Relaxed) % WINDOW != WINDOW - 1 {
            return;
        }
        if self.spread_for.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)) == Ok(1) {
            self.choose_wake_up();
        }
        let switches = self.switches.swap(0, Relaxed);
        let fewest = usize::from(self.spread_for.load(Relaxed) > 0);
        let one_fewer = |count: usize| count.checked_sub(1).filter(|&fewer| fewer >= fewest);
        if switches > WINDOW / 2 {
            add_up_to(usize::MAX);
        } else if switches < WINDOW / 16
            && self.extra_workers.fetch_update(Relaxed, Relaxed, one_fewer).is_ok()
        {
            remove_worker();
        }
    }

    /// Synchronous wake-up would draw processes that run side by side onto one processor, and leave
    /// the others idle. Threads that take turns do little between calls, and are better off so.
    fn choose_wake_up(&self) {
        let is_allowed = self.sync_wake_up.lock();
        _ = self.listener.wake_synchronously(*is_allowed && self.spread_for.load(Relaxed) == 0);
    }
}

fn usable_cores() -> usize {
    static CORES: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
    *CORES.get_or_init(|| std::thread::available_parallelism().map_or(1, usize::from))
}
