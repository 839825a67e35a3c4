//! Comparing an overlay with the host, committing it, and taking a commit back.
//!
//! This is the only code that writes to the host. It treats
//! the store as untrusted input, runs nothing of a guest's, and follows no symlink.
//!
//! [`Overlay`] and [`Persister`] may be used while a sandbox runs. The free functions need it
//! stopped, and the caller must keep other commands away from the store meanwhile.

mod browse;
mod change;
mod commit;
mod compare;
mod files;
mod git;
mod guard;
mod guest_file;
mod hidden;
pub mod history;
mod isolation;
mod moved;
mod moving;
mod persist;
pub mod repository;
mod request;
mod sparse;
mod upkeep;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustc_hash::FxHashMap;

pub use self::browse::Seen;
pub use self::change::{Change, ChangeKind, ChangeSet, Conflict, ConflictReason, Version};
pub use self::commit::{Committed, Forecast, Progress, Recovery, Report, commit, recover, undo};
pub use self::git::inspect::GitCommit;
pub use self::git::sandbox::{Launcher, Sandbox};
pub use self::git::{Remark, RemarkKind, frozen_group};
pub use self::guard::{Guard, Hold, Mark};
pub use self::isolation::{isolate, isolated_folders};
pub use self::persist::{Persister, Screen, Screening};
pub use self::request::CommitOptions;
pub use self::sparse::hole_bytes;
pub use self::upkeep::{compact, fork, remove, salvage, size};

use self::compare::Comparison;
use self::git::found::Repositories;
use self::guard::Inspector;
use vfs::bytes_path::as_bytes;
use vfs::lower::Lower;
use vfs::store::contents::Contents;
use vfs::store::record::{Number, Own};
use vfs::store::snapshot::Snapshot;
use vfs::store::{Context, StoreError, journal};
use vfs::{Time, View, host};

/// A review or a commit could not be done.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The overlay or the undo log cannot be used.
    #[error(transparent)]
    Store(StoreError),
    /// A host call failed.
    #[error("cannot {action} {path:?}: {source}")]
    Io {
        /// What was being done, as a verb.
        action: &'static str,
        /// The file that it was being done to.
        path: PathBuf,
        /// The cause.
        source: std::io::Error,
    },
    /// The host changed too. Nothing was written.
    #[error("nothing was committed, because the host has changed too: {}", list(.0))]
    Conflicts(Vec<Conflict>),
    /// A path that was named has no change.
    #[error("the overlay has no change at or below {0:?}")]
    NoSuchChange(PathBuf),
    /// The undo folder holds no finished commit.
    #[error("there is no commit to undo")]
    NothingToUndo,
    /// An undo would overwrite these later edits. Nothing was written.
    #[error("nothing was undone, because these have changed since the commit: {0:?}")]
    EditedSince(Vec<PathBuf>),
    /// An undo would replace a store that holds later work. Nothing was written.
    #[error("the overlay in {0:?} has been used since the commit")]
    StoreInUse(PathBuf),
}

fn list(conflicts: &[Conflict]) -> String {
    let items = conflicts.iter().map(|each| format!("{:?} ({})", each.path, each.reason));
    items.collect::<Vec<_>>().join(", ")
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Error {
        match error {
            StoreError::Io { action, path, source } => Error::Io { action, path, source },
            other => Error::Store(other),
        }
    }
}

type Result<T> = std::result::Result<T, Error>;

/// The view that the journal in `store` names. The sentry wrote it, so it may only hide more.
pub fn claimed_view(store: &Path) -> Result<Option<View>> {
    Ok(Snapshot::salvage(store)?.view)
}

/// An overlay as it was when it was opened.
pub struct Overlay {
    view: View,
    snapshot: Snapshot,
    contents: Contents,
    lower: Lower,
    /// The changed host files that have several names, by inode number and time of birth.
    linked: FxHashMap<(u64, Option<Time>), Number>,
    committed_names: isolation::CommittedNames,
    /// Whether a file that the guest wrote back to its first text still counts as the guest's.
    counts_reverts: bool,
    launcher: Option<Arc<dyn Launcher>>,
}

impl Overlay {
    /// Reads the overlay in the folder `store`. `view` is the runner's own record of what the
    /// guest was given: the journal's is never believed.
    pub fn open(store: &Path, view: &View) -> Result<Overlay> {
        let contents = Contents::open(store)?;
        let snapshot = Snapshot::read(store, &contents)?;
        if snapshot.view.is_none() {
            return Err(StoreError::Damaged { path: journal::path_in(store) }.into());
        }
        Overlay::of(view.clone(), snapshot, contents)
    }

    fn of(view: View, snapshot: Snapshot, contents: Contents) -> Result<Overlay> {
        let status = host::stat(contents.folder()).context("inspect", &contents.path)?;
        let lower = Lower::new(&view, &status).map_err(StoreError::from)?.with_real_owners();
        let linked = (snapshot.nodes.iter().filter(|(_, node)| node.owns(Own::LINKS)))
            .map(|(&number, node)| ((node.attributes.stat.ino, node.attributes.stat.btime), number))
            .collect();
        let committed_names = isolation::committed_names(&snapshot);
        Ok(Overlay {
            view,
            snapshot,
            contents,
            lower,
            linked,
            committed_names,
            counts_reverts: false,
            launcher: None,
        })
    }

    /// Lets it run git. Without that, what the guest did in a repository is only listed as files,
    /// and a commit leaves it in the overlay.
    pub fn with_launcher(self, launcher: Option<Arc<dyn Launcher>>) -> Overlay {
        Overlay { launcher, ..self }
    }

    /// The view of the overlay's latest run.
    pub fn view(&self) -> &View {
        &self.view
    }

    /// The project's git folder, if that lies outside it and the guest was given it.
    fn outside_git_folder(&self) -> Option<PathBuf> {
        let project = &self.view.project;
        let own = repository::git_folder(project)?.canonicalize().ok()?;
        let is_given = !own.starts_with(project) && self.view.is_visible(own.join("HEAD"));
        is_given.then(|| repository::outside_repository(&self.view))?
    }

    /// What a commit would change on the host as it is now.
    pub fn changes(&self, guard: &Guard) -> Result<ChangeSet> {
        let Comparison { differences, lost, .. } = self.compare(None)?;
        let repositories = Repositories::of(self, &differences, false);
        let mut all = ChangeSet {
            changes: self.describe(&differences, &repositories, &Inspector::new(self, guard)),
            may_conflict: !lost.is_empty() || differences.iter().any(|it| it.conflict.is_some()),
            ..ChangeSet::default()
        };
        self.inspect_git(&differences, &repositories, &mut all);
        Ok(all)
    }

    /// The content before a change, if that is a regular file's. If the host's file has been
    /// edited since, this is the text that the guest started from, where it was saved.
    pub fn open_old(&self, change: &Change) -> Result<Option<File>> {
        change.old_data.as_ref().map(|data| self.open_data(data)).transpose()
    }

    /// The content after a change, if that is a regular file's.
    pub fn open_new(&self, change: &Change) -> Result<Option<File>> {
        change.new_data.as_ref().map(|data| self.open_data(data)).transpose()
    }

    /// The regular file that the guest sees at `path`, unless it is longer than `limit` or
    /// behind a symlink.
    pub fn read_file(&self, path: &Path, limit: u64) -> Result<Option<Vec<u8>>> {
        match self.guest_file_at(as_bytes(path))?.and_then(|file| file.data) {
            Some(data) => self.read_data(&data, limit),
            None => Ok(None),
        }
    }
}
