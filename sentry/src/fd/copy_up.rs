//! After a copy-up, moves every descriptor of the host's file to the copy, keeping its offset.
//!
//! Only a task that is in a call can be given a descriptor. So the holders are marked stale and
//! interrupted, and each replaces its own before it runs on.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::unistd::{Whence, lseek};
use parking_lot::{Mutex, MutexGuard};
use vfs::{FileId, Node, Opened};

use super::descriptor::OpenFile;
use super::files::Files;
use super::{scan, tags};
use crate::abi::Fd;
use crate::host::{self, id_of, rights};
use crate::task::{PendingCall, Process, Task};

/// A descriptor that is to be replaced.
#[derive(Clone)]
struct Replacement {
    fd: Fd,
    old: FileId,
    node: Node,
    /// The new open file, shared by all descriptors that shared the old one.
    shared: Arc<Mutex<Option<Substitute>>>,
}

type Substitute = (OwnedFd, Arc<OpenFile>);

/// For each process, its descriptors of host files that have since been copied up.
#[derive(Default)]
struct Replacements(Mutex<Vec<Replacement>>);

fn waiting_for(process: &Process) -> MutexGuard<'_, Vec<Replacement>> {
    process.locals.get::<Replacements>().0.lock()
}

/// A new task has its parent's descriptors, replaced or not.
pub fn inherit(parent: &Process, child: &Task) {
    if child.is_leader() {
        let waiting = waiting_for(parent).clone();
        *waiting_for(&child.process) = waiting;
    }
    update_stale(child);
}

/// Marks the task stale if its process has descriptors to replace.
pub fn update_stale(task: &Task) {
    let is_stale = !waiting_for(&task.process).is_empty();
    task.set_stale(is_stale);
}

/// The process has ended.
pub fn forget(process: &Process) {
    waiting_for(process).clear();
}

struct Reader {
    task: Arc<Task>,
    position: Option<u64>,
    replacement: Replacement,
}

/// To be called after anything that may have copied `node` up.
pub fn follow(files: &Files, call: &PendingCall, node: &Node) {
    let Some(old) = node.host_file().filter(|_| node.is_stored()) else { return };
    let opens = match files.table.get(old).as_deref() {
        Some(OpenFile::File { host_opens, .. }) => host_opens.swap(0, Relaxed),
        _ => 0,
    };
    if opens == 0 {
        return;
    }
    let mut readers: Vec<Reader> = Vec::new();
    _ = scan::scan(files.tasks, |task, fd, real| {
        let info = (id_of(real) == old).then(|| task.descriptor_info(fd).ok()).flatten();
        // One that can write is the user's own redirection, and stays the host's.
        let Some(info) = info.filter(|info| !rights(info.open_flags()).1) else { return };
        let position = info.number("pos", 10);
        let twin =
            readers.iter().find(|other| opens == 1 || shares(files, other, task, fd, position));
        let shared = twin.map(|twin| twin.replacement.shared.clone()).unwrap_or_default();
        let replacement = Replacement { fd, old, node: node.clone(), shared };
        readers.push(Reader { task: task.clone(), position, replacement });
    });

    let mut others = Vec::new();
    for Reader { task, replacement, .. } in readers {
        waiting_for(&task.process).push(replacement);
        others.extend(files.tasks.threads_of(task.process.pid));
    }
    replace_descriptors(files, call);
    others.retain(|task| task.process.pid != call.task.process.pid);
    if !others.is_empty() {
        others.iter().for_each(|task| task.set_stale(true));
        call.interrupt(others.iter().map(|task| task.tid).collect());
    }
}

/// Without `kcmp`, equal numbers at equal offsets are taken to come from a fork.
fn shares(files: &Files, other: &Reader, task: &Task, fd: Fd, position: Option<u64>) -> bool {
    let theirs = (other.task.tid, other.replacement.fd.0);
    let asked = files.kcmp.map(|_| host::same_description(theirs, (task.tid, fd.0)));
    asked.and_then(Result::ok).unwrap_or(other.replacement.fd == fd && other.position == position)
}

/// Carries out the replacements that wait for the caller's process.
pub fn replace_descriptors(files: &Files, call: &PendingCall) {
    // Held throughout, so that no other thread of the process runs on before they are done.
    let mut waiting = waiting_for(&call.task.process);
    for replacement in waiting.drain(..) {
        if let Err(errno) = replace(files, call, &replacement) {
            tracing::debug!(%errno, fd = replacement.fd.0, "a descriptor keeps the host's file");
        }
    }
}

fn replace(
    files: &Files,
    call: &PendingCall,
    Replacement { fd, old, node, shared }: &Replacement,
) -> Result<()> {
    if files.identify(call.task, *fd)?.id() != *old {
        return Ok(());
    }
    let info = call.task.descriptor_info(*fd)?;
    let (flags, mut shared) = (info.open_flags(), shared.lock());
    let (file, _) = match &mut *shared {
        Some(made) => made,
        empty => {
            let Opened::File { fd: file, id, .. } = files.vfs.open_content(node, flags)? else {
                return Err(Errno::EBADF);
            };
            tags::mark(&file, flags);
            lseek(&file, info.number("pos", 10).unwrap_or(0).cast_signed(), Whence::SeekSet)?;
            empty.insert((file, files.register(id, OpenFile::of(node.clone()))))
        }
    };
    call.set_descriptor(*fd, file.as_fd(), flags.contains(OFlag::O_CLOEXEC))
}
