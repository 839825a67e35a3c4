//! A call whose task waits for the answer, and the ways to end it.

use std::any::Any;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use nix::Result;
use nix::unistd::Pid;
use vfs::{Caller, Credentials};

use super::identity::Identity;
use super::memory::Memory;
use super::thread::Task;
use crate::abi::{ERESTARTNOINTR, Fd, Syscall};
use crate::platform::{self, Notification};

pub type Platform = platform::Platform<Task>;
pub type InjectedCall = platform::InjectedCall<Task>;
pub type Outcome = platform::Outcome<Task>;

pub enum Reply {
    /// The call returns this.
    Value(i64),
    /// The kernel runs the call. Only a checked row may say so, and only if that is safe with any
    /// bytes in guest memory and any descriptor that the guest could swap in.
    Continue,
    /// As `Continue`, for a call that names this task: its id is not freed until the call has run.
    ContinueOn(Arc<Task>),
    /// The task sleeps, open to signals, until its [`PendingCall::waker`] is woken or `until`.
    /// The call then arrives anew, perhaps early.
    Park { until: Option<Instant> },
    /// The task runs another call in place of this one.
    Inject(InjectedCall),
    /// The answer comes later, and until then only SIGKILL reaches the task.
    Later(Box<dyn FnOnce(Arc<Task>, Notification)>),
}

impl Reply {
    pub const OK: Self = Self::Value(0);

    pub fn count(count: usize) -> Self {
        Self::Value((count as u64).cast_signed())
    }
}

impl From<Fd> for Reply {
    fn from(fd: Fd) -> Self {
        Self::Value(fd.0.into())
    }
}

/// What a handler is about to do, as far as that decides which processor it should run on.
#[derive(Clone, Copy)]
pub enum NextStep {
    /// Give the task a descriptor.
    AddDescriptor,
    /// Have it execute a program.
    Exec,
    /// Something that may start a thread or show the task's affinity.
    Other,
}

/// The thread that serves a call.
#[derive(Clone, Copy)]
pub struct Worker<'a> {
    /// Has another thread receive calls while this one is busy.
    pub before_slow_work: &'a dyn Fn(),
    pub prepare_for: &'a dyn Fn(NextStep),
}

impl Worker<'_> {
    /// For a thread that is none of the pool's.
    pub const NONE: Worker<'static> = Worker { before_slow_work: &|| {}, prepare_for: &|_| {} };
}

/// What may be done to the task that made a call. It gives access to nothing else.
pub struct PendingCall<'a> {
    pub task: &'a Arc<Task>,
    pub identity: Arc<Identity>,
    pub worker: Worker<'a>,
    notification: &'a Notification,
    platform: &'static Platform,
}

impl<'a> PendingCall<'a> {
    pub fn new(
        platform: &'static Platform,
        task: &'a Arc<Task>,
        notification: &'a Notification,
        worker: Worker<'a>,
    ) -> Self {
        Self { task, identity: task.identity(), worker, notification, platform }
    }

    pub fn syscall(&self) -> Syscall {
        self.notification.syscall
    }

    pub fn args(&self) -> &[u64; 6] {
        &self.notification.syscall.args
    }

    pub fn memory(&self) -> Memory<'_> {
        self.task.memory()
    }

    /// Who is asking, for `vfs`.
    pub fn caller(&self) -> Caller<'_> {
        self.caller_as(&self.identity.files)
    }

    pub fn caller_as<'c>(&'c self, credentials: &'c Credentials) -> Caller<'c> {
        let (pid, tid) = (self.task.process.pid.as_raw(), self.task.tid.as_raw());
        Caller { credentials, pid, tid, before_slow_work: self.worker.before_slow_work }
    }

    pub fn prepare_for(&self, step: NextStep) {
        (self.worker.prepare_for)(step);
    }

    /// Gives the caller `file` at its lowest free number, and closes the sentry's copy.
    pub fn add_descriptor(&self, file: impl AsFd, close_on_exec: bool) -> Result<Fd> {
        self.give(file.as_fd(), None, close_on_exec)
    }

    /// Gives the caller `file` in place of whatever `fd` is.
    pub fn set_descriptor(&self, fd: Fd, file: BorrowedFd<'_>, close_on_exec: bool) -> Result<()> {
        self.give(file, Some(fd.0), close_on_exec).map(drop)
    }

    fn give(&self, file: BorrowedFd<'_>, number: Option<RawFd>, close_on_exec: bool) -> Result<Fd> {
        let (listener, replace) = (&self.platform.listener, self.worker.before_slow_work);
        listener.add_descriptor(self.notification, file, number, close_on_exec, replace).map(Fd)
    }

    /// Whether the signal mask that `/proc` shows may be the tracer's, and not the task's own.
    pub fn may_have_signals_blocked(&self) -> bool {
        self.platform.listener.has_stopped(self.notification)
    }

    /// Returns once none of these tasks can run on in user mode without stopping first.
    pub fn interrupt(&self, tids: Vec<Pid>) {
        self.platform.tracer.interrupt(tids);
    }

    /// Has the task stop for the tracer, and then make this call again.
    pub fn restart(&self) -> Reply {
        self.interrupt(vec![self.task.tid]);
        Reply::Value(-ERESTARTNOINTR)
    }

    /// Ends a [`Reply::Park`] of this task. Register it before the last look at the condition.
    pub fn waker(&self) -> Waker {
        self.platform.tracer.waker(self.task)
    }

    /// Keeps `state` for when this same call arrives anew. See [`Task::keep_progress`].
    pub fn keep_progress(&self, state: impl Any + Send) {
        self.task.keep_progress(self.syscall(), state);
    }

    /// What an earlier arrival of this call kept.
    pub fn take_progress<T: Any>(&self) -> Option<T> {
        self.task.take_progress()
    }
}
