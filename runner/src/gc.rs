//! Clears old overlays, old undo records, old logs and debris out of the state folder.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::commits;
use crate::error::Result;
use crate::overlay::Claim;
use crate::state::State;

/// What [`State::collect_garbage`] did.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Collected {
    /// The overlays removed.
    pub removed: Vec<String>,
    /// Old overlays that stay because they hold changes to their project, or cannot be read.
    pub spared: Vec<String>,
    /// How many commits can no longer be undone.
    pub forgotten_commits: usize,
    /// How many audit logs were removed.
    pub removed_logs: usize,
    /// How many images were removed because they had neither a name nor an overlay.
    pub removed_images: usize,
}

/// The bytes that a state folder takes on disk.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Usage {
    /// Overlays, with their checkpoints.
    pub overlays: u64,
    /// What undoes commits.
    pub undo: u64,
    /// Audit logs.
    pub logs: u64,
    /// Kept downloads.
    pub caches: u64,
    /// Container images.
    pub images: u64,
}

impl State {
    /// What takes its space. What cannot be read counts as nothing.
    pub fn usage(&self) -> Usage {
        let size = |folder: std::path::PathBuf| review::size(&folder).unwrap_or(0);
        Usage {
            overlays: size(self.overlays_folder()),
            undo: size(commits::folder(self)),
            logs: size(self.logs_folder()),
            caches: size(crate::caches::folder(self)),
            images: self.images().size(),
        }
    }

    /// Removes what has not been used for `age`. An overlay with uncommitted changes to its
    /// project goes only with `force`, and one in use never.
    pub fn collect_garbage(&self, age: Duration, force: bool) -> Result<Collected> {
        let limit = SystemTime::now().checked_sub(age).unwrap_or(UNIX_EPOCH);
        let forgotten_commits = commits::forget_before(self, limit)?;
        let mut collected = Collected { forgotten_commits, ..Collected::default() };
        for name in self.overlay_names()? {
            let is_recent = || self.overlay(&name).is_ok_and(|overlay| overlay.last_used() > limit);
            if is_recent() {
                continue;
            }
            let Some(claim) = Claim::try_take(self, &name)?.filter(|_| !is_recent()) else {
                continue;
            };
            let is_spent = || {
                self.overlay(&name).is_ok_and(|overlay| {
                    overlay.changes().is_ok_and(|it| !it.touch_project())
                        && !overlay.has_valued_history()
                })
            };
            if !claim.has_overlay() {
                claim.remove()?;
            } else if force || is_spent() {
                claim.remove()?;
                collected.removed.push(name);
            } else {
                collected.spared.push(name);
            }
        }
        collected.removed_logs = self.forget_logs_before(limit)?;
        collected.removed_images = self.images().prune()?;
        self.forget_removed_projects(limit)?;
        crate::caches::forget_before(self, limit)?;
        self.remove_scratch_before(limit)?;
        Ok(collected)
    }
}
