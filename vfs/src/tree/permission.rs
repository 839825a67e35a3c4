//! Linux's permission rules, as functions of ids and a status. `access` adds ACLs to them.

use nix::errno::Errno;

use crate::{Credentials, Kind, Result, Stat};

pub const READ: u32 = 4;
pub const WRITE: u32 = 2;
pub const SEARCH: u32 = 1;

pub fn check(credentials: &Credentials, stat: &Stat, wanted: u32) -> Result<()> {
    let granted = if credentials.is_root() {
        let executable = stat.kind() == Kind::Directory || stat.mode & 0o111 != 0;
        READ | WRITE | u32::from(executable)
    } else if credentials.uid == stat.uid {
        stat.mode >> 6
    } else if credentials.in_group(stat.gid) {
        stat.mode >> 3
    } else {
        stat.mode
    };
    if wanted & !granted == 0 { Ok(()) } else { Err(Errno::EACCES) }
}

pub fn check_owner(credentials: &Credentials, stat: &Stat) -> Result<()> {
    if credentials.is_root() || credentials.uid == stat.uid { Ok(()) } else { Err(Errno::EPERM) }
}

/// Whether one who may write to `folder` may take a name for `victim` out of it.
pub fn check_sticky(credentials: &Credentials, folder: &Stat, victim: &Stat) -> Result<()> {
    if folder.mode & libc::S_ISVTX == 0 {
        return Ok(());
    }
    check_owner(credentials, victim).or_else(|_| check_owner(credentials, folder))
}

pub fn may_set_gid(credentials: &Credentials, gid: u32) -> bool {
    credentials.is_root() || credentials.in_group(gid)
}

/// A file's mode after a write or a change of owner.
pub fn without_privileges(credentials: &Credentials, stat: &Stat) -> u32 {
    let keeps_setgid = stat.mode & libc::S_IXGRP == 0 && may_set_gid(credentials, stat.gid);
    stat.mode & !libc::S_ISUID & if keeps_setgid { !0 } else { !libc::S_ISGID }
}

/// The mode and group of a file made in `folder`.
pub fn inherit(credentials: &Credentials, folder: &Stat, kind: Kind, mode: u32) -> (u32, u32) {
    let mut mode = kind.mode_bits() | mode & if kind == Kind::Directory { 0o1777 } else { 0o7777 };
    if folder.mode & libc::S_ISGID == 0 {
        return (mode, credentials.gid);
    }
    if kind == Kind::Directory {
        mode |= libc::S_ISGID;
    } else if mode & libc::S_IXGRP != 0 && !may_set_gid(credentials, folder.gid) {
        mode &= !libc::S_ISGID;
    }
    (mode, folder.gid)
}
