//! Asking about a file: `stat`, `statfs`, `access` and `readlink`.

use nix::Result;
use nix::errno::Errno;
use nix::unistd::AccessFlags;
use vfs::{Kind, Node, Stat, Time};
use zerocopy::{Immutable, IntoBytes};

use super::call::Call;
use crate::abi::numbers::low_u32;
use crate::abi::{Address, AtFlags, Fd, GuestPath, Pointer};
use crate::arch::RawStat;
use crate::fd::Synthetic;
use crate::host;
use crate::task::Reply;

const STAT_FLAGS: AtFlags =
    AtFlags::LOOKUP.union(AtFlags::AT_NO_AUTOMOUNT).union(AtFlags::AT_STATX_SYNC_TYPE);

#[repr(C)]
#[derive(IntoBytes, Immutable)]
pub struct RawStatx {
    mask: u32,
    block_size: u32,
    attributes: u64,
    nlink: u32,
    uid: u32,
    gid: u32,
    mode: u32,
    ino: u64,
    size: u64,
    blocks: u64,
    attributes_mask: u64,
    times: [[i64; 2]; 4],
    devices: [[u32; 2]; 2],
    unused: [u64; 14],
}

fn raw_time(time: Time) -> [i64; 2] {
    [time.seconds, time.nanos.into()]
}

impl From<Stat> for RawStatx {
    fn from(stat: Stat) -> Self {
        Self {
            mask: libc::STATX_BASIC_STATS | stat.btime.map_or(0, |_| libc::STATX_BTIME),
            block_size: stat.block_size,
            attributes: 0,
            nlink: low_u32(stat.nlink),
            uid: stat.uid,
            gid: stat.gid,
            mode: stat.mode,
            ino: stat.ino,
            size: stat.size,
            blocks: stat.blocks,
            attributes_mask: 0,
            times: [stat.atime, stat.btime.unwrap_or_default(), stat.ctime, stat.mtime]
                .map(raw_time),
            devices: [stat.rdev, stat.dev].map(|device| [libc::major(device), libc::minor(device)]),
            unused: [0; 14],
        }
    }
}

fn stat_descriptor(call: &Call, fd: Fd) -> Result<Stat> {
    call.files().stat(call.task, &call.descriptor(fd)?)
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
    call.vfs().stat(&call.lookup_as(&call.caller(), dir, path, flags)?)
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
    out: Pointer<RawStatx>,
) -> Result<Reply> {
    if mask >> 31 != 0 || flags.contains(AtFlags::AT_STATX_SYNC_TYPE) {
        return Err(Errno::EINVAL);
    }
    call.memory().write(out, &stat_at(call, dir, path, flags)?.into())?;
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
    let node = call.lookup_as(&caller, dir, call.memory().read_path(path)?, flags)?;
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
    let node = call.lookup_as(&call.caller(), dir, path, AtFlags::LOOKUP)?;
    if node.kind() != Kind::Symlink {
        return Err(not_a_link);
    }
    let mut text = call.vfs().read_link(&call.caller(), &node)?;
    text.truncate(size);
    call.memory().write_bytes(buffer, &text)?;
    Ok(Reply::count(text.len()))
}
