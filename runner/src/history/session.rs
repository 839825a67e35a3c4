//! What is done with a history while its guest stands still.

use std::path::PathBuf;

use review::history::{Guest, History, When};
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::text::shell_quote;

/// How the label of the checkpoint after a rewind starts.
pub(super) const REWIND: &str = "usrun rewind";

/// What a rewind did.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rewound {
    /// The checkpoint that it went to, or 0 for the start.
    pub to: u64,
    /// The checkpoint that has the project as it was before.
    pub from: u64,
    /// How many files it changed, apart from git's own.
    pub files: usize,
}

pub(crate) struct Session<'a> {
    /// When the overlay was made.
    pub(crate) created: std::time::SystemTime,
    pub(crate) history: &'a mut History,
    pub(crate) guest: &'a mut dyn Guest,
    /// Takes those that have ended since the last checkpoint.
    pub(crate) commands: &'a mut dyn FnMut() -> Vec<String>,
}

impl Session<'_> {
    /// Returns the id of the last checkpoint, which may be an earlier one.
    pub(crate) fn checkpoint(&mut self, when: When, name: Option<String>) -> Result<u64> {
        self.history.checkpoint(self.guest, when, name, &mut self.commands)?;
        Ok(self.history.last_id())
    }

    pub(crate) fn rewind(&mut self, point: &str, paths: &[PathBuf]) -> Result<Rewound> {
        let to = super::find(self.history, self.created, point)?;
        // Thinning must not take the checkpoint that is wanted.
        self.history.pinned = vec![to];
        let from = self.checkpoint(When::Changed, None)?;
        self.history.pinned.push(from);
        let files = self.history.rewind(self.guest, to, paths)?.unwrap_or(0);
        let own = || vec![format!("{REWIND} --to {}", shell_quote(point))];
        self.history.checkpoint(self.guest, When::Changed, None, own)?;
        self.history.pinned = vec![from];
        Ok(Rewound { to, from, files })
    }
}
