//! Turns what `vfs` opened into a descriptor of the guest's.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use vfs::{FileId, Node, Opened};

use super::token::Blank;
use super::{OpenFile, Special, Token, copy_up, directory_reads, fifo, id_of, stat_file, tags};
use crate::call::{Call, Fd, Reply};
use crate::{audit, devfs, tether};

pub fn hand_over(call: &Call, opened: Opened, flags: OFlag) -> Result<Reply> {
    match opened {
        Opened::File { .. } | Opened::Handle(_) => tether::for_open(call),
        // These may start a thread, or show a task's affinity.
        Opened::Fifo(_) | Opened::Foreign(_) => call.sandbox.tether.release(),
    }
    match opened {
        Opened::File { node, fd, id, stored } => {
            file(call, node, fd, id, stored, flags).map(Reply::from)
        }
        Opened::Handle(node) => token(call, node, flags).map(Reply::from),
        Opened::Fifo(node) => fifo::open(call, node, flags),
        Opened::Foreign(node) => special(call, node, flags),
    }
}

fn file(
    call: &Call,
    node: Node,
    file: OwnedFd,
    id: FileId,
    stored: bool,
    flags: OFlag,
) -> Result<Fd> {
    audit::opened(call, &node, flags);
    call.sandbox.locks.before_open(call, &node);
    if stored {
        tags::mark(&file, flags);
        copy_up::follow_copy_up(call, &node);
    }
    if call.vfs().wants_spares() {
        call.sandbox.housekeeping.wake();
    }
    let entry = call.sandbox.files.register(call.sandbox, id, OpenFile::of(node.clone()));
    let fd = call.add_descriptor(file, flags.contains(OFlag::O_CLOEXEC))?;
    if let (false, OpenFile::File { host_opens, .. }) = (stored, &*entry) {
        host_opens.fetch_add(1, Relaxed);
        // Another task may have copied it up, and looked for readers, just before.
        copy_up::follow_copy_up(call, &node);
    }
    Ok(fd)
}

/// Hands over a real descriptor that stands for `node`.
pub(super) fn add_as(call: &Call, node: Node, file: OwnedFd, flags: OFlag) -> Result<Fd> {
    let _entry = register(call, &file, OpenFile::of(node))?;
    call.add_descriptor(file, flags.contains(OFlag::O_CLOEXEC))
}

fn register(call: &Call, real: &OwnedFd, file: OpenFile) -> Result<Arc<OpenFile>> {
    Ok(call.sandbox.files.register(call.sandbox, id_of(&stat_file(real)?), file))
}

fn token(call: &Call, node: Node, flags: OFlag) -> Result<Fd> {
    let Blank { file, real } = call.sandbox.files.take_blank(call.sandbox)?;
    let (id, close_on_exec) = (id_of(&real), flags.contains(OFlag::O_CLOEXEC));
    let (position, lent) =
        if flags.contains(OFlag::O_PATH) { (None, Some(file)) } else { (Some(file), None) };
    let opener = directory_reads::may_be_read(flags).then_some(call.task.tid);
    opener.inspect(|_| directory_reads::watch_opener(call));
    let (flags, listing, unused_since_opened_by) =
        (flags - OFlag::O_CLOEXEC, Default::default(), opener.into());
    let token = Token { node, flags, real, position, listing, unused_since_opened_by };
    let entry = call.sandbox.files.register(call.sandbox, id, OpenFile::Token(token));
    match (&*entry, lent) {
        (_, Some(file)) => call.add_descriptor(file, close_on_exec),
        (OpenFile::Token(Token { position: Some(file), .. }), _) => {
            call.add_descriptor(file, close_on_exec)
        }
        _ => Err(Errno::EIO),
    }
}

fn special(call: &Call, node: Node, flags: OFlag) -> Result<Reply> {
    let special = Special::of(&node).ok_or(Errno::ENXIO)?;
    let file = special.open(call, flags)?;
    if special.is_outside() {
        return call.add_descriptor(file, flags.contains(OFlag::O_CLOEXEC)).map(Reply::from);
    }
    let real = stat_file(&file)?;
    // Through /dev/tty, what was opened is another node.
    let terminal = call.sandbox.terminals.node_of(&real);
    let fd = add_as(call, terminal.clone().unwrap_or(node), file, flags)?;
    Ok(terminal.and_then(|_| devfs::become_controlling(call, fd, flags)).unwrap_or(fd.into()))
}

/// A descriptor for the stub to map. ETXTBSY while the guest has the file open for writing.
pub fn open_to_execute(call: &Call, node: &Node) -> Result<OwnedFd> {
    if let Some(special) = Special::of(node) {
        return special.open(call, OFlag::O_RDONLY);
    }
    match call.vfs().open_content(node, OFlag::O_RDONLY)? {
        Opened::File { fd, stored: true, .. } if tags::has_writers(&fd) => Err(Errno::ETXTBSY),
        Opened::File { fd, .. } => Ok(fd),
        _ => Err(Errno::EACCES),
    }
}
