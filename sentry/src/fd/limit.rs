//! A process's limit on descriptors.
//!
//! The kernel enforces the soft limit. The hard one is only recorded and the real one stays the
//! user's, so that the sentry can still put a descriptor into a process that has lowered its own.

use std::sync::Arc;

use nix::Result;
use nix::errno::Errno;
use parking_lot::{Mutex, MutexGuard};

use crate::host::exchange_limit;
use crate::task::{Process, Task};

/// Its lock comes before a task's `alive`.
#[derive(Default)]
struct State {
    /// The soft and hard limit that the guest sees, once the kernel's may differ.
    recorded: Option<[u64; 2]>,
    /// How many [`Lifted`] there are.
    lifts: usize,
}

fn state_of(process: &Process) -> MutexGuard<'_, State> {
    process.locals.get::<Mutex<State>>().lock()
}

fn real(task: &Task, new: Option<[u64; 2]>) -> Result<[u64; 2]> {
    task.while_alive(|tid| exchange_limit(tid, libc::RLIMIT_NOFILE, new))
}

impl State {
    fn get(&self, task: &Task) -> Result<[u64; 2]> {
        self.recorded.map_or_else(|| real(task, None), Ok)
    }

    fn apply(&mut self, task: &Task, [soft, hard]: [u64; 2]) -> Result<()> {
        let [_, most] = real(task, None)?;
        real(task, Some([if self.lifts == 0 { soft } else { most }, most]))?;
        self.recorded = Some([soft, hard]);
        Ok(())
    }
}

/// `prlimit`: returns the limits as they were, and sets them if `new` is given.
pub fn exchange(task: &Task, new: Option<[u64; 2]>) -> Result<[u64; 2]> {
    let mut state = state_of(&task.process);
    let old = state.get(task)?;
    match new {
        Some([soft, hard]) if soft > hard => Err(Errno::EINVAL),
        Some([_, hard]) if hard > old[1] => Err(Errno::EPERM),
        Some(new) => state.apply(task, new).map(|()| old),
        None => Ok(old),
    }
}

pub fn inherit(parent: &Process, child: &Task) {
    if child.is_leader() {
        let recorded = state_of(parent).recorded;
        state_of(&child.process).recorded = recorded;
    }
}

/// While this lasts, a process may have as many descriptors as the user may.
pub struct Lifted(Arc<Task>);

impl Lifted {
    pub fn new(task: &Arc<Task>) -> Result<Self> {
        let mut state = state_of(&task.process);
        let own = state.get(task)?;
        state.lifts += 1;
        state.apply(task, own).inspect_err(|_| state.lifts -= 1).map(|()| Self(task.clone()))
    }
}

impl Drop for Lifted {
    fn drop(&mut self) {
        let mut state = state_of(&self.0.process);
        state.lifts -= 1;
        // It fails only for a task that is gone.
        _ = state.get(&self.0).and_then(|own| state.apply(&self.0, own));
    }
}
