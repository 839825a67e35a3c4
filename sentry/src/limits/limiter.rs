//! The limits themselves, and the checks that a call makes against them.

use std::path::PathBuf;

use nix::Result;
use nix::errno::Errno;
use nix::unistd::Pid;
use parking_lot::Mutex;

use super::disk::{self, Disk};
use super::processor;
use super::tasks::{TaskCount, TaskSlot};
use crate::fd::Files;
use crate::host::Wakeup;
use crate::protocol::{Event, Limit, Limits, Runner};
use crate::task::{Task, Tasks};

pub struct Limiter {
    pub(super) limits: Limits,
    /// The processors that the guest may use, if not all.
    pub processors: Option<Vec<u8>>,
    runner: &'static Runner,
    tasks: TaskCount,
    reported: Mutex<Vec<Limit>>,
    pub(super) sampler: Wakeup,
    /// Held while every process is being killed.
    pub(super) killing: Mutex<()>,
    pub(super) disk: Mutex<Option<Disk>>,
}

impl Limiter {
    /// Applies to `init` what every guest is to inherit.
    pub fn new(limits: Limits, init: Pid, runner: &'static Runner) -> Result<Self> {
        let processors =
            limits.processors.map(|count| processor::confine(init, count)).transpose()?;
        limits.disk.map(|bytes| disk::bound_each_file(init, bytes)).transpose()?;
        let (tasks, reported, sampler, killing, disk) = Default::default();
        Ok(Self { limits, processors, runner, tasks, reported, sampler, killing, disk })
    }

    /// So that a command is not killed for what an earlier one did.
    pub fn wait_for_kills(&self) {
        drop(self.killing.lock());
    }

    /// A command has been queued.
    pub fn wake(&self) {
        self.sampler.wake();
    }

    /// Counts what the overlay holds before any command can add to it.
    pub fn measure_disk(&self, files: &'static Files, tasks: &'static Tasks, store: PathBuf) {
        *self.disk.lock() = self.limits.disk.map(|bytes| Disk::new(files, tasks, store, bytes));
    }

    /// Once every guest is gone, since a short run may end between two samples.
    pub fn sample_disk_at_last(&self) {
        if self.disk.lock().as_mut().is_some_and(Disk::is_exceeded_now) {
            self.report(Limit::Disk);
        }
    }

    /// Whether the task's limit on a file's size is the one that the disk limit set.
    pub fn bounds_files_of(&self, task: &Task) -> bool {
        self.limits.disk.is_some_and(|bytes| disk::is_bounded_by(task, bytes))
    }

    /// ENOSPC for more than the whole limit, which one call could take between two samples.
    pub fn admit_allocation(&self, length: u64) -> Result<()> {
        if self.limits.disk.is_some_and(|bytes| length > bytes) {
            self.report(Limit::Disk);
            return Err(Errno::ENOSPC);
        }
        Ok(())
    }

    /// EAGAIN at the limit, as from a cgroup.
    pub fn admit_task(&'static self, tasks: &Tasks) -> Result<TaskSlot> {
        let slot = self.tasks.reserve(tasks, self.limits.tasks as usize);
        slot.ok_or(Errno::EAGAIN).inspect_err(|_| self.report(Limit::Tasks))
    }

    pub fn needs_sampling(&self) -> bool {
        self.needs_frequent_samples() || self.limits.time.is_some()
    }

    pub(super) fn needs_frequent_samples(&self) -> bool {
        let Limits { memory, disk, processors, .. } = self.limits;
        memory.is_some() || disk.is_some() || processors.is_some_and(|count| count.fract() > 0.0)
    }

    /// Tells the runner of each limit once.
    pub fn report(&self, limit: Limit) {
        let mut reported = self.reported.lock();
        if !reported.contains(&limit) {
            reported.push(limit);
            self.runner.report(&Event::Limit(limit));
        }
    }
}
