//! How far a task's current call has come. The worker that serves it and the tracer share this.
//!
//! What a state holds may take other locks when it is dropped. So each change returns what it
//! displaced, for the caller to drop once the task's lock is released.

use std::any::Any;
use std::mem::{replace, take};

use crate::abi::Syscall;

/// What a handler kept for when this same call arrives anew.
pub struct Progress(pub Syscall, pub Box<dyn Any + Send>);

#[derive(Default)]
pub enum CallState {
    /// Nothing is known that outlasts the answer.
    #[default]
    Plain,
    /// The call has been here before, or is going to come back.
    Unfinished(Progress),
    /// The call is parked or continued, and may sleep until a signal ends it with EINTR.
    Interruptible { number: i32, progress: Option<Progress> },
    /// The call names another task, was continued, and may not have run yet.
    NamingTask,
    /// The call makes a task, whose place under the limit is held.
    Forking { _slot: Box<dyn Send> },
    /// The task runs calls of the sentry's choosing, and then goes back to its `own`.
    Injected { own: Box<CallState>, is_naming_task: bool },
}

pub type Displaced = CallState;

impl CallState {
    /// The state of the task's own call.
    fn own(&mut self) -> &mut Self {
        match self {
            Self::Injected { own, .. } => own,
            own => own,
        }
    }

    pub fn is_injected(&self) -> bool {
        matches!(self, Self::Injected { .. })
    }

    pub fn set_injected(&mut self, is_injected: bool) {
        *self = match (take(self), is_injected) {
            (Self::Injected { own, .. }, false) => *own,
            (state @ Self::Injected { .. }, true) | (state, false) => state,
            (own, true) => Self::Injected { own: Box::new(own), is_naming_task: false },
        };
    }

    /// A call of the task's own has arrived. Only progress that was kept for this very call stays.
    pub fn begin(&mut self, call: Syscall) -> Displaced {
        let kept = self.take_progress_if(|progress| progress.0 == call);
        replace(self, kept.map_or(Self::Plain, Self::Unfinished))
    }

    pub fn keep_progress(&mut self, kept: Progress) -> Displaced {
        match self.own() {
            Self::Interruptible { progress, .. } => {
                progress.replace(kept).map_or(Self::Plain, Self::Unfinished)
            }
            own => replace(own, Self::Unfinished(kept)),
        }
    }

    pub fn has_progress(&self) -> bool {
        match self {
            Self::Injected { own, .. } => own.has_progress(),
            own => {
                matches!(own, Self::Unfinished(_) | Self::Interruptible { progress: Some(_), .. })
            }
        }
    }

    pub fn take_progress_if(&mut self, wanted: impl FnOnce(&Progress) -> bool) -> Option<Progress> {
        let own = self.own();
        if let Self::Interruptible { progress, .. } = own {
            return progress.take_if(|progress| wanted(progress));
        }
        match take(own) {
            Self::Unfinished(progress) if wanted(&progress) => Some(progress),
            other => {
                *own = other;
                None
            }
        }
    }

    /// The number of the task's own call, if a signal may end it with EINTR.
    pub fn interruptible(&self) -> Option<i32> {
        match self {
            Self::Injected { own, .. } => own.interruptible(),
            Self::Interruptible { number, .. } => Some(*number),
            _ => None,
        }
    }

    /// An injected call that sleeps says nothing about the task's own.
    pub fn note_may_sleep(&mut self, number: i32) -> Displaced {
        if self.is_injected() {
            return Self::Plain;
        }
        let progress = self.take_progress_if(|_| true);
        replace(self, Self::Interruptible { number, progress })
    }

    pub fn is_naming_task(&self) -> bool {
        matches!(self, Self::NamingTask | Self::Injected { is_naming_task: true, .. })
    }

    pub fn set_naming_task(&mut self, is_naming: bool) -> Displaced {
        match self {
            Self::Injected { is_naming_task, .. } => *is_naming_task = is_naming,
            _ if is_naming => return replace(self, Self::NamingTask),
            Self::NamingTask => *self = Self::Plain,
            _ => {}
        }
        Self::Plain
    }

    pub fn is_forking(&self) -> bool {
        matches!(self, Self::Forking { .. })
    }

    pub fn set_forking(&mut self, slot: Option<Box<dyn Send>>) -> Displaced {
        replace(self.own(), slot.map_or(Self::Plain, |_slot| Self::Forking { _slot }))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use syscalls::Sysno;

    use super::*;

    fn lock_of(fd: u64) -> Syscall {
        Syscall::new(Sysno::flock, [fd])
    }

    /// A call that kept progress and was parked.
    fn parked() -> CallState {
        let mut state = CallState::Plain;
        _ = state.keep_progress(Progress(lock_of(3), Box::new(())));
        _ = state.note_may_sleep(lock_of(3).number);
        state.set_injected(true);
        state
    }

    #[test]
    fn progress_is_kept_only_for_the_same_call() {
        for (fd, is_kept) in [(3, true), (4, false)] {
            let mut state = parked();
            state.set_injected(false);
            assert_eq!(state.begin(lock_of(fd)).has_progress(), !is_kept);
            assert_eq!((state.has_progress(), state.interruptible()), (is_kept, None));
        }
    }

    #[test]
    fn injected_calls_leave_the_own_call_as_it_was() {
        let mut state = parked();
        state.set_injected(true);
        _ = state.note_may_sleep(Sysno::ppoll.id());
        _ = state.set_naming_task(true);
        assert!(state.is_naming_task());
        state.set_injected(false);
        assert!(!state.is_injected() && !state.is_naming_task() && state.has_progress());
        assert_eq!(state.interruptible(), Some(Sysno::flock.id()));
    }

    #[test]
    fn a_failed_fork_gives_its_slot_back_at_the_next_call() {
        let (mut state, slot) = (CallState::Plain, Arc::new(()));
        _ = state.set_forking(Some(Box::new(slot.clone())));
        _ = state.set_naming_task(false);
        assert_eq!(Arc::strong_count(&slot), 2);
        _ = state.begin(lock_of(3));
        assert_eq!(Arc::strong_count(&slot), 1);
    }
}
