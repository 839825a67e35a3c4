//! Keeps a rewind from putting git's state onto another base than the one that it was made on.
//!
//! A commit compares the guest's refs with their base, and would take the user's newer commits for
//! ones that the guest has dropped.

use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

use vfs::bytes_path::{as_path, below, join, names};
use vfs::store::Context;
use vfs::{Kind, View};

use super::log::Log;
use super::tree::{Difference, Entry};
use super::{History, roots};
use crate::git::found::project_git_dir;
use crate::{Result, frozen_group};

/// Readies the checkpoints for `git_dir` to follow the host again, by taking the refreshed indexes
/// out of them. Returns false, and changes nothing, if one holds git work of the guest's.
pub(crate) fn release_repository(store: &Path, view: &View, git_dir: &[u8]) -> Result<bool> {
    let (mut log, members) = (Log::read(store, &roots(view))?, frozen_group().members);
    let is_state = |path: &[u8]| {
        let first = below(path, git_dir).and_then(|rest| names(rest).next());
        first.is_some_and(|name| name == b"objects" || members.contains(name))
    };
    let is_work = |path: &[u8], entry: &Entry| {
        let is_folder = matches!(entry, Entry::Present { mode, .. }
            if Kind::of_mode(*mode) == Some(Kind::Directory));
        let name = names(path).next_back().unwrap_or_default();
        !is_folder && name != b"index" && !name.starts_with(b"sharedindex.")
    };
    let state = || log.steps.iter().flat_map(|step| &step.entries).filter(|it| is_state(&it.0));
    if state().any(|(path, _, after)| after.as_ref().is_some_and(|entry| is_work(path, entry))) {
        return Ok(false);
    }
    if state().next().is_some() {
        log.steps.iter_mut().for_each(|step| step.entries.retain(|it| !is_state(&it.0)));
        log.rewrite()?;
    }
    Ok(true)
}

impl History {
    /// Refuses to replace a state file of the guest's that is older than the host's below it. The
    /// first release, which froze nothing, left such files, and their base could not be put back.
    pub(super) fn check_git_base<'a>(
        &self,
        differences: impl Iterator<Item = &'a Difference>,
    ) -> Result<()> {
        let Some(git_dir) = project_git_dir(&self.view) else { return Ok(()) };
        let (members, packed) = (frozen_group().members, join(&git_dir, b"packed-refs"));
        let changed_at = |path: &[u8]| {
            let at = self.lower.0.origin_at(path);
            let ctime = self.lower.0.stat(&at.folder, &at.name).ok()??.ctime;
            Some(
                SystemTime::UNIX_EPOCH + Duration::new(ctime.seconds.try_into().ok()?, ctime.nanos),
            )
        };
        for Difference { path, old, .. } in differences {
            let first = below(path, &git_dir).and_then(|rest| names(rest).next());
            let is_state = first.is_some_and(|name| members.contains(name));
            let guests = old.as_ref().filter(|file| is_state && file.version.is_some());
            let found = guests.and_then(|file| self.sources().open(file).ok()?.metadata().ok());
            let Some(made) = found.and_then(|it| it.created().or(it.modified()).ok()) else {
                continue;
            };
            if changed_at(path).max(changed_at(&packed)) > Some(made) {
                let cause = "your repository has changed since an earlier release of usrun stored \
                    this git work; commit the overlay first, or name the paths to rewind after `--`";
                Err(io::Error::other(cause)).context("rewind", as_path(path))?;
            }
        }
        Ok(())
    }
}
