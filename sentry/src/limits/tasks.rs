//! The limit on tasks. Threads and zombies count, as each holds one of the host's ids.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use nix::Result;
use nix::errno::Errno;

use super::Limiter;
use crate::protocol::Limit;
use crate::sandbox::Sandbox;
use crate::tasks::Target;

/// Tasks that were admitted and are not listed yet.
#[derive(Default)]
pub(super) struct Count(AtomicUsize);

/// Holds a place for a task that is being made.
pub struct Admission(&'static Count);

impl Drop for Admission {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Relaxed);
    }
}

impl Limiter {
    /// EAGAIN at the limit, as from a cgroup.
    pub fn admit_task(&'static self, sandbox: &Sandbox) -> Result<Admission> {
        let (others, admission) =
            (self.admission.0.fetch_add(1, Relaxed), Admission(&self.admission));
        let exact = || {
            let zombies = sandbox
                .tasks
                .processes()
                .into_iter()
                .filter(|target| matches!(target, Target::Zombie(_)));
            zombies.count()
                + sandbox.tasks.all().iter().filter(|task| !task.process.role.is_usruns()).count()
        };
        let room = (self.limits.tasks as usize).saturating_sub(others);
        if sandbox.tasks.at_most() < room || exact() < room {
            return Ok(admission);
        }
        self.report(sandbox, Limit::Tasks);
        Err(Errno::EAGAIN)
    }
}
