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
use parking_lot::Mutex;
use vfs::{FileId, Node, Opened};

use super::{OpenFile, table, tags};
use crate::call::{Call, Fd};
use crate::host;
use crate::tasks::Task;

/// A descriptor that is to be replaced.
#[derive(Clone)]
pub struct Replacement {
    fd: Fd,
    old: FileId,
    node: Node,
    /// The new open file, shared by all descriptors that shared the old one.
    shared: Arc<Mutex<Option<Substitute>>>,
}

type Substitute = (OwnedFd, Arc<OpenFile>);

struct Reader {
    task: Arc<Task>,
    position: Option<u64>,
    replacement: Replacement,
}

/// To be called after anything that may have copied `node` up.
pub fn follow_copy_up(call: &Call, node: &Node) {
    let Some(old) = node.host_file().filter(|_| node.is_stored()) else { return };
    let opens = match call.sandbox.files.get(old).as_deref() {
        Some(OpenFile::File { host_opens, .. }) => host_opens.swap(0, Relaxed),
        _ => 0,
    };
    if opens == 0 {
        return;
    }
    let mut readers: Vec<Reader> = Vec::new();
    _ = table::scan(&call.sandbox.tasks, |task, fd, real| {
        let info = (super::id_of(real) == old).then(|| task.descriptor_info(fd).ok()).flatten();
        // One that can write is the user's own redirection, and stays the host's.
        let Some(info) = info.filter(|info| !super::rights(info.open_flags()).1) else { return };
        let position = info.number("pos", 10);
        let twin =
            readers.iter().find(|other| opens == 1 || shares(call, other, task, fd, position));
        let shared = twin.map(|twin| twin.replacement.shared.clone()).unwrap_or_default();
        let replacement = Replacement { fd, old, node: node.clone(), shared };
        readers.push(Reader { task: task.clone(), position, replacement });
    });

    let mut others = Vec::new();
    for Reader { task, replacement, .. } in readers {
        task.process.replacements.lock().push(replacement);
        others.extend(call.sandbox.tasks.threads_of(task.process.pid));
    }
    replace_descriptors(call);
    others.retain(|task| task.process.pid != call.task.process.pid);
    if !others.is_empty() {
        others.iter().for_each(|task| task.flow().stale = true);
        call.sandbox.tracer.interrupt(others.iter().map(|task| task.tid).collect());
    }
}

/// Without `kcmp`, equal numbers at equal offsets are taken to come from a fork.
fn shares(call: &Call, other: &Reader, task: &Task, fd: Fd, position: Option<u64>) -> bool {
    let theirs = (other.task.tid, other.replacement.fd.0);
    let asked =
        call.sandbox.features.kcmp.then(|| host::same_description(theirs, (task.tid, fd.0)));
    asked.and_then(Result::ok).unwrap_or(other.replacement.fd == fd && other.position == position)
}

/// Carries out the replacements that wait for the caller's process.
pub fn replace_descriptors(call: &Call) {
    // Held throughout, so that no other thread of the process runs on before they are done.
    let mut waiting = call.task.process.replacements.lock();
    for replacement in waiting.drain(..) {
        if let Err(errno) = replace(call, &replacement) {
            tracing::debug!(%errno, fd = replacement.fd.0, "a descriptor keeps the host's file");
        }
    }
}

fn replace(call: &Call, Replacement { fd, old, node, shared }: &Replacement) -> Result<()> {
    if call.descriptor(*fd)?.id() != *old {
        return Ok(());
    }
    let info = call.task.descriptor_info(*fd)?;
    let (flags, mut shared) = (info.open_flags(), shared.lock());
    let (file, _) = match &mut *shared {
        Some(made) => made,
        empty => {
            let Opened::File { fd: file, id, .. } = call.vfs().open_content(node, flags)? else {
                return Err(Errno::EBADF);
            };
            tags::mark(&file, flags);
            lseek(&file, info.number("pos", 10).unwrap_or(0).cast_signed(), Whence::SeekSet)?;
            empty.insert((
                file,
                call.sandbox.files.register(call.sandbox, id, OpenFile::of(node.clone())),
            ))
        }
    };
    call.set_descriptor(*fd, file.as_fd(), flags.contains(OFlag::O_CLOEXEC))
}
