//! The log of an installation, and bringing one to its end. The types here are a stored format.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use vfs::bytes_path::{as_bytes, as_path, split};
use vfs::store::frames::{Format, each_value};
use vfs::store::{Context, StoreError};
use vfs::{Kind, Time, host};

use super::write::{make_folders, replace, sync, unlink};
use crate::git::usage;
use crate::{Result, files};

pub const FORMAT: Format = Format { magic: *b"usrungit", version: 1 };

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Rank {
    /// Objects and the like. The user's git may come to need one, so none is taken back.
    Store,
    List,
    Removal,
    State,
    Tree,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Step {
    pub path: Vec<u8>,
    pub rank: Rank,
    /// Where the new file waits. The old one is kept under this name with `.old` added.
    pub staged: Vec<u8>,
    pub has_new: bool,
    /// The new file's size and mtime, once it is staged.
    pub placed: Option<(u64, Time)>,
}

impl Step {
    pub fn old(&self) -> Vec<u8> {
        [&self.staged[..], b".old"].concat()
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Log {
    pub token: String,
    pub is_undo: bool,
    pub locks: BTreeSet<Vec<u8>>,
    /// The folders that may have been made for locks and new files.
    pub folders: BTreeSet<Vec<u8>>,
    pub steps: Vec<Step>,
}

pub fn log_path(undo: &Path) -> PathBuf {
    undo.with_added_extension("git")
}

impl Log {
    fn read(path: &Path) -> Result<Log> {
        let mut log = None;
        let mut keep = |read| {
            log = Some(read);
            Some(())
        };
        FORMAT.read(path, 0, |payload| each_value(payload, &mut keep))?;
        Ok(log.ok_or_else(|| StoreError::Damaged { path: path.to_owned() })?)
    }

    fn release(&self, lock: &[u8]) -> Result<()> {
        let target = files::at(lock, |folder, name| host::read_link(folder, name));
        if target.is_ok_and(|target| target == self.token.as_bytes()) {
            unlink(lock)
        } else {
            Ok(())
        }
    }

    pub fn unlock(&self) -> Result<()> {
        self.locks.iter().try_for_each(|lock| self.release(lock))
    }

    /// Renames a file to `path`, where the emptied folder of other refs may be in the way.
    pub fn move_in(&self, from: &[u8], path: &[u8]) -> Result<()> {
        if files::stat(path)?.is_some_and(|found| found.kind() == Kind::Directory) {
            let mut inside = Vec::new();
            files::walk(path, |at, found| {
                inside.push((at.to_vec(), found.kind()));
                Ok(())
            })?;
            for (at, kind) in inside.iter().rev() {
                match kind {
                    Kind::Directory => {
                        fs::remove_dir(as_path(at)).context("remove", as_path(at))?
                    }
                    _ => self.release(at)?,
                }
            }
        }
        make_folders(split(path).0)?;
        replace(from, path)
    }

    /// Takes a step back, unless the user's git has written the file since.
    fn withdraw(&self, step: &Step) -> Result<()> {
        let present = files::stat(&step.path)?;
        let is_placed = step.placed.is_some() && !files::exists(&step.staged)?;
        let old = step.old();
        if step.rank == Rank::Tree {
            if files::exists(&old)? && present.is_none() {
                make_folders(split(&step.path).0)?;
                files::rename(&old, &step.path).context("move back", as_path(&step.path))?;
            } else if let Some((_, time)) = step.placed.filter(|_| is_placed && present.is_some()) {
                let since = Time { seconds: time.seconds + 1, ..time };
                if !usage::is_used_since(&step.path, since, |path, _| path.ends_with(b"/index")) {
                    files::rename(&step.path, &step.staged)
                        .context("remove", as_path(&step.path))?;
                }
            }
            return Ok(());
        }
        let file = present.filter(|found| found.kind() != Kind::Directory);
        let is_ours = is_placed && file.map(|found| (found.size, found.mtime)) == step.placed;
        if step.rank == Rank::Store {
            Ok(())
        } else if files::exists(&old)? {
            if is_ours || !step.has_new && file.is_none() {
                self.move_in(&old, &step.path)
            } else {
                Ok(())
            }
        } else if is_ours {
            replace(&step.path, &step.staged)
        } else {
            Ok(())
        }
    }

    pub fn settle(&self, path: &Path, stands: bool) -> Result<()> {
        if !stands {
            self.steps.iter().rev().try_for_each(|step| self.withdraw(step))?;
            sync(&self.steps.iter().map(|step| &step.path[..]).collect::<Vec<_>>(), false)?;
        }
        for step in &self.steps {
            // The old one goes first: without the new one's name, the step would count as placed.
            files::remove_tree(&step.old())?;
            files::remove_tree(&step.staged)?;
        }
        self.unlock()?;
        for folder in self.folders.iter().rev() {
            // Most are in use by now.
            _ = fs::remove_dir(as_path(folder));
        }
        unlink(as_bytes(
            &std::path::absolute(path.with_added_extension("new")).context("find", path)?,
        ))?;
        match fs::remove_file(path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            removed => Ok(removed.context("remove", path)?),
        }
    }
}

/// Ends an installation that was cut off, if there is one. `is_committed` says whether the files
/// of the commit in `undo` are on the host, or are certain to be.
pub fn recover(undo: &Path, is_committed: bool) -> Result<()> {
    let path = log_path(undo);
    if !path.exists() {
        return Ok(());
    }
    let log = Log::read(&path)?;
    log.settle(&path, is_committed != log.is_undo)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The log of a commit that moves a branch, adds a stash and changes a setting.
    const VERSION_1: &[u8] = include_bytes!("../../../tests/fixtures/git-1/undo.git");

    #[test]
    fn version_1_is_read_and_a_newer_one_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let (undo, path) = (folder.path().join("undo"), folder.path().join("undo.git"));
        fs::write(&path, VERSION_1).unwrap();
        let log = Log::read(&path).unwrap();
        let last = log.steps.last().unwrap();
        assert!(last.path.ends_with(b"/.git/logs/refs/heads/main") && last.placed.is_some());
        assert_eq!((log.steps[0].rank, last.rank, log.is_undo), (Rank::Store, Rank::State, false));
        assert!(log.locks.iter().any(|lock| lock.ends_with(b"/.git/index.lock")));

        fs::write(&path, Format { version: 2, ..FORMAT }.header()).unwrap();
        assert!(recover(&undo, false).unwrap_err().to_string().ends_with("upgrade usrun"));
        assert!(path.exists());
    }
}
