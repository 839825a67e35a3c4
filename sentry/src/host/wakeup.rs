//! Wakes a background thread, for modules that leave it work and know nothing else of it.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, Thread};

#[derive(Default)]
pub struct Wakeup {
    thread: OnceLock<Thread>,
    is_active: AtomicBool,
}

impl Wakeup {
    /// Makes the calling thread the one that is woken.
    pub fn register(&self) {
        self.thread.get_or_init(thread::current);
    }

    pub fn wake(&self) {
        if let Some(thread) = self.thread.get() {
            thread.unpark();
        }
    }

    /// Wakes the thread once, however often it is called before [`Self::clear_activity`].
    pub fn note_activity(&self) {
        if !self.is_active.load(Relaxed) && !self.is_active.swap(true, Relaxed) {
            self.wake();
        }
    }

    pub fn is_active(&self) -> bool {
        self.is_active.load(Relaxed)
    }

    pub fn clear_activity(&self) {
        self.is_active.store(false, Relaxed);
    }
}
