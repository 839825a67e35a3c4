//! Turns what `vfs` opened into a descriptor of the guest's.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use vfs::{FileId, Node, Opened};

use super::descriptor::OpenFile;
use super::files::{Files, last_directory};
use super::locks::Locks;
use super::synthetic::Synthetic;
use super::{copy_up, fifo, tags};
use crate::abi::Fd;
use crate::host::{self, rights, stat_file};
use crate::task::{NextStep, PendingCall, Reply};

/// Ends an `open`, as Linux's `fd_install` does.
pub fn install(
    files: &Files,
    locks: &Locks,
    call: &PendingCall,
    opened: Opened,
    flags: OFlag,
) -> Result<Reply> {
    call.prepare_for(match opened {
        Opened::File { .. } | Opened::Handle(_) => NextStep::AddDescriptor,
        Opened::Fifo(_) | Opened::Foreign(_) => NextStep::Other,
    });
    match opened {
        Opened::File { node, fd, id, stored } => {
            locks.before_open(call, &node);
            file(files, call, node, fd, id, stored, flags).map(Reply::from)
        }
        Opened::Handle(node) if flags.contains(OFlag::O_PATH) => {
            token(files, call, node, flags).map(Reply::from)
        }
        Opened::Handle(node) => directory(files, call, node, flags).map(Reply::from),
        Opened::Fifo(node) => fifo::open(files, call, node, flags),
        Opened::Foreign(node) => synthetic(files, call, node, flags),
    }
}

fn file(
    files: &Files,
    call: &PendingCall,
    node: Node,
    file: OwnedFd,
    id: FileId,
    stored: bool,
    flags: OFlag,
) -> Result<Fd> {
    if stored {
        // Without a tag, its locks go by process.
        _ = tags::mark(&file, flags);
        copy_up::follow(files, call, &node);
    } else if node.has_frozen_copy(id) {
        // All names of a frozen file have one real path, so only this tells their opens apart.
        _ = tags::mark(&file, flags);
    }
    if files.vfs.wants_spares() {
        files.housekeeping.wake();
    }
    if rights(flags).1 {
        files.orphans.check_one(files.vfs, &files.table, call);
    }
    let _reserved = files.register(id, OpenFile::File(node.clone()));
    let fd = call.add_descriptor(file, flags.contains(OFlag::O_CLOEXEC))?;
    if flags.contains(OFlag::O_TMPFILE) {
        files.orphans.watch(&node);
    } else if !stored && node.is_stored() {
        // Another task has copied it up meanwhile, and could not find this reader yet.
        copy_up::move_readers(files, call, &node);
    }
    Ok(fd)
}

fn directory(files: &Files, call: &PendingCall, node: Node, flags: OFlag) -> Result<Fd> {
    let (directory, file) = files.directories.open(node, flags)?;
    files.publish_directory(call, &directory);
    let fd = call.add_descriptor(file, flags.contains(OFlag::O_CLOEXEC))?;
    *last_directory(call.task, fd) = Arc::downgrade(&directory);
    Ok(fd)
}

fn token(files: &Files, call: &PendingCall, node: Node, flags: OFlag) -> Result<Fd> {
    // With both access bits set, Linux allows neither reading nor writing.
    let file = host::reopen(host::memfd(c"usrun-token", 0)?, OFlag::O_ACCMODE)?;
    files.add(call, file, OpenFile::Path(node, flags - OFlag::O_CLOEXEC), flags)
}

fn synthetic(files: &Files, call: &PendingCall, node: Node, flags: OFlag) -> Result<Reply> {
    let synthetic = Synthetic::of(&node).ok_or(Errno::ENXIO)?;
    let file = synthetic.open(call, flags)?;
    if synthetic.is_external() {
        return call.add_descriptor(file, flags.contains(OFlag::O_CLOEXEC)).map(Reply::from);
    }
    // Through /dev/tty, what was opened is another node.
    let terminal = files.terminals.node_of(&stat_file(&file)?);
    let fd = files.add(call, file, OpenFile::File(terminal.clone().unwrap_or(node)), flags)?;
    Ok(if terminal.is_some() { files.terminals.opened(call, fd, flags) } else { fd.into() })
}

/// A descriptor for the stub to map. ETXTBSY while the guest has the file open for writing.
pub fn open_to_execute(files: &Files, call: &PendingCall, node: &Node) -> Result<OwnedFd> {
    if let Some(synthetic) = Synthetic::of(node) {
        return synthetic.open(call, OFlag::O_RDONLY);
    }
    match files.vfs.open_content(node, OFlag::O_RDONLY)? {
        Opened::File { fd, stored: true, .. } if tags::has_writers(&fd) => Err(Errno::ETXTBSY),
        Opened::File { fd, .. } => Ok(fd),
        _ => Err(Errno::EACCES),
    }
}
