//! The limit on tasks. Threads and zombies count, as each holds one of the host's ids.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::task::{Target, Tasks};

/// Tasks that were admitted and are not listed yet.
#[derive(Default)]
pub struct TaskCount(AtomicUsize);

/// Holds a place for a task that is being made.
pub struct TaskSlot(&'static TaskCount);

impl Drop for TaskSlot {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Relaxed);
    }
}

impl TaskCount {
    pub fn reserve(&'static self, tasks: &Tasks, limit: usize) -> Option<TaskSlot> {
        let room = limit.saturating_sub(self.0.fetch_add(1, Relaxed));
        let slot = TaskSlot(self);
        let exact = || {
            let is_zombie = |target: &Target| matches!(target, Target::Zombie(_));
            let zombies = tasks.processes().into_iter().filter(is_zombie).count();
            zombies + tasks.all().iter().filter(|task| !task.process.role.is_internal()).count()
        };
        (tasks.at_most() < room || exact() < room).then_some(slot)
    }
}
