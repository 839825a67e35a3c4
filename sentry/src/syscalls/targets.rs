//! The task that a call names.

use std::sync::Arc;

use nix::Result;
use nix::errno::Errno;
use nix::unistd::Pid;

use super::call::Call;
use crate::task::{Role, Target, Task};

/// The task that an id names, where 0 is the caller.
pub fn target(call: &Call, id: i32) -> Result<Target> {
    match id {
        0 => Ok(Target::Live(call.task.clone())),
        _ => call.services.tasks.find(Pid::from_raw(id)),
    }
}

/// As [`target`], for a call that changes the task.
pub fn changeable(call: &Call, target: &Target) -> Result<Arc<Task>> {
    let task = target.live()?;
    let permitted = task.process.role != Role::Init && call.identity.may_signal(&task.identity());
    if permitted { Ok(task.clone()) } else { Err(Errno::EPERM) }
}
