//! Replaces a worker while one call holds it up, so that other tasks are still served.
//!
//! A handler asks for that before work that it knows to be slow. For the rest, such as a slow disk,
//! a thread checks every worker each [`CHECK_INTERVAL`], and sleeps while no calls come.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use crate::host::Wakeup;

const CHECK_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Default)]
pub struct Watchdog {
    workers: Mutex<Vec<Arc<WorkerState>>>,
    thread: Wakeup,
    is_asleep: AtomicBool,
}

/// What one worker is doing.
#[derive(Default)]
pub struct WorkerState(Mutex<State>);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Idle,
    Serving,
    /// It was serving the same call at the last check.
    StillServing,
    Replaced,
    /// It has finished a call since the last check.
    Done,
}

impl Watchdog {
    pub fn add_worker(&self) -> Arc<WorkerState> {
        let worker = Arc::default();
        self.workers.lock().push(Arc::clone(&worker));
        worker
    }

    pub fn begin_call(&self, worker: &WorkerState) {
        *worker.0.lock() = State::Serving;
        if self.is_asleep.load(SeqCst) && self.is_asleep.swap(false, SeqCst) {
            self.thread.wake();
        }
    }

    /// `add_worker` returns whether it could.
    pub fn run(&self, add_worker: impl Fn() -> bool) -> ! {
        let workers = || self.workers.lock().clone();
        self.thread.register();
        loop {
            // Set first, so that a call which begins after the test below wakes this thread.
            self.is_asleep.store(true, SeqCst);
            if !workers().iter().any(|worker| worker.needs_check()) {
                thread::park();
            }
            self.is_asleep.store(false, SeqCst);
            workers().iter().for_each(|worker| worker.check(&add_worker));
            thread::park_timeout(CHECK_INTERVAL);
        }
    }
}

impl WorkerState {
    /// Returns whether the worker was replaced during the call.
    pub fn end_call(&self) -> bool {
        std::mem::replace(&mut *self.0.lock(), State::Done) == State::Replaced
    }

    pub fn replace_with(&self, add_worker: impl Fn() -> bool) {
        let mut state = self.0.lock();
        if *state != State::Replaced && add_worker() {
            *state = State::Replaced;
        }
    }

    fn check(&self, add_worker: impl Fn() -> bool) {
        let mut state = self.0.lock();
        *state = match *state {
            State::Serving => State::StillServing,
            State::StillServing if add_worker() => State::Replaced,
            State::Done => State::Idle,
            unchanged => unchanged,
        };
    }

    fn needs_check(&self) -> bool {
        !matches!(*self.0.lock(), State::Idle | State::Replaced)
    }
}
