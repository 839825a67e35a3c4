//! Notes what the guest does, for the runner's audit log.
//!
//! Notes gather here and leave in batches, from housekeeping. A file that has been noted costs a
//! later call one atomic load. Nothing is dropped: whoever fills a batch sends it, and so waits
//! for a runner that is behind.
//!
//! Lock order: `sending`, then `pending`.

mod arguments;

use std::mem::take;
use std::time::SystemTime;

use nix::fcntl::OFlag;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use vfs::{At, Node, Withheld};

use crate::call::Call;
pub use crate::protocol::FileUse;
use crate::protocol::{AuditEvent, Event, Exit, Note, Refused};
use crate::sandbox::Sandbox;
use crate::tasks::{Process, Task};

/// About how many bytes of notes make a batch that is sent at once.
const FULL_BATCH: usize = 256 << 10;
/// The most distinct refusals whose repeats are counted at a time.
const MAX_COUNTED: usize = 1024;

#[derive(Default)]
pub struct Audit {
    /// Keeps batches in order.
    sending: Mutex<()>,
    pending: Mutex<Batch>,
    /// For each refusal that has been noted, who was refused last and how often since.
    repeats: Mutex<FxHashMap<Refused, (i32, u64)>>,
}

#[derive(Default)]
struct Batch {
    notes: Vec<Note>,
    size: usize,
}

fn size_of_event(event: &AuditEvent) -> usize {
    size_of::<Note>()
        + match event {
            AuditEvent::Executed { program, args, folder, .. } => {
                program.len() + folder.len() + args.iter().map(|arg| arg.len() + 8).sum::<usize>()
            }
            AuditEvent::Used(_, path) => path.len(),
            AuditEvent::Moved { from, to } => from.len() + to.len(),
            AuditEvent::Refused(Refused::Path { folder, rest }, _) => folder.len() + rest.len(),
            AuditEvent::Forked { .. }
            | AuditEvent::Exited(_)
            | AuditEvent::Refused(Refused::Syscall(_), _) => 0,
        }
}

fn note(sandbox: &Sandbox, pid: i32, event: AuditEvent) {
    let mut batch = sandbox.audit.pending.lock();
    batch.size += size_of_event(&event);
    batch.notes.push(Note { time: SystemTime::now(), pid, event });
    let is_full = batch.size >= FULL_BATCH;
    drop(batch);
    if is_full { flush(sandbox) } else { sandbox.housekeeping.note_activity() }
}

fn note_call(call: &Call, event: AuditEvent) {
    note(call.sandbox, call.task.process.pid.as_raw(), event);
}

/// Sends what has gathered.
pub fn flush(sandbox: &Sandbox) {
    let _turn = sandbox.audit.sending.lock();
    let Batch { notes, .. } = take(&mut *sandbox.audit.pending.lock());
    if !notes.is_empty() {
        sandbox.report(&Event::Audit(notes));
    }
}

/// Sends all that is left, the counts of repeated refusals too.
pub fn finish(sandbox: &Sandbox) {
    note_repeats(sandbox);
    flush(sandbox);
}

fn note_repeats(sandbox: &Sandbox) {
    let repeats = take(&mut *sandbox.audit.repeats.lock());
    for (refused, (pid, count)) in repeats.into_iter().filter(|(_, (_, count))| *count > 0) {
        note(sandbox, pid, AuditEvent::Refused(refused, count));
    }
}

pub fn refused(sandbox: &Sandbox, pid: i32, refused: Refused) {
    let mut repeats = sandbox.audit.repeats.lock();
    if let Some(known) = repeats.get_mut(&refused) {
        *known = (pid, known.1 + 1);
        return;
    }
    repeats.insert(refused.clone(), (pid, 0));
    let is_full = repeats.len() >= MAX_COUNTED;
    drop(repeats);
    note(sandbox, pid, AuditEvent::Refused(refused, 1));
    if is_full {
        note_repeats(sandbox);
    }
}

/// Starts to note the paths that the view withholds.
pub fn watch_view(sandbox: &'static Sandbox) {
    sandbox.vfs.on_withheld(|Withheld { pid, folder, rest }| {
        refused(sandbox, pid, Refused::Path { folder: folder.into(), rest: rest.into() });
    });
}

pub fn born(sandbox: &Sandbox, parent: &Process, child: &Task) {
    if child.is_leader() && !child.process.role.is_usruns() {
        let parent = (!parent.role.is_usruns()).then_some(parent.pid.as_raw());
        note(sandbox, child.tid.as_raw(), AuditEvent::Forked { parent });
    }
}

/// The caller is the stub, about to become `program`.
pub fn executed(call: &Call, program: &Node) {
    let (args, are_args_cut) = arguments::read(call.task);
    let folder = call.task.fs().cwd.clone();
    let [program, folder] = [program, &folder].map(|node| call.vfs().path_of(node).bytes);
    note_call(call, AuditEvent::Executed { program, args, are_args_cut, folder });
}

pub fn ended(sandbox: &Sandbox, process: &Process, exit: Exit) {
    if !process.role.is_usruns() {
        note(sandbox, process.pid.as_raw(), AuditEvent::Exited(exit));
    }
}

/// A regular file has been opened with `flags`.
pub fn opened(call: &Call, node: &Node, flags: OFlag) {
    let access = flags & OFlag::O_ACCMODE;
    if access != OFlag::O_WRONLY && !flags.intersects(OFlag::O_TRUNC | OFlag::O_EXCL) {
        used(call, FileUse::Read, node);
    }
    let may_be_new = flags.contains(OFlag::O_CREAT) && node.is_stored();
    if access != OFlag::O_RDONLY || flags.contains(OFlag::O_TRUNC) || may_be_new {
        used(call, FileUse::Written, node);
    }
}

/// A file is noted for its first reader, and for each program in turn that changes it.
pub fn used(call: &Call, how: FileUse, node: &Node) {
    const READ: u64 = 1;
    let mark = node.mark();
    let wanted = match how {
        FileUse::Read => mark | READ,
        _ => {
            let writer = (call.task.process.address_space() + 1) << 2 | mark & READ;
            // Who has written a file is not noted again for setting its mode or times.
            if how == FileUse::Adjusted && mark != writer { writer | 2 } else { writer }
        }
    };
    if wanted != mark && node.foreign().is_none() {
        node.set_mark(wanted);
        note_call(call, AuditEvent::Used(how, call.vfs().path_of(node).bytes));
    }
}

/// The name at `at` has been made or removed.
pub fn named(call: &Call, how: FileUse, at: &At) {
    note_call(call, AuditEvent::Used(how, call.vfs().path_of_name(&call.caller(), at)));
}

pub fn moved(call: &Call, from: &At, to: &At) {
    let [from, to] = [from, to].map(|at| call.vfs().path_of_name(&call.caller(), at));
    note_call(call, AuditEvent::Moved { from, to });
}
