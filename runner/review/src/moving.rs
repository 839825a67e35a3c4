//! Moving a tree within one filesystem, also where a folder cannot be renamed.
//!
//! Overlayfs refuses to rename a folder that has a part in a lower layer. Its files can still be
//! renamed one by one, which unlike a copy loses no write that is made meanwhile.

use std::fs::File;

use nix::errno::Errno;
use nix::unistd::{UnlinkatFlags, unlinkat};
use vfs::bytes_path::{as_path, join};
use vfs::host::{self, FOLDER_READ, if_present};
use vfs::store::Context;
use vfs::{Kind, Stat};

use crate::{Result, files};

/// A rename is refused across filesystems, for a lower folder of overlayfs, and for a read-only
/// folder, whose `..` would change.
pub fn is_refused(error: Errno) -> bool {
    matches!(error, Errno::EXDEV | Errno::EACCES)
}

/// Moves `from`, if it exists, to `to`. It replaces nothing: folders are merged, and a file whose
/// name is taken stays where it is. So it goes on after a cut, and in either direction.
pub fn move_tree(from: &[u8], to: &[u8]) -> Result<()> {
    let is_folder = |found: &Stat| found.kind() == Kind::Directory;
    let mut pending = vec![(from.to_vec(), to.to_vec())];
    let mut entered = Vec::new();
    while let Some((from, to)) = pending.pop() {
        let error = match if_present(files::rename(&from, &to)) {
            Ok(_) => continue,
            Err(error) => error,
        };
        let source = files::stat(&from)?.filter(is_folder);
        let (source, status) = match (source, files::stat(&to)?) {
            (Some(source), Some(target)) if is_folder(&target) => (source, target),
            (_, Some(_)) if error == Errno::EEXIST => continue,
            (Some(source), None) if is_refused(error) => {
                make_folder_like(&from, &source, &to).context("move", as_path(&from))?;
                (source, source)
            }
            _ => return Ok(Err(error).context("move", as_path(&from))?),
        };
        let listed = (|| {
            unlock(&from, &source)?;
            unlock(&to, &status)?;
            host::read_folder(host::open(&from, FOLDER_READ)?, |name, _, _| {
                pending.push((join(&from, name), join(&to, name)));
            })
        })();
        listed.context("move", as_path(&from))?;
        entered.push((from, to, status));
    }
    for (from, to, status) in entered.iter().rev() {
        match files::copy_status(to, status) {
            // It is another user's, and may be writable all the same.
            Err(Errno::EPERM) => {}
            other => other.context("move", as_path(from))?,
        }
        match files::at(from, |folder, name| unlinkat(folder, name, UnlinkatFlags::RemoveDir)) {
            Err(Errno::ENOTEMPTY) => {}
            other => other.context("move", as_path(from))?,
        }
    }
    Ok(())
}

/// Renames one of usrun's own folders, if it exists, so that `to` is whole if it exists. Run again
/// after a cut, it finishes what it had moved to `partial`.
pub fn rename_folder(from: &[u8], partial: &[u8], to: &[u8]) -> Result<()> {
    if !files::exists(partial)? {
        match if_present(files::rename(from, to)) {
            Err(Errno::EXDEV) => {}
            other => return Ok(other.map(drop).context("move", as_path(from))?),
        }
    }
    move_tree(from, partial)?;
    Ok(files::rename(partial, to).context("move", as_path(from))?)
}

fn make_folder_like(original: &[u8], status: &Stat, path: &[u8]) -> vfs::Result<()> {
    files::make_folder(path, 0o700)?;
    let made = File::from(host::open(path, FOLDER_READ)?);
    files::set_owner(&made, b"", (status.uid, status.gid))?;
    files::copy_xattrs(&host::open(original, FOLDER_READ)?.into(), &made, |_| true)
}

fn unlock(folder: &[u8], status: &Stat) -> vfs::Result<()> {
    if files::is_locked(status) {
        files::set_mode(folder, status.permissions() | 0o700)?;
    }
    Ok(())
}
