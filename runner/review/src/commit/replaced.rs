//! The host's files that a commit replaces or removes, as they were when it compared them.
//!
//! What a swap takes out is checked against this list, and so is the undo folder before an undo.
//! The types here are a stored format.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use vfs::bytes_path::{as_path, split};
use vfs::{Kind, Stat, Time};

use super::select::Selection;
use crate::compare::Difference;
use crate::{Conflict, ConflictReason, Error, Overlay, Result, files};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Replaced {
    pub files: FxHashMap<Vec<u8>, OldFile>,
    /// How many content files the overlay had, which an undo gives back.
    pub content_files: usize,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct OldFile {
    pub mode: u32,
    pub size: u64,
    pub mtime: Time,
    ino: u64,
    has_other_names: bool,
}

impl OldFile {
    pub fn is_folder(&self) -> bool {
        Kind::of_mode(self.mode) == Some(Kind::Directory)
    }

    /// Whether the file that is now at `path` is this one, unedited. A folder is judged by what
    /// it holds, and a rename moves the ctime.
    pub fn is(&self, path: &[u8], now: &Stat) -> bool {
        if self.is_folder() {
            return now.kind() == Kind::Directory;
        }
        (self.mode, self.size, self.mtime) == (now.mode, now.size, now.mtime)
            // There, a file of a lower layer may get a new number when it is renamed or linked.
            && (self.ino == now.ino || files::is_on_overlayfs(split(path).0))
    }

    /// Whether `saved` can stand for this file. An edit through another name is no damage.
    pub fn is_whole_in(&self, saved: &Stat) -> bool {
        Kind::of_mode(self.mode) == Some(saved.kind())
            && (saved.kind() != Kind::File || self.has_other_names || saved.size >= self.size)
    }
}

impl Replaced {
    pub fn of(overlay: &Overlay, differences: &[Difference], selection: &Selection) -> Replaced {
        let taken = differences.iter().enumerate().filter(|(index, _)| selection.takes(*index));
        let files = taken.filter_map(|(_, difference)| {
            let Stat { mode, size, mtime, ino, nlink, .. } = difference.old.as_ref()?.stat;
            let old = OldFile { mode, size, mtime, ino, has_other_names: nlink > 1 };
            let goes = !old.is_folder() || difference.removes_folder();
            goes.then(|| (difference.path.to_vec(), old))
        });
        Replaced {
            files: files.collect(),
            content_files: overlay.snapshot.content_in_use().count(),
        }
    }

    /// The ways in which the file or tree at `now_at` is not what was seen at `path`.
    pub fn edits(&self, path: &[u8], now_at: &[u8]) -> Result<Vec<Conflict>> {
        let mut conflicts = Vec::new();
        let mut exists = false;
        files::walk(now_at, |at, found| {
            exists = true;
            let path = [path, &at[now_at.len()..]].concat();
            match self.files.get(&path) {
                Some(old) if old.is(at, found) => {}
                Some(_) => conflicts.push(conflict(&path, ConflictReason::Changed)),
                None => conflicts.push(conflict(&path, ConflictReason::Created)),
            }
            Ok(())
        })?;
        if !exists {
            conflicts.push(conflict(path, ConflictReason::Removed));
        }
        Ok(conflicts)
    }
}

pub fn conflict(path: &[u8], reason: ConflictReason) -> Conflict {
    Conflict { path: as_path(path).to_owned(), reason }
}

/// Stops a commit if there are any `conflicts`.
pub fn refuse(mut conflicts: Vec<Conflict>) -> Result<()> {
    conflicts.sort_by(|one, other| one.path.cmp(&other.path));
    if conflicts.is_empty() { Ok(()) } else { Err(Error::Conflicts(conflicts)) }
}
