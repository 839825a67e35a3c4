//! Which processes may hold a datagram socket: the one that made it, and those that inherit from it.

use netstack::{SocketId, Stack};
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashSet;

use crate::fd::read_table;
use crate::task::{Process, Task};

#[derive(Default)]
struct Held(Mutex<FxHashSet<SocketId>>);

fn held(process: &Process) -> MutexGuard<'_, FxHashSet<SocketId>> {
    process.locals.get::<Held>().0.lock()
}

pub fn may_hold(process: &Process, socket: SocketId) -> bool {
    held(process).contains(&socket)
}

/// The process has made `socket`. Before the set grows, those that have ended leave it.
pub(super) fn add(process: &Process, socket: SocketId, stack: &Stack) {
    let mut held = held(process);
    if held.len() == held.capacity() {
        held.retain(|&known| stack.is_routed(known));
        let room = held.len();
        held.reserve(room);
    }
    held.insert(socket);
}

pub fn inherit(parent: &Process, child: &Process) {
    let inherited = held(parent).clone();
    *held(child) = inherited;
}

/// Forgets the sockets that the task's exec has closed.
pub fn executed(task: &Task) {
    let is_empty = held(&task.process).is_empty();
    if !is_empty && let Ok(table) = read_table(task) {
        let open: FxHashSet<_> = table.iter().map(|(_, real)| SocketId(real.ino)).collect();
        held(&task.process).retain(|socket| open.contains(socket));
    }
}
