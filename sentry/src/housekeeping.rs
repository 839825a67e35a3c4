//! The thread that does what no call waits for: it sends audit notes, writes out the journal,
//! makes files ahead, and forgets what the guest has closed. It sleeps while the guest is idle.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::sandbox::Sandbox;

const FLUSH_DELAY: Duration = Duration::from_millis(100);
const SWEEP_DELAY: Duration = Duration::from_millis(500);
/// Sweeps that nothing presses for take at most this fraction of the time.
const SWEEP_SHARE: u32 = 50;

#[derive(Default)]
pub struct Housekeeping {
    thread: OnceLock<Thread>,
    active: AtomicBool,
}

impl Housekeeping {
    /// The guest did something that may need tidying after.
    pub fn note_activity(&self) {
        if !self.active.load(Relaxed) && !self.active.swap(true, Relaxed) {
            self.wake();
        }
    }

    pub fn wake(&self) {
        if let Some(thread) = self.thread.get() {
            thread.unpark();
        }
    }
}

pub fn run(sandbox: &'static Sandbox) {
    let state = &sandbox.housekeeping;
    state.thread.get_or_init(thread::current);
    let (mut flush_at, mut sweep_at, mut untie_at) = (None, None, None);
    let (mut sweep_delay, mut sweeps_owed) = (SWEEP_DELAY, 0);
    loop {
        let now = Instant::now();
        if untie_at.take_if(|at| *at <= now).is_some() {
            sandbox.tether.expire();
        }
        if flush_at.take_if(|at| *at <= now).is_some() {
            state.active.store(false, Relaxed);
            crate::audit::flush(sandbox);
            if let Err(errno) = sandbox.vfs.flush() {
                tracing::warn!(%errno, "cannot write the overlay's journal");
            }
        }
        if sweep_at.take_if(|at| *at <= now).is_some() {
            sandbox.locks.drop_abandoned(sandbox);
            sandbox.ipc.segments.drop_removed(&sandbox.tasks);
            sandbox.files.sweep(&sandbox.tasks);
            sweep_delay = SWEEP_DELAY.max(now.elapsed() * SWEEP_SHARE);
            sweeps_owed -= 1;
        } else if sandbox.files.is_crowded() {
            sandbox.files.sweep(&sandbox.tasks);
        }
        sandbox.vfs.make_spares();
        sandbox.files.make_blanks();
        if state.active.load(Relaxed) {
            flush_at.get_or_insert(now + FLUSH_DELAY);
            sweeps_owed = crate::files::SWEEPS_TO_FORGET;
        }
        if sweeps_owed > 0 {
            sweep_at.get_or_insert(now + sweep_delay);
        }
        if sandbox.tether.is_timed() {
            untie_at.get_or_insert(now + crate::tether::TERM);
        }
        match flush_at.into_iter().chain(sweep_at).chain(untie_at).min() {
            Some(at) => thread::park_timeout(at.saturating_duration_since(Instant::now())),
            None => thread::park(),
        }
    }
}
