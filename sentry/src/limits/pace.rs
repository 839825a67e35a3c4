//! Spaces out a measurement, so that it takes a bounded share of a processor.

use std::time::{Duration, Instant};

use nix::time::ClockId;

/// A measurement takes at most one part in this many.
const SHARE: u32 = 10;

#[derive(Default)]
pub struct Pace {
    next: Option<Instant>,
}

/// Time on the processor, which unlike the time that passes a busy guest cannot stretch.
fn thread_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(Duration::ZERO, Duration::from)
}

impl Pace {
    pub fn is_due(&self) -> bool {
        self.next.is_none_or(|next| Instant::now() >= next)
    }

    pub fn run<T>(&mut self, measure: impl FnOnce() -> T) -> T {
        let (started, before) = (Instant::now(), thread_time());
        let result = measure();
        self.next = Some(started + thread_time().saturating_sub(before) * SHARE);
        result
    }
}
