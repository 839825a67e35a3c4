//! Keeps count while all threads of one address space come to a stop.

use nix::unistd::Pid;
use rustc_hash::FxHashSet;

use super::handle::StoppedAction;

pub struct Rendezvous<T> {
    /// The task that asked.
    pub leader: Pid,
    pub members: FxHashSet<Pid>,
    /// Those that may still be running.
    awaited: FxHashSet<Pid>,
    pub action: StoppedAction<T>,
}

impl<T> Rendezvous<T> {
    pub fn new(leader: Pid, members: FxHashSet<Pid>, action: StoppedAction<T>) -> Self {
        Self { leader, awaited: members.clone(), members, action }
    }

    /// Returns whether it was the last.
    pub fn arrive(&mut self, tid: Pid) -> bool {
        self.awaited.remove(&tid) && self.awaited.is_empty()
    }
}
