//! Keeps a rewind from putting git's state onto another base than the one that it was made on.
//!
//! A commit compares the guest's refs with their base, and would take the user's newer commits for
//! ones that the guest has dropped.

use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

use vfs::bytes_path::{as_path, first_name_below, join, split};
use vfs::store::Context;
use vfs::{Names, View};

use super::log::Log;
use super::tree::{Difference, Entry, is_folder};
use super::{History, roots};
use crate::git::found::project_git_dir;
use crate::{Result, frozen_group};

/// What the checkpoints hold of one repository's state.
pub(crate) struct RecordedState<'a> {
    log: Log,
    git_dir: &'a [u8],
    members: Names,
}

impl<'a> RecordedState<'a> {
    pub fn read(store: &Path, view: &View, git_dir: &'a [u8]) -> Result<Self> {
        Ok(Self { log: Log::read(store, &roots(view))?, git_dir, members: frozen_group().members })
    }

    /// Each path of the state that a checkpoint changes, and what it then has there.
    fn entries(&self) -> impl Iterator<Item = (&[u8], Option<&Entry>)> {
        let all = self.log.steps.iter().flat_map(|step| &step.entries);
        all.filter(|(path, ..)| is_state(path, self.git_dir, &self.members))
            .map(|(path, _, after)| (&**path, after.as_ref()))
    }

    /// Whether there is more than refreshed indexes.
    pub fn has_work(&self) -> bool {
        self.entries().any(|(path, entry)| match (entry, split(path).1) {
            (None, _) => false,
            (Some(Entry::Present { mode, .. }), _) if is_folder(*mode) => false,
            (_, name) => name != b"index" && !name.starts_with(b"sharedindex."),
        })
    }

    /// Takes it out of the checkpoints, so that the repository can follow the host again.
    pub fn remove(mut self) -> Result<()> {
        if self.entries().next().is_some() {
            for step in &mut self.log.steps {
                step.entries.retain(|(path, ..)| !is_state(path, self.git_dir, &self.members));
            }
            self.log.rewrite()?;
        }
        Ok(())
    }
}

fn is_state(path: &[u8], git_dir: &[u8], members: &Names) -> bool {
    first_name_below(path, git_dir).is_some_and(|name| name == b"objects" || members.contains(name))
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
            let is_member =
                first_name_below(path, &git_dir).is_some_and(|name| members.contains(name));
            let guests = old.as_ref().filter(|file| is_member && file.version.is_some());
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
