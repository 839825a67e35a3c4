//! The thread that samples memory, disk and processor time, and enforces the timeout.

use std::thread;
use std::time::{Duration, Instant};

use super::disk::Disk;
use super::limiter::Limiter;
use super::memory::MemoryWatch;
use super::pace::time_to_use;
use super::processor::Throttle;
use super::rest::Rest;
use crate::fd::Files;
use crate::host::send_signal;
use crate::protocol::{Limit, Limits};
use crate::task::{Platform, Tasks};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(20);
/// While the guest's memory grows.
const SHORT_INTERVAL: Duration = Duration::from_millis(4);
/// While it sleeps, if it could not reach a limit sooner.
const LONG_INTERVAL: Duration = Duration::from_millis(100);
/// From the timeout's SIGTERM to its SIGKILL.
const GRACE_PERIOD: Duration = Duration::from_secs(2);

pub struct Sampler<'a> {
    pub limiter: &'a Limiter,
    pub tasks: &'a Tasks,
    pub files: &'a Files,
    pub platform: &'a Platform,
    /// The memory that System V segments take, attached or not.
    pub segment_bytes: &'a dyn Fn() -> u64,
    /// Whether any command is queued or running.
    pub has_commands: &'a dyn Fn() -> bool,
}

impl Sampler<'_> {
    pub fn run(&self) -> ! {
        let (limiter, started) = (self.limiter, Instant::now());
        let Limits { memory, processors, time, .. } = limiter.limits;
        let mut throttle = processors.filter(|count| count.fract() > 0.0).map(Throttle::new);
        let mut memory = memory.map(|limit| {
            MemoryWatch::new(limit, self.tasks, self.files, self.platform, self.segment_bytes)
        });
        let (mut terminated, mut rest) = (false, Rest::new());
        limiter.sampler.register();
        loop {
            let is_empty = !(self.has_commands)() && !self.has_guests();
            let mut pause = match rest.goes_on(self.tasks) {
                true => self.pause_at_rest(memory.as_ref()),
                false => self.sample(memory.as_mut(), throttle.as_mut()),
            };
            match time.map(|allowed| (allowed, started.elapsed())) {
                Some((allowed, spent)) if spent >= allowed.saturating_add(GRACE_PERIOD) => {
                    self.kill_all()
                }
                Some((allowed, spent)) if spent >= allowed && terminated => {}
                Some((allowed, spent)) if spent >= allowed => {
                    terminated = true;
                    limiter.report(Limit::Time);
                    self.signal_all(libc::SIGTERM);
                    self.signal_all(libc::SIGCONT);
                }
                Some((allowed, spent)) if limiter.needs_frequent_samples() => {
                    pause = pause.min(allowed - spent)
                }
                Some((allowed, spent)) => pause = allowed - spent,
                // A server keeps hundreds of sandboxes that run nothing.
                None if is_empty => thread::park(),
                None => {}
            }
            thread::sleep(pause);
        }
    }

    /// Enforces the limits, and returns how long the next sample may wait.
    fn sample(
        &self,
        memory: Option<&mut MemoryWatch>,
        throttle: Option<&mut Throttle>,
    ) -> Duration {
        let report = || self.limiter.report_kill(Limit::Memory);
        let is_growing = memory.is_some_and(|memory| memory.enforce(report));
        if self.limiter.with_disk(Disk::is_exceeded) {
            self.limiter.report_kill(Limit::Disk);
            self.kill_all();
        }
        if let Some(throttle) = throttle {
            throttle.hold_back(self.tasks, self.platform);
        }
        if is_growing { SHORT_INTERVAL } else { SAMPLE_INTERVAL }
    }

    fn pause_at_rest(&self, memory: Option<&MemoryWatch>) -> Duration {
        let of_memory = memory.map_or(u64::MAX, MemoryWatch::headroom);
        let headroom = of_memory.min(self.limiter.disk_headroom());
        time_to_use(headroom).clamp(SAMPLE_INTERVAL, LONG_INTERVAL)
    }

    fn has_guests(&self) -> bool {
        self.tasks.leaders().iter().any(|task| !task.process.role.is_internal())
    }

    fn signal_all(&self, signal: i32) {
        for task in self.tasks.leaders().iter().filter(|task| !task.process.role.is_internal()) {
            _ = task.while_alive(|pid| send_signal(pid, signal));
        }
    }

    /// Goes on until they are gone, since one may be born while the others are killed.
    fn kill_all(&self) {
        let _killing = self.limiter.killing.lock();
        while self.has_guests() {
            self.signal_all(libc::SIGKILL);
            thread::sleep(SAMPLE_INTERVAL);
        }
    }
}
