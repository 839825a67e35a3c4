//! Remembers which of the host's folders a guest's changes have reached, and since when. A file
//! there that is no older than that may be a guest's.
//!
//! Each folder has two files in `touched-v1/`, one named after its path and one after its inode,
//! so that neither renaming nor replacing it clears its name. Their times are those of the first
//! commit, and they hold the folder's path.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use crate::error::{Context, Result};
use crate::overlay::{Metadata, Overlay};
use crate::state::{State, hashed_name, make_private_folder, names_in};

/// A time as the kernel stamps files with it.
type Stamp = (i64, i64);

impl State {
    fn touched_folder(&self) -> PathBuf {
        self.path().join("touched-v1")
    }

    fn touch_marks(&self, folder: &Path) -> Vec<PathBuf> {
        let by_inode = folder.metadata().ok().and_then(|found| {
            let born = found.created().ok()?.duration_since(UNIX_EPOCH).ok()?;
            Some(format!("{}-{}", found.ino(), born.as_nanos()))
        });
        let names = [hashed_name(folder)].into_iter().chain(by_inode);
        names.map(|name| self.touched_folder().join(name)).collect()
    }

    /// Call it before a guest's changes reach `folder`.
    pub(crate) fn note_touched(&self, folder: &Path) -> Result<()> {
        make_private_folder(&self.touched_folder())?;
        for mark in self.touch_marks(folder) {
            match File::create_new(&mark) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                // An empty mark counts too, and a full disk must not stop a commit.
                file => _ = file.at("write", &mark)?.write_all(folder.as_os_str().as_bytes()),
            }
        }
        Ok(())
    }

    fn touched_since(&self, folder: &Path) -> Option<Stamp> {
        let marks = self.touch_marks(folder).into_iter().filter_map(|mark| mark.metadata().ok());
        marks.map(|found| (found.mtime(), found.mtime_nsec())).min()
    }

    /// Whether a commit has been applied to the project `folder`.
    pub(crate) fn is_touched(&self, folder: &Path) -> bool {
        self.touched_since(folder).is_some()
    }

    /// Whether a commit may have changed anything at or below `folder`.
    pub(crate) fn is_within_touched(&self, folder: &Path) -> bool {
        folder.ancestors().any(|above| self.is_touched(above))
            || self.has_unmarked_commit_at(folder)
    }

    /// Whether a commit may have put the file or symlink at `path` there.
    pub(crate) fn may_be_a_guests(&self, path: &Path) -> bool {
        let Ok(found) = path.symlink_metadata() else { return false };
        let first_commit = path.ancestors().filter_map(|folder| self.touched_since(folder)).min();
        first_commit.is_some_and(|first| first <= (found.ctime(), found.ctime_nsec()))
            || self.has_unmarked_commit_at(path)
    }

    /// Earlier releases left no marks, but their last commits are on record.
    fn has_unmarked_commit_at(&self, path: &Path) -> bool {
        let commits = self.path().join("commits");
        let names = names_in(&commits).unwrap_or_default();
        let mut records =
            names.iter().filter_map(|name| Metadata::read(&commits.join(name)).ok()?);
        records.any(|record| record.run.is_none() && path.starts_with(&record.project.0))
    }

    /// Forgets the projects that are gone, unless their first commit is later than `limit`.
    pub fn forget_removed_projects(&self, limit: SystemTime) -> Result<()> {
        crate::view::tracked::forget_removed(self);
        let folder = self.touched_folder();
        for mark in names_in(&folder)?.into_iter().map(|name| folder.join(name)) {
            let is_old =
                mark.metadata().and_then(|found| found.modified()).is_ok_and(|t| t < limit);
            let is_gone = |path: Vec<u8>| {
                !path.is_empty() && !Path::new(std::ffi::OsStr::from_bytes(&path)).exists()
            };
            if is_old && std::fs::read(&mark).is_ok_and(is_gone) {
                std::fs::remove_file(&mark).at("remove", &mark)?;
            }
        }
        Ok(())
    }
}

impl Overlay {
    /// Marks the folders that a commit is about to reach.
    pub(crate) fn note_commit(&self, options: &review::CommitOptions) -> Result<()> {
        let project = self.project();
        self.state().note_touched(project)?;
        if options.all || options.paths.iter().any(|path| !path.starts_with(project)) {
            // Elsewhere only a symlink can mislead a later run.
            let changes = self.changes()?;
            let links = changes.all().iter().filter(|change| {
                !change.in_project && change.new.as_ref().is_some_and(|new| new.target.is_some())
            });
            let folders: BTreeSet<&Path> = links.filter_map(|link| link.path.parent()).collect();
            folders.into_iter().try_for_each(|folder| self.state().note_touched(folder))?;
        }
        Ok(())
    }
}
