//! Acting on a sandbox that another process runs.

use std::path::PathBuf;
use std::time::Duration;

use review::{Progress, Report};
use vfs::bytes_path::as_bytes;

use super::join::Remote;
use super::{Order, Reply};
use crate::changes::renamed_from;
use crate::commits::CommitOptions;
use crate::error::{Context, Error, Result};
use crate::overlay::{LockedOverlay, Overlay};
use crate::state::{self, State};

/// How many paths go in one message.
const BATCH: usize = 2000;

/// A running sandbox whose guest stands still, until this is dropped.
pub struct Paused {
    overlay: Overlay,
    pub(crate) remote: Remote,
    checkpoint: u64,
}

impl Overlay {
    /// Takes a checkpoint of the sandbox that runs in it, and pauses its guest.
    pub fn pause(&self) -> Result<Paused> {
        let remote = self.remote()?;
        match remote.ask(&Order::Hold)? {
            Reply::Checkpoint(checkpoint) => {
                Ok(Paused { overlay: self.clone(), remote, checkpoint })
            }
            other => Err(other.unexpected()),
        }
    }

    /// Lets the sandbox that runs in it reach what these rules cover, until it ends. Its denials
    /// still hold.
    pub fn allow(&self, rules: &[String]) -> Result<()> {
        self.remote()?.ask(&Order::Allow(rules.to_vec())).map(drop)
    }

    /// Ends the sandbox that runs in it, whose commands get SIGTERM and two seconds. Returns once
    /// the overlay is free.
    pub fn stop(&self) -> Result<()> {
        match self.remote()?.ask(&Order::Stop) {
            // It may end before it answers.
            Ok(_) | Err(Error::Sandbox(_) | Error::System { .. }) => {}
            Err(error) => return Err(error),
        }
        while self.is_busy() {
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }
}

/// A file `committing/NAME` in the state folder marks an overlay that is only a commit's copy.
fn markers(state: &State) -> PathBuf {
    state.path().join("committing")
}

/// Removes the copies of commits that were killed. Those commits must have been settled.
pub(crate) fn remove_copies(state: &State) -> Result<()> {
    for name in state::names_in(&markers(state))? {
        if !state.overlay(&name).is_ok_and(|copy| copy.is_busy())
            && !crate::commits::is_pending(state)
        {
            state.remove_overlay(&name)?;
            _ = std::fs::remove_file(markers(state).join(name));
        }
    }
    Ok(())
}

impl Paused {
    /// The checkpoint that has the project as it is now, or 0 if nothing has changed.
    pub fn checkpoint(&self) -> u64 {
        self.checkpoint
    }

    /// As [`LockedOverlay::fork`].
    pub fn fork(&self, name: &str) -> Result<LockedOverlay> {
        self.overlay.copy_to(Some(name), review::fork)
    }

    /// As [`LockedOverlay::commit_with_report`]. The guest's files stay as they are, and what was
    /// committed no longer counts as changed.
    pub fn commit(
        &self,
        options: &CommitOptions,
        progress: impl FnMut(Progress),
    ) -> Result<Report> {
        let copy = self.overlay.copy_to(None, review::fork)?;
        let marker = markers(copy.state()).join(copy.name());
        state::make_private_folder(&markers(copy.state()))?;
        std::fs::write(&marker, "").at("write", &marker)?;
        let is_on_host = options.branch.is_none();
        let detached = is_on_host.then(|| self.remote.ask(&Order::Detach)).transpose();
        let outcome = detached.and_then(|_| copy.commit_with_report(options, progress));
        // The next command needs it to settle a commit that was cut off.
        if !crate::commits::is_pending(copy.state()) {
            copy.discard()?;
            _ = std::fs::remove_file(marker);
        }
        let report = outcome?;
        let files =
            report.committed.applied.iter().filter(|change| is_on_host && change.git_dir.is_none());
        let mut paths: Vec<_> =
            files.flat_map(|it| renamed_from(it).into_iter().chain([&*it.path])).collect();
        paths.sort();
        for batch in paths.chunks(BATCH) {
            self.remote
                .ask(&Order::Adopt(batch.iter().map(|path| as_bytes(path).to_vec()).collect()))?;
        }
        Ok(report)
    }
}
