//! Notes what the guest does, for the runner's audit log.
//!
//! Notes gather here and leave in batches, from housekeeping. A file that has been noted costs a
//! later call one atomic load. Nothing is dropped: a worker that fills a batch sends it, and so
//! waits for a runner that is behind.
//!
//! Lock order: `sending`, then `pending`.

mod arguments;

use std::mem::take;
use std::time::SystemTime;

use nix::fcntl::OFlag;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use vfs::{At, Node, Vfs, Withheld};

use crate::host::Wakeup;
use crate::protocol::{AuditEvent, Event, Exit, FileUse, Note, Refused, Runner};
use crate::task::{PendingCall, Process, Task};

/// About how many bytes of notes make a batch that is sent at once.
const FULL_BATCH: usize = 256 << 10;
/// The most distinct refusals whose repeats are counted at a time.
const MAX_COUNTED: usize = 1024;

pub struct Audit {
    vfs: &'static Vfs,
    runner: &'static Runner,
    /// The thread that sends a batch which is not full.
    housekeeping: &'static Wakeup,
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

fn size_of_note(event: &AuditEvent) -> usize {
    use AuditEvent::*;
    size_of::<Note>()
        + match event {
            Executed { program, args, folder, .. } => {
                program.len() + folder.len() + args.iter().map(|arg| arg.len() + 8).sum::<usize>()
            }
            Used(_, path) => path.len(),
            Moved { from, to } => from.len() + to.len(),
            Refused(self::Refused::Path { folder, rest }, _) => folder.len() + rest.len(),
            Forked { .. } | Exited(_) | Refused(self::Refused::Syscall(_), _) => 0,
        }
}

impl Audit {
    pub fn new(vfs: &'static Vfs, runner: &'static Runner, housekeeping: &'static Wakeup) -> Self {
        let (sending, pending, repeats) = Default::default();
        Self { vfs, runner, housekeeping, sending, pending, repeats }
    }

    /// Never waits. Returns whether the batch is full.
    fn queue(&self, pid: i32, event: AuditEvent) -> bool {
        let mut batch = self.pending.lock();
        batch.size += size_of_note(&event);
        batch.notes.push(Note { time: SystemTime::now(), pid, event });
        let is_full = batch.size >= FULL_BATCH;
        drop(batch);
        self.housekeeping.note_activity();
        is_full
    }

    fn note(&self, pid: i32, event: AuditEvent) {
        if self.queue(pid, event) {
            self.flush();
        }
    }

    fn note_call(&self, call: &PendingCall, event: AuditEvent) {
        self.note(call.task.process.pid.as_raw(), event);
    }

    /// Sends what has gathered.
    pub fn flush(&self) {
        let _in_order = self.sending.lock();
        let Batch { notes, .. } = take(&mut *self.pending.lock());
        if !notes.is_empty() {
            self.runner.report(&Event::Audit(notes));
        }
    }

    /// Sends all that is left, the counts of repeated refusals too.
    pub fn finish(&self) {
        self.note_repeats();
        self.flush();
    }

    fn note_repeats(&self) {
        let repeats = take(&mut *self.repeats.lock());
        for (refused, (pid, count)) in repeats.into_iter().filter(|(_, (_, count))| *count > 0) {
            self.note(pid, AuditEvent::Refused(refused, count));
        }
    }

    pub fn refused(&self, pid: i32, refused: Refused) {
        let mut repeats = self.repeats.lock();
        if let Some(known) = repeats.get_mut(&refused) {
            *known = (pid, known.1 + 1);
            return;
        }
        repeats.insert(refused.clone(), (pid, 0));
        let is_full = repeats.len() >= MAX_COUNTED;
        drop(repeats);
        self.note(pid, AuditEvent::Refused(refused, 1));
        if is_full {
            self.note_repeats();
        }
    }

    /// Starts to note the paths that the view withholds.
    pub fn watch_view(&'static self) {
        self.vfs.on_withheld(|Withheld { pid, folder, rest }| {
            self.refused(pid, Refused::Path { folder: folder.into(), rest: rest.into() });
        });
    }

    /// The tracer notes births and ends, and must not wait for the runner. So the worker that lets
    /// a task be born waits in its place, which bounds what can gather.
    pub fn before_fork(&self) {
        let is_full = self.pending.lock().size >= FULL_BATCH;
        if is_full {
            self.flush();
        }
    }

    pub fn born(&self, parent: &Process, child: &Task) {
        if child.is_leader() && !child.process.role.is_internal() {
            let parent = (!parent.role.is_internal()).then_some(parent.pid.as_raw());
            self.queue(child.tid.as_raw(), AuditEvent::Forked { parent });
        }
    }

    pub fn ended(&self, process: &Process, exit: Exit) {
        if !process.role.is_internal() {
            self.queue(process.pid.as_raw(), AuditEvent::Exited(exit));
        }
    }

    /// The caller is the stub, about to become `program`.
    pub fn executed(&self, call: &PendingCall, program: &Node) {
        let (args, are_args_cut) = arguments::read(call.task);
        let folder = call.task.fs().cwd.clone();
        let [program, folder] = [program, &folder].map(|node| self.vfs.path_of(node).bytes);
        self.note_call(call, AuditEvent::Executed { program, args, are_args_cut, folder });
    }

    /// A regular file has been opened with `flags`.
    pub fn opened(&self, call: &PendingCall, node: &Node, flags: OFlag) {
        let access = flags & OFlag::O_ACCMODE;
        if access != OFlag::O_WRONLY && !flags.intersects(OFlag::O_TRUNC | OFlag::O_EXCL) {
            self.used(call, FileUse::Read, node);
        }
        let may_be_new = flags.contains(OFlag::O_CREAT) && node.is_stored();
        if access != OFlag::O_RDONLY || flags.contains(OFlag::O_TRUNC) || may_be_new {
            self.used(call, FileUse::Written, node);
        }
    }

    /// A file is noted for its first reader, and for each program in turn that changes it.
    pub fn used(&self, call: &PendingCall, how: FileUse, node: &Node) {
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
            self.note_call(call, AuditEvent::Used(how, self.vfs.path_of(node).bytes));
        }
    }

    /// The name at `at` has been made or removed.
    pub fn named(&self, call: &PendingCall, how: FileUse, at: &At) {
        self.note_call(call, AuditEvent::Used(how, self.vfs.path_of_name(&call.caller(), at)));
    }

    pub fn moved(&self, call: &PendingCall, from: &At, to: &At) {
        let [from, to] = [from, to].map(|at| self.vfs.path_of_name(&call.caller(), at));
        self.note_call(call, AuditEvent::Moved { from, to });
    }
}
