//! The thread that does what no call waits for: it sends audit notes, writes out the journal,
//! makes files ahead, and forgets what the guest has closed. It sleeps while the guest is idle,
//! unless a deleted file is still open.

use std::thread;
use std::time::{Duration, Instant};

use crate::dispatch::Placement;
use crate::fd::copy_up;
use crate::host::{Wakeup, trim_heap};
use crate::syscalls::Services;

const FLUSH_DELAY: Duration = Duration::from_millis(100);
const SWEEP_DELAY: Duration = Duration::from_millis(500);
/// Sweeps that nothing presses for take at most this fraction of the time.
const SWEEP_SHARE: u32 = 50;

pub fn run(wakeup: &Wakeup, services: &Services, placement: &Placement) {
    let Services { vfs, tasks, files, locks, ipc, audit, limiter, .. } = services;
    wakeup.register();
    let (mut flush_at, mut sweep_at) = (None, None);
    let mut sweep_delay = SWEEP_DELAY;
    loop {
        let now = Instant::now();
        let tick_at = placement.tick(now);
        if flush_at.take_if(|at| *at <= now).is_some() {
            if wakeup.is_active() {
                sweep_at.get_or_insert(now + sweep_delay);
            }
            wakeup.clear_activity();
            audit.flush();
            if let Err(errno) = vfs.flush() {
                tracing::warn!(%errno, "cannot write the overlay's journal");
            }
        }
        if sweep_at.take_if(|at| *at <= now).is_some() {
            tasks.forget_reaped();
            locks.drop_abandoned();
            ipc.segments.drop_removed(tasks);
            files.sweep();
            copy_up::drop_arrived(files);
            trim_heap();
            sweep_delay = SWEEP_DELAY.max(now.elapsed() * SWEEP_SHARE);
            // The flush removes the content that the sweep has freed.
            flush_at.get_or_insert(now);
            sweep_at = files.keeps_deleted_content().then(|| now + sweep_delay);
        } else if files.is_sweep_due() {
            files.sweep();
        }
        limiter.send_reports();
        vfs.make_spares();
        if wakeup.is_active() {
            flush_at.get_or_insert(now + FLUSH_DELAY);
            sweep_at.get_or_insert(now + sweep_delay);
        }
        match flush_at.into_iter().chain(sweep_at).chain(tick_at).min() {
            Some(at) => thread::park_timeout(at.saturating_duration_since(Instant::now())),
            None => thread::park(),
        }
    }
}
