//! One call of the guest, as its handler sees it.
//!
//! A handler decodes, asks `vfs` or `netstack`, and returns a [`Reply`] or the guest's errno. It
//! copies what it needs from guest memory once, and acts only on that copy.

mod arguments;
mod paths;
mod reply;

use std::any::Any;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::task::Waker;

use nix::Result;
use vfs::{Caller, Credentials, Vfs};

pub use arguments::*;
pub use paths::AtFlags;
pub use reply::*;

use crate::files::Descriptor;
use crate::host::{self, Notification};
use crate::sandbox::Sandbox;
use crate::tasks::{Identity, Memory, Task};

pub struct Call<'a> {
    pub sandbox: &'static Sandbox,
    pub task: &'a Arc<Task>,
    pub identity: Arc<Identity>,
    notification: &'a Notification,
    /// Has another thread receive calls while this one is busy.
    pub before_slow_work: &'a dyn Fn(),
}

impl<'a> Call<'a> {
    pub fn new(
        sandbox: &'static Sandbox,
        task: &'a Arc<Task>,
        notification: &'a Notification,
        before_slow_work: &'a dyn Fn(),
    ) -> Self {
        Self { sandbox, task, identity: task.identity(), notification, before_slow_work }
    }

    pub fn number(&self) -> i32 {
        self.notification.syscall.number
    }

    pub fn args(&self) -> &[u64; 6] {
        &self.notification.syscall.args
    }

    pub fn memory(&self) -> Memory<'_> {
        self.task.memory()
    }

    pub fn vfs(&self) -> &'static Arc<Vfs> {
        &self.sandbox.vfs
    }

    /// Who is asking, for `vfs`.
    pub fn caller(&self) -> Caller<'_> {
        self.caller_as(&self.identity.files)
    }

    pub fn caller_as<'c>(&'c self, credentials: &'c Credentials) -> Caller<'c> {
        let (pid, tid) = (self.task.process.pid.as_raw(), self.task.tid.as_raw());
        Caller { credentials, pid, tid, before_slow_work: self.before_slow_work }
    }

    /// What the caller's descriptor is at this moment. Another thread can swap it the next.
    pub fn descriptor(&self, fd: Fd) -> Result<Descriptor> {
        self.sandbox.files.identify(self.task, fd)
    }

    /// A short-lived copy of the caller's descriptor, where the host allows `pidfd_getfd`.
    ///
    /// Only ever a faster way: Docker refuses it. Check that the copy is the file expected.
    pub fn borrow_descriptor(&self, fd: Fd) -> Option<OwnedFd> {
        let process = self.sandbox.features.pidfd_getfd.then(|| self.task.pidfd())??;
        host::pidfd_getfd(process, fd.0).ok()
    }

    /// Gives the caller `file` at its lowest free number, and closes the sentry's copy.
    pub fn add_descriptor(&self, file: impl AsFd, close_on_exec: bool) -> Result<Fd> {
        let listener = &self.sandbox.listener;
        listener.add_descriptor(self.notification, file.as_fd(), None, close_on_exec).map(Fd)
    }

    /// Gives the caller `file` in place of whatever `fd` is.
    pub fn set_descriptor(&self, fd: Fd, file: BorrowedFd<'_>, close_on_exec: bool) -> Result<()> {
        let listener = &self.sandbox.listener;
        listener.add_descriptor(self.notification, file, Some(fd.0), close_on_exec).map(drop)
    }

    /// Ends a [`Reply::Park`] of this task. Register it before the last look at the condition.
    pub fn waker(&self) -> Waker {
        self.sandbox.tracer.waker(self.task)
    }

    /// Keeps `state` for when this same call arrives anew, after parking or a diversion.
    ///
    /// It is dropped if a signal handler runs, the task makes another call, or it ends.
    pub fn keep_progress(&self, state: impl Any + Send) {
        self.task.flow().progress = Some((self.notification.syscall, Box::new(state)));
    }

    /// What an earlier arrival of this call kept.
    pub fn take_progress<T: Any>(&self) -> Option<T> {
        let (_, state) = self.task.flow().progress.take_if(|(_, state)| state.is::<T>())?;
        state.downcast().ok().map(|state| *state)
    }
}
