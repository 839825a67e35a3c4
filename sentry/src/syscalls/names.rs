//! Making, moving and removing names.

use nix::Result;
use nix::errno::Errno;
use vfs::{Kind, Rename};

use super::call::Call;
use crate::abi::{AtFlags, Fd, GuestPath, Mode};
use crate::protocol::FileUse;
use crate::task::Reply;

pub fn mkdir(call: &Call, path: GuestPath, mode: Mode) -> Result<Reply> {
    mkdirat(call, Fd::CWD, path, mode)
}

pub fn mkdirat(call: &Call, dir: Fd, path: GuestPath, mode: Mode) -> Result<Reply> {
    let location = call.location(dir, path)?;
    call.vfs().mkdir(&call.caller(), &location.at(), call.create_mode(mode.0))?;
    call.audit().named(call, FileUse::Made, &location.at());
    Ok(Reply::OK)
}

pub fn mknod(call: &Call, path: GuestPath, mode: Mode, device: u32) -> Result<Reply> {
    mknodat(call, Fd::CWD, path, mode, device)
}

pub fn mknodat(call: &Call, dir: Fd, path: GuestPath, mode: Mode, device: u32) -> Result<Reply> {
    let kind = match Kind::of_mode(mode.0) {
        None if mode.0 & libc::S_IFMT == 0 => Kind::File,
        Some(Kind::Directory) => return Err(Errno::EPERM),
        None | Some(Kind::Symlink) => return Err(Errno::EINVAL),
        Some(kind) => kind,
    };
    let location = call.location(dir, path)?;
    call.vfs().mknod(
        &call.caller(),
        &location.at(),
        kind,
        call.create_mode(mode.0),
        device.into(),
    )?;
    call.audit().named(call, FileUse::Made, &location.at());
    Ok(Reply::OK)
}

pub fn symlink(call: &Call, target: GuestPath, path: GuestPath) -> Result<Reply> {
    symlinkat(call, target, Fd::CWD, path)
}

pub fn symlinkat(call: &Call, target: GuestPath, dir: Fd, path: GuestPath) -> Result<Reply> {
    let target = call.memory().read_path(target)?;
    let location = call.location(dir, path)?;
    call.vfs().symlink(&call.caller(), &target, &location.at())?;
    call.audit().named(call, FileUse::Made, &location.at());
    Ok(Reply::OK)
}

pub fn link(call: &Call, old: GuestPath, new: GuestPath) -> Result<Reply> {
    linkat(call, Fd::CWD, old, Fd::CWD, new, AtFlags::empty())
}

pub fn linkat(
    call: &Call,
    old_dir: Fd,
    old: GuestPath,
    new_dir: Fd,
    new: GuestPath,
    flags: AtFlags,
) -> Result<Reply> {
    let mut flags = flags.only(AtFlags::AT_SYMLINK_FOLLOW | AtFlags::AT_EMPTY_PATH)?;
    flags.set(AtFlags::AT_SYMLINK_NOFOLLOW, !flags.contains(AtFlags::AT_SYMLINK_FOLLOW));
    let node = call.lookup(old_dir, old, flags)?;
    let location = call.location(new_dir, new)?;
    call.vfs().link(&call.caller(), &node, &location.at())?;
    call.audit().named(call, FileUse::Made, &location.at());
    Ok(Reply::OK)
}

pub fn unlink(call: &Call, path: GuestPath) -> Result<Reply> {
    unlinkat(call, Fd::CWD, path, AtFlags::empty())
}

pub fn rmdir(call: &Call, path: GuestPath) -> Result<Reply> {
    unlinkat(call, Fd::CWD, path, AtFlags::AT_REMOVEDIR)
}

pub fn unlinkat(call: &Call, dir: Fd, path: GuestPath, flags: AtFlags) -> Result<Reply> {
    let (flags, location) = (flags.only(AtFlags::AT_REMOVEDIR)?, call.location(dir, path)?);
    match flags.is_empty() {
        true => {
            call.files().note_unlinked(call, call.vfs().unlink(&call.caller(), &location.at())?)
        }
        false => call.vfs().rmdir(&call.caller(), &location.at())?,
    }
    call.audit().named(call, FileUse::Removed, &location.at());
    Ok(Reply::OK)
}

pub fn rename(call: &Call, old: GuestPath, new: GuestPath) -> Result<Reply> {
    renameat(call, Fd::CWD, old, Fd::CWD, new)
}

pub fn renameat(
    call: &Call,
    old_dir: Fd,
    old: GuestPath,
    new_dir: Fd,
    new: GuestPath,
) -> Result<Reply> {
    renameat2(call, old_dir, old, new_dir, new, 0)
}

pub fn renameat2(
    call: &Call,
    old_dir: Fd,
    old: GuestPath,
    new_dir: Fd,
    new: GuestPath,
    flags: u32,
) -> Result<Reply> {
    let how = match flags {
        0 => Rename::Replace,
        libc::RENAME_NOREPLACE => Rename::NoReplace,
        libc::RENAME_EXCHANGE => Rename::Exchange,
        _ => return Err(Errno::EINVAL),
    };
    let (old, new) = (call.location(old_dir, old)?, call.location(new_dir, new)?);
    if let Some(replaced) = call.vfs().rename(&call.caller(), &old.at(), &new.at(), how)? {
        call.files().note_unlinked(call, replaced);
    }
    call.audit().moved(call, &old.at(), &new.at());
    if flags == libc::RENAME_EXCHANGE {
        call.audit().moved(call, &new.at(), &old.at());
    }
    Ok(Reply::OK)
}
