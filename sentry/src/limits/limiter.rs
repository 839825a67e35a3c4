//! The limits themselves, and the checks that a call makes against them.

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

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
    /// The thread that tells the runner of a limit, unless a command ends first.
    housekeeping: &'static Wakeup,
    reached: Mutex<Vec<Limit>>,
    /// How many of those the runner has been told of.
    reported: Mutex<usize>,
    /// The limits that have killed since the runner was last told.
    killers: Mutex<Vec<Limit>>,
    pub(super) sampler: Wakeup,
    /// Held while every process is being killed.
    pub(super) killing: Mutex<()>,
    disk: Mutex<Option<Disk>>,
    is_disk_full: AtomicBool,
}

impl Limiter {
    /// Applies to `init` what every guest is to inherit.
    pub fn new(
        limits: Limits,
        init: Pid,
        runner: &'static Runner,
        housekeeping: &'static Wakeup,
    ) -> Result<Self> {
        let processors =
            limits.processors.map(|count| processor::confine(init, count)).transpose()?;
        limits.disk.map(|bytes| disk::bound_each_file(init, bytes)).transpose()?;
        let (tasks, reached, reported, sampler, killing, disk, is_disk_full) = Default::default();
        Ok(Self {
            limits,
            processors,
            runner,
            tasks,
            housekeeping,
            reached,
            reported,
            killers: Mutex::default(),
            sampler,
            killing,
            disk,
            is_disk_full,
        })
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
        self.with_disk(|_| false);
    }

    pub(super) fn with_disk(&self, look: impl FnOnce(&mut Disk) -> bool) -> bool {
        let mut disk = self.disk.lock();
        let Some(disk) = &mut *disk else { return false };
        let found = look(disk);
        self.is_disk_full.store(disk.is_full(), Relaxed);
        found
    }

    /// Once every guest is gone, since a short run may end between two samples.
    pub fn sample_disk_at_last(&self) {
        if self.with_disk(Disk::is_exceeded_now) {
            self.report(Limit::Disk);
        }
    }

    pub(super) fn disk_headroom(&self) -> u64 {
        self.disk.lock().as_ref().map_or(u64::MAX, Disk::headroom)
    }

    /// A call has failed with ENOSPC. Returns whether that was the limit's doing, and files have
    /// been removed since, so that the call may be tried again.
    pub fn has_room_again(&self) -> bool {
        if !self.is_disk_full.load(Relaxed) {
            return false;
        }
        let has_room = self.with_disk(Disk::has_room_now);
        if !has_room {
            self.report(Limit::Disk);
        }
        has_room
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

    /// Notes that a limit was reached. It never waits, so a stopped runner holds up no kill.
    pub fn report(&self, limit: Limit) {
        let mut reached = self.reached.lock();
        if !reached.contains(&limit) {
            reached.push(limit);
            self.housekeeping.wake();
        }
    }

    /// Notes that a limit is about to kill.
    pub(super) fn report_kill(&self, limit: Limit) {
        self.report(limit);
        let mut killers = self.killers.lock();
        if !killers.contains(&limit) {
            killers.push(limit);
            self.housekeeping.wake();
        }
    }

    /// Tells the runner of each limit once, and of its kills.
    pub fn send_reports(&self) {
        let mut reported = self.reported.lock();
        let reached = self.reached.lock().clone();
        reached[*reported..].iter().for_each(|&limit| self.runner.report(&Event::Limit(limit)));
        *reported = reached.len();
        let killers = std::mem::take(&mut *self.killers.lock());
        killers.into_iter().for_each(|limit| self.runner.report(&Event::Killed(limit)));
    }
}
