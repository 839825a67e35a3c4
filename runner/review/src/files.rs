//! Small operations on the host's files, by absolute path. None follows a symlink, and none
//! recurses: a tree is walked with a list.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, RenameFlags};
use nix::sys::stat::{Mode, SFlag};
use nix::unistd::{Gid, Uid, UnlinkatFlags};
use rustc_hash::FxHashMap;

use super::Result;
use vfs::bytes_path::{as_path, join, split};
use vfs::host::{self, FOLDER_HANDLE, FOLDER_READ, if_present};
use vfs::store::Context;
use vfs::{FileId, Kind, SetTime, Stat};

pub const CREATE: OFlag = OFlag::O_WRONLY.union(OFlag::O_CREAT).union(OFlag::O_EXCL);
const READ: OFlag = OFlag::O_NONBLOCK.union(OFlag::O_NOCTTY);

/// Runs a call on a path's last name, given its folder.
pub fn at<T>(path: &[u8], call: impl FnOnce(&OwnedFd, &[u8]) -> vfs::Result<T>) -> vfs::Result<T> {
    let (folder, name) = split(path);
    call(&host::open(folder, FOLDER_HANDLE)?, name)
}

pub fn stat(path: &[u8]) -> Result<Option<Stat>> {
    Ok(if_present(at(path, |folder, name| host::stat_at(folder, name)))
        .context("inspect", as_path(path))?)
}

pub fn exists(path: &[u8]) -> Result<bool> {
    Ok(stat(path)?.is_some())
}

/// Renames without replacing anything.
pub fn rename(from: &[u8], to: &[u8]) -> vfs::Result<()> {
    at(from, |from_folder, from| {
        at(to, |to_folder, to| rename_at(from_folder, from, to_folder, to))
    })
}

pub fn rename_at(
    from_folder: &OwnedFd,
    from: &[u8],
    to_folder: &OwnedFd,
    to: &[u8],
) -> vfs::Result<()> {
    match nix::fcntl::renameat2(from_folder, from, to_folder, to, RenameFlags::RENAME_NOREPLACE) {
        // NFS and some others have no such flag.
        Err(Errno::EINVAL) => match if_present(host::stat_at(to_folder, to))? {
            Some(_) => Err(Errno::EEXIST),
            None => nix::fcntl::renameat(from_folder, from, to_folder, to),
        },
        other => other,
    }
}

/// Exchanges two names of a folder in one step. Returns false where the filesystem cannot.
pub fn exchange_at(folder: &OwnedFd, one: &[u8], other: &[u8]) -> vfs::Result<bool> {
    match nix::fcntl::renameat2(folder, one, folder, other, RenameFlags::RENAME_EXCHANGE) {
        Err(Errno::EINVAL | Errno::EOPNOTSUPP | Errno::EXDEV) => Ok(false),
        other => other.map(|()| true),
    }
}

pub fn is_on_overlayfs(folder: &[u8]) -> bool {
    let found = host::open(folder, FOLDER_HANDLE).and_then(nix::sys::statfs::fstatfs);
    found.is_ok_and(|found| found.filesystem_type() == nix::sys::statfs::OVERLAYFS_SUPER_MAGIC)
}

pub fn link(from: &[u8], to: &[u8]) -> vfs::Result<()> {
    at(from, |from_folder, from| {
        at(to, |to_folder, to| {
            nix::unistd::linkat(from_folder, from, to_folder, to, AtFlags::empty())
        })
    })
}

pub fn make_folder(path: &[u8], mode: u32) -> vfs::Result<()> {
    at(path, |folder, name| nix::sys::stat::mkdirat(folder, name, Mode::from_bits_truncate(mode)))
}

/// Sets the mode of anything but a symlink, readable or not.
pub fn set_mode(path: &[u8], mode: u32) -> vfs::Result<()> {
    // Before Linux 6.6 there is no chmod that refuses symlinks, except through a descriptor.
    let handle = host::open(path, OFlag::O_PATH)?;
    let through = format!("/proc/self/fd/{}", handle.as_raw_fd());
    let (mode, flags) =
        (Mode::from_bits_truncate(mode), nix::sys::stat::FchmodatFlags::FollowSymlink);
    nix::sys::stat::fchmodat(nix::fcntl::AT_FDCWD, through.as_str(), mode, flags)
}

/// Gives a file an owner and a group, as far as this user may.
pub fn set_owner(folder: impl AsFd, name: &[u8], (uid, gid): (u32, u32)) -> vfs::Result<()> {
    let flags = AtFlags::AT_SYMLINK_NOFOLLOW | AtFlags::AT_EMPTY_PATH;
    let set = |uid| nix::unistd::fchownat(&folder, name, uid, Some(Gid::from_raw(gid)), flags);
    match set(Some(Uid::from_raw(uid))).or_else(|_| set(None)) {
        Err(Errno::EPERM | Errno::EINVAL | Errno::EOPNOTSUPP) => Ok(()),
        other => other,
    }
}

/// Whether the owner lacks a right that changing a folder's entries needs.
pub fn is_locked(folder: &Stat) -> bool {
    folder.mode & 0o700 != 0o700
}

/// Runs `work` with a folder's owner allowed to change it, if this user can arrange that.
pub fn unlocked<T>(folder: &[u8], work: impl FnOnce() -> vfs::Result<T>) -> vfs::Result<T> {
    let found = at(folder, |above, name| host::stat_at(above, name))?;
    let must_relock = is_locked(&found) && set_mode(folder, found.permissions() | 0o700).is_ok();
    let result = work();
    if must_relock {
        set_mode(folder, found.permissions())?;
    }
    result
}

/// Calls `visit` with `top`, if it exists, and all below it, each folder before what it holds.
/// A folder that cannot be read counts as empty.
pub fn walk(top: &[u8], mut visit: impl FnMut(&[u8], &Stat) -> Result<()>) -> Result<()> {
    let mut pending: Vec<_> = stat(top)?.map(|found| (top.to_vec(), found)).into_iter().collect();
    while let Some((path, found)) = pending.pop() {
        visit(&path, &found)?;
        if found.kind() != Kind::Directory {
            continue;
        }
        let listed = host::open(&path, FOLDER_READ).and_then(|folder| {
            let mut names = Vec::new();
            host::read_folder(&folder, |name, _, _| names.push(name.to_vec()))?;
            for name in names {
                let found = if_present(host::stat_at(&folder, &name))?;
                pending.extend(found.map(|found| (join(&path, &name), found)));
            }
            Ok(())
        });
        if listed != Err(Errno::EACCES) {
            if_present(listed).context("list", as_path(&path))?;
        }
    }
    Ok(())
}

/// Removes a file or a tree, read-only folders included. It need not exist.
pub fn remove_tree(top: &[u8]) -> Result<()> {
    let mut folders = Vec::new();
    let remove = |path: &[u8], how| {
        let removed = at(path, |folder, name| nix::unistd::unlinkat(folder, name, how));
        Ok(if_present(removed).map(drop).context("remove", as_path(path))?)
    };
    walk(top, |path, found| {
        if found.kind() != Kind::Directory {
            return remove(path, UnlinkatFlags::NoRemoveDir);
        }
        if is_locked(found) {
            set_mode(path, 0o700).context("unlock", as_path(path))?;
        }
        folders.push(path.to_vec());
        Ok(())
    })?;
    folders.iter().rev().try_for_each(|folder| remove(folder, UnlinkatFlags::RemoveDir))
}

/// Copies the attributes that `wanted` accepts, as far as the destination can hold them.
pub fn copy_xattrs(from: &File, to: &File, wanted: impl Fn(&[u8]) -> bool) -> vfs::Result<()> {
    for name in host::xattr_names(from.as_fd())?.iter().filter(|name| wanted(name)) {
        set_xattr(to, name, Some(&host::get_xattr(from.as_fd(), name)?))?;
    }
    Ok(())
}

pub fn set_xattr(file: &File, name: &[u8], value: Option<&[u8]>) -> vfs::Result<()> {
    match host::set_xattr(file.as_fd(), name, value) {
        Err(Errno::EOPNOTSUPP | Errno::ENODATA | Errno::EPERM) => Ok(()),
        other => other,
    }
}

/// Makes exact copies of trees, keeping the hard links among all that it copies.
#[derive(Default)]
pub struct Copier {
    copied: FxHashMap<FileId, Vec<u8>>,
}

impl Copier {
    /// Copies `from` to `to` by way of `partial`, so that `to` is whole if it exists.
    pub fn copy(&mut self, from: &[u8], partial: &[u8], to: &[u8]) -> Result<()> {
        remove_tree(partial)?;
        let mut folders = Vec::new();
        let mut linked = Vec::new();
        walk(from, |path, found| {
            let copy = [partial, &path[from.len()..]].concat();
            if found.kind() == Kind::Directory {
                // A folder that cannot be read must not pass for an empty one.
                host::open(path, FOLDER_READ).context("read", as_path(path))?;
                folders.push((copy.clone(), *found));
                return Ok(make_folder(&copy, 0o700).context("create", as_path(&copy))?);
            }
            if self.copied.get(&found.id()).is_some_and(|first| link(first, &copy).is_ok()) {
                return Ok(());
            }
            copy_one(path, found, &copy).context("copy", as_path(path))?;
            if found.nlink > 1 {
                linked.push((found.id(), [to, &path[from.len()..]].concat()));
                self.copied.insert(found.id(), copy);
            }
            Ok(())
        })?;
        for (copy, found) in folders.iter().rev() {
            copy_status(copy, found).context("set the mode of", as_path(copy))?;
        }
        self.copied.extend(linked);
        Ok(rename(partial, to).context("create", as_path(to))?)
    }
}

/// Copies one file of any type but a folder, with its status.
pub fn copy_one(from: &[u8], found: &Stat, to: &[u8]) -> vfs::Result<()> {
    at(to, |folder, name| match found.kind() {
        Kind::File => {
            let source = File::from(host::open(from, READ)?);
            let copy = File::from(host::open_at(folder, name, CREATE)?);
            host::copy_content(&source, found, &copy, found.size)?;
            copy_xattrs(&source, &copy, |_| true)
        }
        Kind::Symlink => {
            let target = at(from, |folder, name| host::read_link(folder, name))?;
            nix::unistd::symlinkat(&*target, folder, name)
        }
        kind => {
            let kind = SFlag::from_bits_truncate(kind.mode_bits());
            nix::sys::stat::mknodat(folder, name, kind, Mode::S_IRUSR, found.rdev)
        }
    })?;
    copy_status(to, found)
}

/// Gives a file the owner, mode and times in `like`.
pub fn copy_status(path: &[u8], like: &Stat) -> vfs::Result<()> {
    at(path, |folder, name| {
        set_owner(folder, name, (like.uid, like.gid))?;
        if like.kind() != Kind::Symlink {
            set_mode(path, like.permissions())?;
        }
        host::set_times_at(folder, name, SetTime::To(like.atime), SetTime::To(like.mtime))
    })
}
