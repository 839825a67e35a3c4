//! The tasks that are parked until a queue changes.

use std::sync::Arc;
use std::task::Waker;

use nix::unistd::Pid;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

#[derive(Default)]
pub struct Waiters(Arc<Mutex<FxHashMap<Pid, Waker>>>);

/// A task's place among the waiters, until this is dropped.
pub struct Waiting(Waiters, Pid);

impl Waiters {
    pub fn add(&self, tid: Pid, waker: Waker) -> Waiting {
        self.0.lock().insert(tid, waker);
        Waiting(Self(self.0.clone()), tid)
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub fn wake_all(&self) {
        self.0.lock().values().for_each(Waker::wake_by_ref);
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}
