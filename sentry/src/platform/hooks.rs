//! What the tracer needs from the layers above it.
//!
//! Every method runs on the tracer's thread, while a task is stopped and others may wait for it.
//! None may sleep, flush or send.

use std::sync::Arc;

use nix::errno::Errno;
use nix::unistd::Pid;

use super::injection::InjectedCall;
use crate::abi::{Exit, Syscall};
use crate::arch::{Registers, Rollback};
use crate::host::SignalInfo;

/// A guest thread, and the state of its call that the tracer shares with the workers.
pub trait Thread: Sized + Send + Sync + 'static {
    fn tid(&self) -> Pid;
    /// Equal for threads that share their memory.
    fn address_space(&self) -> u64;
    /// Whether it has a handler for `signal`.
    fn catches(&self, signal: i32) -> bool;
    fn send_signal(&self, signal: i32);
    /// It starts or stops running calls of the sentry's choosing.
    fn set_injected(&self, is_injected: bool);
    /// Its own call, of this number, goes on to where a signal may end it.
    fn note_may_sleep(&self, number: i32);
    /// It has stopped, and not to report a fork. So any call that was continued for it is over.
    fn note_stopped(&self);
    /// Whether a continued call of its that names another task may not have run yet.
    fn may_still_name_task(&self) -> bool;
    /// Returns whether this is the first wake-up since its call arrived.
    fn mark_woken(&self) -> bool;
    fn is_woken(&self) -> bool;
    /// Set if it must make a served call before it runs on: where it can make one.
    fn refresh_site(&self) -> Option<u64>;
    /// It has made that call. Returns what else it must run, which ends with [`super::Outcome::Again`].
    fn take_refresh_call(&self) -> Option<InjectedCall<Self>>;
}

/// Learns of tasks being born, executing and ending.
pub trait Lifecycle<T> {
    /// `parent` has made a task with this id and these `CLONE_*` flags, unless that is gone already.
    fn cloned(&self, parent: &T, child: Option<(Pid, i32)>) -> Option<Arc<T>>;
    /// Whether a new task, which no parent has reported, never will be and must be killed.
    fn is_orphan(&self, tid: Pid) -> bool;
    /// The task's id is about to be freed. Returns the tasks whose calls have named it.
    fn unlist(&self, task: &T) -> Vec<Arc<T>>;
    /// An unlisted thread has taken over its leader's id by an exec. Returns it under that id.
    fn became_leader(&self, thread: &T) -> Arc<T>;
    /// The task has a new program, which has not run yet. Returns whether it may.
    fn executed(&self, task: &T, call_site: u64, stack: u64) -> bool;
    /// The task has entered a group stop.
    fn job_stopped(&self, task: &T, signal: i32);
    /// An unlisted task has ended, and its parent cannot know yet.
    fn ended(&self, task: &T, exit: Exit);
    /// Now its parent can. Not called for the tasks that a shutdown kills.
    fn reaped(&self, task: &T, exit: Exit);
}

/// Looks at a task's own calls where they stop for the tracer.
pub trait CallHooks<T> {
    /// The task has left `call` and stopped for `signal`, or for the tracer if there is none.
    fn repair(
        &self,
        task: &T,
        call: Syscall,
        result: i64,
        signal: Option<i32>,
    ) -> Option<Repair<T>>;
    /// Whether the task is to stop at each of its own calls, and be repaired after each.
    fn is_watched(&self, task: &T) -> bool;
    /// A watched task is entering `call`.
    fn entering(&self, task: &T, call: Syscall) -> Entry;
    /// The task has stopped for a signal. If that is inside the shortcut, what takes it out.
    fn roll_back(&self, task: &T, registers: Registers) -> Option<Rollback>;
    /// The task is about to take `signal`.
    fn delivering(&self, task: &T, signal: i32);
    /// What its handler is to be told of that signal, if not what `real` gives.
    fn signal_info(&self, task: &T, real: &dyn Fn() -> Option<SignalInfo>) -> Option<SignalInfo>;
}

/// What becomes of a call that a watched task is entering.
#[derive(Clone, Copy)]
pub enum Entry {
    Run,
    /// It returns at once, since a repair has its result.
    RunWithoutSleeping,
    /// It does not run.
    Fail(Errno),
}

/// How to undo what being traced did to a call.
pub enum Repair<T> {
    /// Give the call this result instead.
    Result(i64),
    /// Run this for the rest of the call.
    Finish(InjectedCall<T>),
}
