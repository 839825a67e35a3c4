//! Making, moving and syncing files in a git folder. None of it follows a symlink.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::stat::Mode;
use vfs::bytes_path::{as_bytes, as_path, split};
use vfs::host::{self, if_present};
use vfs::store::Context;
use vfs::{Kind, Stat};

use super::Content;
use crate::guest_file::may_give_away;
use crate::{Result, files};

/// Past this many new files, syncing the filesystem is cheaper than syncing each.
pub const MOST_SYNCED: usize = 64;

pub fn unlink(path: &[u8]) -> Result<()> {
    let removed = files::at(path, |folder, name| {
        nix::unistd::unlinkat(folder, name, nix::unistd::UnlinkatFlags::NoRemoveDir)
    });
    Ok(if_present(removed).map(drop).context("remove", as_path(path))?)
}

pub fn replace(from: &[u8], to: &[u8]) -> Result<()> {
    let renamed = files::at(from, |above, from| {
        files::at(to, |folder, to| nix::fcntl::renameat(above, from, folder, to))
    });
    Ok(renamed.context("write", as_path(to))?)
}

/// Makes `folder` and those above it, each like the one that it lies in.
pub fn make_folders(folder: &[u8]) -> Result<()> {
    let is_missing = |at: &&[u8]| !matches!(files::exists(at), Ok(true));
    let missing: Vec<&[u8]> =
        as_path(folder).ancestors().map(as_bytes).take_while(is_missing).collect();
    for path in missing.into_iter().rev() {
        let like = files::stat(split(path).0)?.unwrap_or_default();
        match files::make_folder(path, 0o700) {
            Err(Errno::EEXIST) => continue,
            made => made
                .and_then(|()| adopt(path, &like, like.mode & 0o2775))
                .context("create", as_path(path))?,
        }
    }
    Ok(())
}

/// Gives a new file its mode and, if root commits, the repository's owner.
fn adopt(path: &[u8], like: &Stat, mode: u32) -> vfs::Result<()> {
    if may_give_away() {
        files::at(path, |folder, name| files::set_owner(folder, name, (like.uid, like.gid)))?;
    }
    files::set_mode(path, mode)
}

pub fn build(path: &[u8], content: &Content, like: &Stat, syncs: bool) -> vfs::Result<()> {
    let create = || {
        files::at(path, |folder, name| host::open_at(folder, name, files::CREATE)).map(File::from)
    };
    let io = |error: std::io::Error| host::errno(&error);
    let (file, mode) = match content {
        Content::Folder => {
            return files::make_folder(path, 0o700)
                .and_then(|()| adopt(path, like, like.mode & 0o2775));
        }
        Content::Symlink(target) => {
            return files::at(path, |folder, name| nix::unistd::symlinkat(&**target, folder, name));
        }
        Content::Text(text) => {
            let mut file = create()?;
            file.write_all(text).map_err(io)?;
            (file, like.mode & 0o664)
        }
        Content::File(from, mode) => {
            // It may lie in a store, which a sentry wrote.
            let source =
                File::from(host::open(as_bytes(from), OFlag::O_NONBLOCK | OFlag::O_NOCTTY)?);
            let (found, file) = (host::stat(&source)?, create()?);
            if found.kind() != Kind::File {
                return Err(Errno::EINVAL);
            }
            host::copy_content(&source, &found, &file, found.size)?;
            // An index must not look newer than when git compared it with the files.
            host::copy_times(&file, &found)?;
            (file, *mode)
        }
    };
    if may_give_away() {
        files::set_owner(&file, b"", (like.uid, like.gid))?;
    }
    nix::sys::stat::fchmod(&file, Mode::from_bits_truncate(mode))?;
    if syncs { nix::unistd::fsync(file) } else { Ok(()) }
}

/// Makes the names `paths` durable and, if `wholly`, all of their filesystems.
pub fn sync(paths: &[&[u8]], wholly: bool) -> Result<()> {
    let folders: BTreeSet<&[u8]> = paths.iter().map(|path| split(path).0).collect();
    let (wholly, mut devices) = (wholly || folders.len() > MOST_SYNCED, BTreeSet::new());
    for path in folders {
        let Ok(folder) = host::open(path, host::FOLDER_READ) else { continue };
        let synced = match host::stat(&folder).map(|found| found.dev) {
            Ok(device) if wholly && devices.insert(device) => nix::unistd::syncfs(folder),
            Ok(_) if wholly => Ok(()),
            _ => nix::unistd::fsync(folder),
        };
        synced.context("sync", as_path(path))?;
    }
    Ok(())
}
