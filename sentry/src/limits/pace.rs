//! Spaces out a measurement, so that it takes a bounded share of a processor.

use std::time::{Duration, Instant};

use crate::host::thread_time;

/// A measurement takes at most one part in this many.
const SHARE: u32 = 10;
/// More bytes than a guest takes up in a millisecond.
const FASTEST_GROWTH: u64 = 16 << 20;
const LONGEST_WAIT: Duration = Duration::from_secs(1);

/// The least time in which a guest can take up so many bytes.
pub fn time_to_use(bytes: u64) -> Duration {
    Duration::from_millis(bytes / FASTEST_GROWTH)
}

#[derive(Default)]
pub struct Pace {
    /// When the last measurement began, and how long it makes the next one wait.
    last: Option<(Instant, Duration)>,
}

impl Pace {
    /// With `headroom` bytes left below the limit, none is due before the guest can have used them.
    pub fn is_due(&self, headroom: u64) -> bool {
        let safe_for = LONGEST_WAIT.min(time_to_use(headroom));
        self.last.is_none_or(|(started, wait)| started.elapsed() >= wait.max(safe_for))
    }

    pub fn run<T>(&mut self, measure: impl FnOnce() -> T) -> T {
        let (started, before) = (Instant::now(), thread_time());
        let result = measure();
        self.last = Some((started, thread_time().saturating_sub(before) * SHARE));
        result
    }
}
