//! Tells whether the folder at the project's path is still the one that a run started in.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::Overlay;
use crate::error::{Error, Result};
use crate::state::State;
use crate::text::display;

/// An inode number, which is soon used again, and a time of birth. The device is left out because
/// its number may differ after a reboot.
type FolderId = (u64, Option<SystemTime>);

fn id_of(folder: &Path) -> Option<FolderId> {
    let found = folder.symlink_metadata().ok().filter(|found| found.is_dir())?;
    Some((found.ino(), found.created().ok()))
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct ProjectIdentity {
    project: FolderId,
    /// If this differs too, both were copied, as from a backup, and belong together.
    state: FolderId,
}

impl ProjectIdentity {
    pub(super) fn of(state: &State, project: &Path) -> Option<ProjectIdentity> {
        Some(ProjectIdentity { project: id_of(project)?, state: id_of(state.path())? })
    }
}

impl Overlay {
    fn identity(&self) -> Option<ProjectIdentity> {
        self.metadata.run.as_ref()?.project
    }

    /// Whether `folder` is the overlay's project under another name.
    pub fn has_moved_to(&self, folder: &Path) -> bool {
        let is_same = |known: ProjectIdentity| Some(known.project) == id_of(folder);
        folder != self.project() && self.identity().is_some_and(is_same)
    }

    /// Fails if the project is gone or, unless `takes_any`, another folder has its path.
    pub fn check_project(&self, takes_any: bool) -> Result<()> {
        let (name, path) = (self.name(), self.project());
        let is_in_place = path.canonicalize().is_ok_and(|real| real == path);
        let now = ProjectIdentity::of(&self.state, path).filter(|_| is_in_place);
        let problem = match (now, self.identity()) {
            (None, _) => {
                "has been renamed or removed; move it back, or take the changes from `usrun diff`"
            }
            (Some(now), Some(then)) if !takes_any && now.state == then.state && now != then => {
                "has been replaced by another folder since the run started; \
                 put the first one back, or apply the changes to this one with `usrun commit --force`"
            }
            _ => return Ok(()),
        };
        Err(Error::BadOption(format!(
            "{}, the project of overlay {name}, {problem}",
            display(path)
        )))
    }
}
