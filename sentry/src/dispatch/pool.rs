//! The worker threads beyond the first.
//!
//! Every call wakes all that wait in the listener, so a worker that is not needed idles here.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Condvar, Mutex};

/// Past this many threads, slow work makes other calls wait.
const MAX_THREADS: usize = 128;

#[derive(Default)]
pub struct Pool {
    /// How many more workers take calls than are needed.
    surplus: AtomicUsize,
    threads: Mutex<Threads>,
    needed: Condvar,
}

#[derive(Default)]
struct Threads {
    spawned: usize,
    idle: usize,
}

impl Pool {
    /// Has one more worker take calls. A new thread runs `work`. False if none can be had.
    pub fn grow(&self, work: impl FnOnce() + Send + 'static) -> bool {
        if self.take_surplus() {
            return true;
        }
        let mut threads = self.threads.lock();
        if threads.idle > 0 {
            threads.idle -= 1;
            return self.needed.notify_one();
        }
        let thread = std::thread::Builder::new().name("worker".into());
        let spawned = threads.spawned < MAX_THREADS && thread.spawn(work).is_ok();
        threads.spawned += usize::from(spawned);
        spawned
    }

    /// Has the next worker that ends a call go idle.
    pub fn shrink(&self) {
        self.surplus.fetch_add(1, Relaxed);
    }

    pub fn idle_if_surplus(&self) {
        if self.take_surplus() {
            let mut threads = self.threads.lock();
            threads.idle += 1;
            self.needed.wait(&mut threads);
        }
    }

    fn take_surplus(&self) -> bool {
        self.surplus.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1)).is_ok()
    }
}
