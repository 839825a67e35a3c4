//! Asking about a file: `stat`, `statfs`, `access` and `readlink`.

use nix::Result;
use nix::errno::Errno;
use nix::unistd::AccessFlags;
use vfs::{Caller, Follow, Kind, Node, Resolve, Stat};
use zerocopy::IntoBytes;

use super::call::Call;
use crate::abi::{Address, AtFlags, Fd, GuestPath, Pointer};
use crate::answers::layout::STATX_SIZE;
use crate::answers::{self, status_of};
use crate::arch::RawStat;
use crate::fd::Synthetic;
use crate::host;
use crate::task::Reply;

const STAT_FLAGS: AtFlags =
    AtFlags::LOOKUP.union(AtFlags::AT_NO_AUTOMOUNT).union(AtFlags::AT_STATX_SYNC_TYPE);

/// What a call wants to know of the file that it names.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Wanted {
    Name,
    Rights,
    Status,
}

/// As [`Call::lookup_as`], and publishes what would let the caller answer such a call itself.
fn ask(
    call: &Call,
    who: &Caller,
    (dir, path): (Fd, Vec<u8>),
    flags: AtFlags,
    wanted: Wanted,
) -> Result<Node> {
    let Some(to) = call.publisher().filter(|_| !path.is_empty()) else {
        return call.lookup_as(who, dir, path, flags);
    };
    if dir == Fd::CWD && !path.starts_with(b"/") {
        to.working_folder(call.task);
    }
    let location = call.location_of(dir, path, Resolve::empty())?;
    let follow =
        if flags.contains(AtFlags::AT_SYMLINK_NOFOLLOW) { Follow::No } else { Follow::Yes };
    let found = call.vfs().lookup_and_publish(&to, who, &location.at(), follow);
    if matches!(found, Err(Errno::ENOENT)) {
        answers::note_missing(&to, call.task, location.at().path);
    }
    let (node, folder) = found?;
    let publish = |node: &Node| call.files().publish_status(&to, who, node);
    if wanted != Wanted::Name {
        publish(&node);
    }
    if let Some(folder) = folder.filter(|_| wanted == Wanted::Status) {
        let (vfs, stub) = (call.vfs(), &call.services.stub.symbols);
        if !answers::read_ahead(
            &to,
            vfs,
            stub,
            call,
            (location.at().path, &folder, &node),
            &publish,
        ) {
            answers::prefill(&to, vfs, stub, call, (&folder, node.kind()), publish);
        }
    }
    Ok(node)
}

fn stat_descriptor(call: &Call, fd: Fd) -> Result<Stat> {
    let descriptor = call.descriptor(fd)?;
    if let Some(to) = call.publisher() {
        call.files().publish_descriptor(&to, &call.caller(), &descriptor);
    }
    call.files().stat(call.task, &descriptor)
}

fn stat_at(call: &Call, dir: Fd, path: GuestPath, flags: AtFlags) -> Result<Stat> {
    let may_be_empty = flags.only(STAT_FLAGS)?.contains(AtFlags::AT_EMPTY_PATH);
    let path = if may_be_empty && path.0.is_null() {
        Vec::new()
    } else {
        call.memory().read_path(path)?
    };
    if may_be_empty && path.is_empty() && dir != Fd::CWD {
        return stat_descriptor(call, dir);
    }
    call.vfs().stat(&ask(call, &call.caller(), (dir, path), flags, Wanted::Status)?)
}

pub fn stat(call: &Call, path: GuestPath, out: Pointer<RawStat>) -> Result<Reply> {
    newfstatat(call, Fd::CWD, path, out, AtFlags::empty())
}

pub fn lstat(call: &Call, path: GuestPath, out: Pointer<RawStat>) -> Result<Reply> {
    newfstatat(call, Fd::CWD, path, out, AtFlags::AT_SYMLINK_NOFOLLOW)
}

pub fn fstat(call: &Call, fd: Fd, out: Pointer<RawStat>) -> Result<Reply> {
    call.memory().write(out, &stat_descriptor(call, fd)?.into())?;
    Ok(Reply::OK)
}

pub fn newfstatat(
    call: &Call,
    dir: Fd,
    path: GuestPath,
    out: Pointer<RawStat>,
    flags: AtFlags,
) -> Result<Reply> {
    call.memory().write(out, &stat_at(call, dir, path, flags)?.into())?;
    Ok(Reply::OK)
}

pub fn statx(
    call: &Call,
    dir: Fd,
    path: GuestPath,
    flags: AtFlags,
    mask: u32,
    out: Address,
) -> Result<Reply> {
    if mask >> 31 != 0 || flags.contains(AtFlags::AT_STATX_SYNC_TYPE) {
        return Err(Errno::EINVAL);
    }
    let (head, mut bytes) =
        (status_of(&stat_at(call, dir, path, flags)?, 0).statx(), [0; STATX_SIZE]);
    bytes[..size_of_val(&head)].copy_from_slice(head.as_bytes());
    call.memory().write_bytes(out, &bytes)?;
    Ok(Reply::OK)
}

pub fn statfs(call: &Call, path: GuestPath, out: Pointer<[u64; 15]>) -> Result<Reply> {
    describe_filesystem(call, &call.lookup(Fd::CWD, path, AtFlags::empty())?, out)
}

pub fn fstatfs(call: &Call, fd: Fd, out: Pointer<[u64; 15]>) -> Result<Reply> {
    describe_filesystem(call, &call.files().node(call.task, &call.descriptor(fd)?)?, out)
}

fn describe_filesystem(call: &Call, node: &Node, out: Pointer<[u64; 15]>) -> Result<Reply> {
    let statfs = match Synthetic::of(node).and_then(Synthetic::external) {
        Some(external) => external.statfs(),
        None => call.vfs().statfs(node),
    };
    call.memory().write(out, &host::statfs_words(statfs?))?;
    Ok(Reply::OK)
}

pub fn access(call: &Call, path: GuestPath, mode: AccessFlags) -> Result<Reply> {
    faccessat(call, Fd::CWD, path, mode)
}

pub fn faccessat(call: &Call, dir: Fd, path: GuestPath, mode: AccessFlags) -> Result<Reply> {
    faccessat2(call, dir, path, mode, AtFlags::empty())
}

pub fn faccessat2(
    call: &Call,
    dir: Fd,
    path: GuestPath,
    mode: AccessFlags,
    flags: AtFlags,
) -> Result<Reply> {
    let mode = AccessFlags::from_bits(mode.bits()).ok_or(Errno::EINVAL)?;
    let credentials =
        match flags.only(AtFlags::LOOKUP | AtFlags::AT_EACCESS)?.contains(AtFlags::AT_EACCESS) {
            true => call.identity.files.clone(),
            false => call.identity.real_credentials(),
        };
    let caller = call.caller_as(&credentials);
    let wanted = if mode.is_empty() { Wanted::Name } else { Wanted::Rights };
    let node = ask(call, &caller, (dir, call.memory().read_path(path)?), flags, wanted)?;
    call.vfs().access(&caller, &node, mode)?;
    Ok(Reply::OK)
}

pub fn readlink(call: &Call, path: GuestPath, buffer: Address, size: i32) -> Result<Reply> {
    readlinkat(call, Fd::CWD, path, buffer, size)
}

pub fn readlinkat(
    call: &Call,
    dir: Fd,
    path: GuestPath,
    buffer: Address,
    size: i32,
) -> Result<Reply> {
    let size = usize::try_from(size).ok().filter(|&size| size > 0).ok_or(Errno::EINVAL)?;
    let path = call.memory().read_path(path)?;
    let not_a_link = if path.is_empty() { Errno::ENOENT } else { Errno::EINVAL };
    let node = ask(call, &call.caller(), (dir, path), AtFlags::LOOKUP, Wanted::Name)?;
    if node.kind() != Kind::Symlink {
        return Err(not_a_link);
    }
    let mut text = call.vfs().read_link(&call.caller(), &node)?;
    text.truncate(size);
    call.memory().write_bytes(buffer, &text)?;
    Ok(Reply::count(text.len()))
}
