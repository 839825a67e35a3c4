//! Turns what `vfs` opened into a descriptor of the guest's.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use vfs::{FileId, Node, Opened};

use super::descriptor::OpenFile;
use super::files::Files;
use super::locks::Locks;
use super::synthetic::Synthetic;
use super::token::{Token, TokenFile};
use super::{copy_up, directory_reads, fifo, tags};
use crate::abi::Fd;
use crate::host::{id_of, stat_file};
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
        Opened::Handle(node) => token(files, call, node, flags).map(Reply::from),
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
        tags::mark(&file, flags);
        copy_up::follow(files, call, &node);
    }
    if files.vfs.wants_spares() {
        files.housekeeping.wake();
    }
    let entry = files.register(id, OpenFile::of(node.clone()));
    let fd = call.add_descriptor(file, flags.contains(OFlag::O_CLOEXEC))?;
    if let (false, OpenFile::File { host_opens, .. }) = (stored, &*entry) {
        host_opens.fetch_add(1, Relaxed);
        // Another task may have copied it up, and looked for readers, just before.
        copy_up::follow(files, call, &node);
    }
    Ok(fd)
}

fn token(files: &Files, call: &PendingCall, node: Node, flags: OFlag) -> Result<Fd> {
    let TokenFile { file, real } = files.take_token_file()?;
    let (id, close_on_exec) = (id_of(&real), flags.contains(OFlag::O_CLOEXEC));
    let (position, lent) =
        if flags.contains(OFlag::O_PATH) { (None, Some(file)) } else { (Some(file), None) };
    let opener = directory_reads::may_be_read(flags).then_some(call.task.tid);
    opener.inspect(|_| directory_reads::watch_opener(call));
    let (flags, listing, unused_since_opened_by) =
        (flags - OFlag::O_CLOEXEC, Default::default(), opener.into());
    let token = Token { node, flags, real, position, listing, unused_since_opened_by };
    let entry = files.register(id, OpenFile::Token(token));
    match (&*entry, lent) {
        (_, Some(file)) => call.add_descriptor(file, close_on_exec),
        (OpenFile::Token(Token { position: Some(file), .. }), _) => {
            call.add_descriptor(file, close_on_exec)
        }
        _ => Err(Errno::EIO),
    }
}

fn synthetic(files: &Files, call: &PendingCall, node: Node, flags: OFlag) -> Result<Reply> {
    let synthetic = Synthetic::of(&node).ok_or(Errno::ENXIO)?;
    let file = synthetic.open(call, flags)?;
    if synthetic.is_external() {
        return call.add_descriptor(file, flags.contains(OFlag::O_CLOEXEC)).map(Reply::from);
    }
    // Through /dev/tty, what was opened is another node.
    let terminal = files.terminals.node_of(&stat_file(&file)?);
    let fd = files.add(call, file, OpenFile::of(terminal.clone().unwrap_or(node)), flags)?;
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
