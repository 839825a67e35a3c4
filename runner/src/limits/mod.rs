//! Limits on a sandbox, and who enforces each: a delegated cgroup where there is one, and
//! otherwise the sentry.

pub(crate) mod cgroup;

use std::time::Duration;

use sentry::protocol;

use self::cgroup::{Cgroup, Controller};
use crate::error::{Error, Result};
use crate::text;

/// The most processes and threads, unless [`Limits::pids`] says otherwise.
const DEFAULT_PIDS: u32 = 16384;
const MIN_CPUS: f64 = 0.01;
/// Below this not even a shell starts, and the number was surely meant in another unit.
const MIN_MEMORY: u64 = 1 << 20;

/// Bounds on all of a sandbox's commands together. By default only the number of tasks has one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Limits {
    /// Bytes of resident memory. Past it, the largest process is killed.
    pub memory: Option<u64>,
    /// Processes and threads, by default 16,384. Making another fails with EAGAIN.
    pub pids: Option<u32>,
    /// How many processors' worth of time, 0.01 or more.
    pub cpus: Option<f64>,
    /// Bytes in the overlay. Past it, every process is killed.
    pub disk: Option<u64>,
    /// Time from the sandbox's start. Then every process gets SIGTERM, and 2 s later SIGKILL.
    pub timeout: Option<Duration>,
    /// Refuse to start unless a cgroup enforces `memory` and `cpus`.
    pub require_cgroups: bool,
}

/// One of the [`Limits`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is named as its field")]
pub enum Limit {
    Memory,
    Pids,
    Disk,
    Timeout,
}

impl From<protocol::Limit> for Limit {
    fn from(limit: protocol::Limit) -> Limit {
        match limit {
            protocol::Limit::Memory => Limit::Memory,
            protocol::Limit::Tasks => Limit::Pids,
            protocol::Limit::Disk => Limit::Disk,
            protocol::Limit::Time => Limit::Timeout,
        }
    }
}

impl Limits {
    /// What reaching `limit` did, with the flag that sets it.
    pub fn describe(&self, limit: Limit) -> String {
        let size = |bytes: Option<u64>| text::size(bytes.unwrap_or_default());
        match limit {
            Limit::Memory => format!(
                "the memory limit of {} (--memory) was reached, and a process was killed",
                size(self.memory)
            ),
            Limit::Pids => format!(
                "the limit of {} processes and threads (--pids) was reached",
                self.pids.unwrap_or(DEFAULT_PIDS)
            ),
            Limit::Disk => format!("the disk limit of {} (--disk) was reached", size(self.disk)),
            Limit::Timeout => format!(
                "the time limit of {:?} (--timeout) was reached",
                self.timeout.unwrap_or_default()
            ),
        }
    }

    /// Refuses a limit that is out of range, as starting a sandbox would.
    pub fn check(&self) -> Result<()> {
        let problem = match *self {
            Limits { memory: Some(..MIN_MEMORY), .. } => {
                "--memory needs at least 1 MiB; give a unit, as in 2G"
            }
            Limits { pids: Some(0), .. } => "--pids needs at least 1",
            Limits { cpus: Some(cpus), .. } if !(MIN_CPUS..=1e6).contains(&cpus) => {
                "--cpus needs a number from 0.01 up"
            }
            Limits { timeout: Some(Duration::ZERO), .. } => {
                "--timeout needs more than 0; leave it out for no limit"
            }
            _ => return Ok(()),
        };
        Err(Error::BadOption(problem.to_owned()))
    }

    /// Makes a cgroup that enforces as many of the limits as it can. Returns it, and the limits
    /// that are left to the sentry.
    pub(crate) fn divide(&self) -> Result<(Option<Cgroup>, protocol::Limits)> {
        self.check()?;
        let tasks = self.pids.unwrap_or(DEFAULT_PIDS);
        let is_wanted = self.memory.is_some() || self.cpus.is_some() || self.pids.is_some();
        let cgroup = (is_wanted || self.require_cgroups).then(Cgroup::create).flatten();
        let enforces = |controller| cgroup.as_ref().is_some_and(|cgroup| cgroup.limit(controller));
        let memory = self.memory.filter(|&bytes| !enforces(Controller::Memory(bytes)));
        let processors = self.cpus.filter(|&count| !enforces(Controller::Cpu(count)));
        // The sentry's count is exact, so this is only a second layer.
        enforces(Controller::Pids(tasks));
        if self.require_cgroups && (cgroup.is_none() || memory.is_some() || processors.is_some()) {
            return Err(Error::BadOption(format!(
                "the policy requires cgroups, and none is delegated here. {}",
                cgroup::REMEDY
            )));
        }
        Ok((
            cgroup,
            protocol::Limits { memory, tasks, processors, disk: self.disk, time: self.timeout },
        ))
    }
}
