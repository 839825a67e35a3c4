//! After a copy-up, finds who still has the host's file, and has each of them move to the copy.
//!
//! Only a task that is in a call can be given a descriptor. So the holders are marked stale and
//! interrupted, and each process carries out the [`Migration`] before any of its threads runs on.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, MutexGuard};
use vfs::Node;

use super::files::Files;
use super::migration::{HostFile, Migration, Step, give_up};
use super::scan::Threads;
use crate::host::id_of;
use crate::task::{PendingCall, Process, Task};

/// The most copied-up files of which a descriptor may still come out of a socket.
const MAX_LATE: usize = 256;

/// For each process, the migrations that it has not finished. The tracer takes this lock.
#[derive(Default)]
struct Pending {
    migrations: Vec<Arc<Migration>>,
    /// The thread that is carrying them out, while the others wait.
    migrant: Weak<Task>,
}

fn pending_of(process: &Process) -> MutexGuard<'_, Pending> {
    process.locals.get::<Mutex<Pending>>().lock()
}

/// Held from before a file's readers are looked for until they are marked.
#[derive(Default)]
struct Following(Mutex<()>);

/// The migrations of files that were sent over a socket, and may not have arrived.
#[derive(Default)]
struct Late(Mutex<VecDeque<Arc<Migration>>>);

fn late(files: &Files) -> MutexGuard<'_, VecDeque<Arc<Migration>>> {
    files.locals.get::<Late>().0.lock()
}

/// A new task has its parent's descriptors and mappings, moved or not.
pub fn inherit(parent: &Process, child: &Task) {
    if child.is_leader() {
        let migrations = pending_of(parent).migrations.clone();
        pending_of(&child.process).migrations = migrations;
    }
    update_stale(child);
}

/// Marks the task stale if its process has a migration to finish.
pub fn update_stale(task: &Task) {
    let pending = pending_of(&task.process);
    task.set_stale(!pending.migrations.is_empty());
}

/// The process has ended.
pub fn forget(process: &Process) {
    let migrations = std::mem::take(&mut pending_of(process).migrations);
    drop(migrations);
}

/// To be called after anything that may have copied `node` up, and before the copy can change.
pub fn follow(files: &Files, call: &PendingCall, node: &Node) {
    if node.may_have_host_readers() {
        let _following = files.locals.get::<Following>().0.lock();
        if node.may_have_host_readers() {
            move_readers(files, call, node);
            node.note_readers_moved();
        }
    }
}

/// Marks and interrupts all that have the host's file of a stored node open or mapped.
pub fn move_readers(files: &Files, call: &PendingCall, node: &Node) {
    let Some(old) = HostFile::of(files, node) else { return };
    let is_mapped = || files.tasks.leaders().iter().any(|task| old.is_mapped_by(task));
    if !(old.may_be_open || old.may_be_mapped && is_mapped()) {
        return;
    }
    (call.worker.before_slow_work)();
    let mut holders = Vec::new();
    let scan = files.scanner.scan(|threads, descriptors| {
        let is_open = descriptors.iter().any(|(_, real)| id_of(real) == old.id);
        if is_open || threads.iter().take(2).any(|task| old.is_mapped_by(task)) {
            holders.push(threads.clone());
        }
    });
    let was_sent = files.table.was_sent(old.id);
    let migration = Arc::new(Migration::new(node.clone(), old));
    if was_sent {
        let mut late = late(files);
        late.push_front(migration.clone());
        late.truncate(MAX_LATE);
    }

    // No holder starts before all have stopped, since one may still move an offset that they share.
    let _not_yet = migration.hold_back();
    let Ok(mut scan) = scan else {
        // Then any process may be one, and each finds out for itself.
        return mark(call, &migration, &files.tasks.all());
    };
    let mut next = Some(holders).filter(|holders| !holders.is_empty());
    while let Some(holders) = next {
        let pids = holders.iter().filter_map(|threads| Some(threads.first()?.process.clone()));
        let threads: Threads = pids
            .flat_map(|process| {
                // First this, so that a thread which is not listed yet is born stale.
                add(&process, &migration);
                files.tasks.threads_of(process.pid)
            })
            .collect();
        mark(call, &migration, &threads);
        threads.iter().for_each(|task| scan.await_rest(task));
        next = scan.newcomers();
    }
}

fn add(process: &Process, migration: &Arc<Migration>) {
    let mut pending = pending_of(process);
    if !pending.migrations.iter().any(|known| Arc::ptr_eq(known, migration)) {
        pending.migrations.push(migration.clone());
    }
}

fn mark(call: &PendingCall, migration: &Arc<Migration>, threads: &Threads) {
    for task in threads {
        add(&task.process, migration);
        update_stale(task);
    }
    call.interrupt(threads.iter().map(|task| task.tid).collect());
}

pub fn has_late_arrivals(files: &Files) -> bool {
    !late(files).is_empty()
}

/// The task is receiving a message, in which there may be a descriptor of a copied-up file.
pub fn expect_late_arrivals(files: &Files, task: &Task) {
    let migrations = late(files).clone();
    migrations.iter().for_each(|migration| add(&task.process, migration));
    update_stale(task);
}

/// Forgets the files that the kernel says are in no socket any more.
pub fn drop_arrived(files: &Files) {
    let migrations = late(files).clone();
    for arrived in migrations.iter().filter(|migration| !migration.is_needed(files)) {
        late(files).retain(|known| !Arc::ptr_eq(known, arrived));
    }
}

/// Takes a stale task's process as far as one call can. The task comes back while it is stale.
pub fn refresh(files: &Files, call: &PendingCall) {
    let task = call.task;
    while let Some(migration) = next_for(task) {
        match migration.step(files, call) {
            Ok(Step::Run(injected)) => return task.set_refresh_call(injected),
            Ok(Step::Wait) => return,
            Ok(Step::Done) => {}
            Err(errno) => give_up(task, errno),
        }
        pending_of(&task.process).migrations.retain(|known| !Arc::ptr_eq(known, &migration));
    }
}

/// The migration that the task is to work on. With none left, the task is no longer stale.
fn next_for(task: &Arc<Task>) -> Option<Arc<Migration>> {
    let mut pending = pending_of(&task.process);
    let is_other = |migrant: Arc<Task>| !Arc::ptr_eq(&migrant, task) && migrant.is_alive();
    if pending.migrant.upgrade().is_some_and(is_other) {
        return None;
    }
    let next = pending.migrations.first().cloned();
    pending.migrant = next.as_ref().map_or_else(Weak::new, |_| Arc::downgrade(task));
    task.set_stale(next.is_some());
    next
}
