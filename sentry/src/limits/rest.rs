//! Tells when the guest sleeps, and so takes nothing up. A server keeps hundreds that do.

use std::time::{Duration, Instant};

use nix::time::ClockId;

use crate::task::Tasks;

/// By then every measurement of what it last did has been due.
const SETTLING_TIME: Duration = Duration::from_millis(1200);
/// The runner's own changes to the overlay take none of the guest's time, and must show too.
const LONGEST_REST: Duration = Duration::from_secs(5);

pub struct Rest {
    /// The processor time of all its processes, and since when that has stood still.
    used: Duration,
    since: Instant,
    sampled: Instant,
}

impl Rest {
    pub fn new() -> Self {
        Self { used: Duration::ZERO, since: Instant::now(), sampled: Instant::now() }
    }

    /// Whether this sample can be left out.
    pub fn goes_on(&mut self, tasks: &Tasks) -> bool {
        let time = |pid| ClockId::pid_cpu_clock_id(pid)?.now().map(Duration::from);
        let used = tasks.leaders().iter().flat_map(|task| task.while_alive(time)).sum();
        let now = Instant::now();
        if std::mem::replace(&mut self.used, used) != used {
            self.since = now;
        }
        let rests = now - self.since >= SETTLING_TIME && now - self.sampled < LONGEST_REST;
        if !rests {
            self.sampled = now;
        }
        rests
    }
}
