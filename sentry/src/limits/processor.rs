//! The limit on processors: whole ones by affinity, which the guest cannot widen, and a fraction
//! by pausing the guest. The sentry's own work counts in both.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use nix::Result;
use nix::time::ClockId;
use nix::unistd::Pid;

use super::pace::Pace;
use crate::host::{Scheduling, schedule};
use crate::task::{Fields, Platform, Task, TaskStat, Tasks};

const TICK: Duration = Duration::from_millis(10);
/// How far the guest may be ahead of its share, or behind it.
const BURST: Duration = Duration::from_millis(100);

/// Keeps `init` and the sentry, which has one thread so far, to enough processors for `count`, and returns their mask.
pub fn confine(init: Pid, count: f64) -> Result<Vec<u8>> {
    let mut mask = vec![0; 1024];
    schedule(init, Scheduling::GetAffinity(&mut mask))?;
    let usable: Vec<_> =
        (0..mask.len() * 8).filter(|cpu| mask[cpu / 8] >> (cpu % 8) & 1 != 0).collect();
    // Sandboxes start at different processors, so that they spread over the host.
    let chosen =
        usable.iter().cycle().skip(init.as_raw().cast_unsigned() as usize % usable.len().max(1));
    mask.fill(0);
    for (cpu, _) in
        chosen.take(usable.len()).zip((0..).take_while(|&taken: &u32| f64::from(taken) < count))
    {
        mask[cpu / 8] |= 1 << (cpu % 8);
    }
    schedule(Pid::this(), Scheduling::SetAffinity(&mask))?;
    schedule(init, Scheduling::SetAffinity(&mask)).map(|_| mask)
}

pub struct Throttle {
    share: f64,
    ticks: u32,
    pace: Pace,
    /// When the time used so far will have been earned.
    earned_at: Instant,
}

impl Throttle {
    pub fn new(share: f64) -> Self {
        Self { share, ticks: 0, pace: Pace::default(), earned_at: Instant::now() }
    }

    /// Pauses the busy tasks if the guest is ahead. One that starts to run meanwhile is paused at
    /// the next sample.
    pub fn hold_back(&mut self, tasks: &Tasks, platform: &Platform) {
        if self.pace.is_due(0) {
            let mut pace = Pace::default();
            pace.run(|| self.sample(tasks, platform));
            self.pace = pace;
        }
    }

    fn sample(&mut self, tasks: &Tasks, platform: &Platform) {
        // A process's own time and that of the children it has waited for.
        let used = |stat: TaskStat| {
            [14, 15, 16, 17]
                .map(|field| stat.field::<u32>(field))
                .into_iter()
                .fold(0, u32::saturating_add)
        };
        let stats = tasks.leaders().into_iter().flat_map(|task| task.while_alive(TaskStat::read));
        let ticks = stats.map(used).fold(sentry_ticks(), u32::saturating_add);
        let spent = TICK * ticks.saturating_sub(std::mem::replace(&mut self.ticks, ticks));
        let now = Instant::now();
        self.earned_at =
            self.earned_at.max(now.checked_sub(BURST).unwrap_or(now)) + spent.div_f64(self.share);
        let debt = self.earned_at.saturating_duration_since(now);
        if debt > BURST / 2 {
            let running = tasks.all().into_iter().filter(|task| is_busy(task));
            platform
                .tracer
                .pause(running.map(|task| task.tid).collect(), now + debt.min(BURST * 5));
        }
    }
}

/// The sentry's processor time, less that of sampling, which a paused guest could never work off.
fn sentry_ticks() -> u32 {
    let time = |clock: ClockId| clock.now().map_or(Duration::ZERO, Duration::from);
    let sampling = time(ClockId::CLOCK_THREAD_CPUTIME_ID);
    let serving = time(ClockId::CLOCK_PROCESS_CPUTIME_ID).saturating_sub(sampling);
    u32::try_from(serving.as_millis() / TICK.as_millis()).unwrap_or(u32::MAX)
}

/// For each task, how often it had slept when it was last looked at.
#[derive(Default)]
struct Sleeps(AtomicU64);

/// Whether it runs, or has run since the last look. One that makes served calls mostly sleeps.
fn is_busy(task: &Task) -> bool {
    /// Being paused and let go again takes this many.
    const OF_A_PAUSE: u64 = 2;
    let Ok(status) = task.read_proc("status").map(Fields) else { return false };
    let sleeps = status.number("voluntary_ctxt_switches", 10).unwrap_or(0);
    let before = task.locals.get::<Sleeps>().0.swap(sleeps, Relaxed);
    sleeps > before + OF_A_PAUSE || status.all("State").any(|state| state.starts_with('R'))
}
