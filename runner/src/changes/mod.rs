//! What an overlay changed, read without running anything that the guest wrote.

mod archive;
mod binary;
mod fold;
mod ignored;
mod patch;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub use review::GitCommit;
use review::{Change, ChangeKind, ChangeSet, Forecast, Guard};

pub use self::fold::Fold;
pub(crate) use self::ignored::Rules;
pub use self::patch::{LineKind, Style, Tally};
use crate::CommitOptions;
pub use crate::caches::is_disposable;
use crate::error::{Context, Result};
use crate::overlay::Overlay;

/// An overlay's changes at one moment.
pub struct Changes {
    project: PathBuf,
    /// Missing if no sandbox ever got as far as making the store.
    store: Option<review::Overlay>,
    set: ChangeSet,
    /// Those of a plain commit.
    options: review::CommitOptions,
    /// What git says of the project, once it has been asked.
    is_sha256: OnceLock<bool>,
    excludes: OnceLock<Option<Vec<u8>>>,
    tracked: OnceLock<Option<Vec<Vec<u8>>>>,
}

/// A change as a listing shows it.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    /// The change.
    pub change: &'a Change,
    /// Why a listing sums it up with others, if it does.
    pub fold: Option<Fold<'a>>,
}

/// What a commit looks out for on this host.
pub(crate) fn guard(overlay: &Overlay) -> Result<Guard> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let held = crate::policy::files_in_use(overlay.state())?;
    let is_users_project = overlay.is_anonymous() != Some(true);
    Ok(Guard { path_folders: std::env::split_paths(&path).collect(), held, is_users_project })
}

/// The path that a renamed file had.
pub fn renamed_from(change: &Change) -> Option<&Path> {
    match &change.kind {
        ChangeKind::Renamed { from } => Some(from),
        _ => None,
    }
}

impl Overlay {
    /// Compares the overlay with the host. It works while a sandbox runs.
    pub fn changes(&self) -> Result<Changes> {
        let mut changes = Changes::none(self.project().to_owned());
        if self.store().exists() {
            changes.options = CommitOptions::default().for_review(self)?;
            let store = review::Overlay::open(&self.store(), &self.view()?)?;
            let store = changes.store.insert(store.with_launcher(changes.options.launcher.clone()));
            changes.set = store.changes(&changes.options.guard)?;
        }
        Ok(changes)
    }
}

impl Overlay {
    /// What has changed in the project since `point`, which is as for [`Self::rewind`].
    pub fn changes_since(&self, point: &str) -> Result<Changes> {
        let mut history = self.open_history()?;
        let id = crate::history::find(&history, self.created(), point)?;
        let mut changes = Changes::none(self.project().to_owned());
        changes.options = CommitOptions::default().for_review(self)?;
        let store = review::Overlay::open(&self.store(), &self.view()?)?;
        let store = changes.store.insert(store.with_launcher(changes.options.launcher.clone()));
        changes.set = history.changes_since(store, id, &changes.options.guard)?.unwrap_or_default();
        Ok(changes)
    }
}

impl Changes {
    /// Those of a project that has no overlay.
    pub fn none(project: PathBuf) -> Changes {
        let (store, set, options, is_sha256, excludes, tracked) = Default::default();
        Changes { project, store, set, options, is_sha256, excludes, tracked }
    }

    /// Every change, sorted by path.
    pub fn all(&self) -> &[Change] {
        &self.set.changes
    }

    /// Whether the patch of `change` may hold what the sandbox cannot read, such as a credential that
    /// was redacted. Such a patch is for the user alone.
    pub fn reveals_hidden(&self, change: &Change) -> bool {
        change.git_dir.is_some() || self.store.as_ref().is_some_and(|it| it.reads_hidden(change))
    }

    /// Drops the changes whose text would show what the sandbox cannot read, for one who is not the user.
    pub fn without_hidden(mut self) -> Self {
        if let Some(store) = &self.store {
            self.set.changes.retain(|change| !store.reads_hidden(change));
        }
        self
    }

    /// Whether any change lies in the project.
    pub fn touch_project(&self) -> bool {
        self.set.changes.iter().any(|change| change.in_project)
    }

    /// The commits that the guest made, the oldest of each repository first. Of one repository's,
    /// the newest 1,000 are listed.
    pub fn git_commits(&self) -> &[GitCommit] {
        &self.set.commits
    }

    /// The message and the patch of one of them, as `git show` prints it. The guest wrote this text.
    pub fn show_commit(&self, commit: &GitCommit) -> Result<Vec<u8>> {
        Ok(self
            .store
            .as_ref()
            .map(|store| store.show_commit(commit))
            .transpose()?
            .unwrap_or_default())
    }

    /// What a plain commit would meet if it ran now.
    pub fn forecast(&self) -> Result<Forecast> {
        match &self.store {
            Some(store) if self.set.may_conflict => Ok(store.forecast(&self.options)?),
            Some(store) => Ok(store.forecast_without_conflicts(&self.options)),
            None => Ok(Forecast::default()),
        }
    }

    /// Writes a patch that `git apply` takes in the project: its changes, less git's own files
    /// and what git ignores.
    pub fn write_patch(&self, mut to: impl Write) -> Result<()> {
        for entry in self
            .entries()
            .iter()
            .filter(|entry| entry.fold.is_none() && self.suits_git(entry.change))
        {
            self.diff(entry.change, Style::Patch, &mut |kind, line| {
                kind.write(line, &mut to).to("write the patch")
            })?;
        }
        Ok(())
    }

    /// The changes worth a line: all but folders that came or went with their contents.
    pub fn entries(&self) -> Vec<Entry<'_>> {
        let listed = self.set.changes.iter().filter(|change| !change.implied);
        fold::classify(self, listed)
    }

    /// Whether `git apply` would touch the path. It refuses a whole patch over one in `.git`.
    pub fn suits_git(&self, change: &Change) -> bool {
        let suits = |path| !self.name(path).iter().any(|name| name.eq_ignore_ascii_case(".git"));
        change.git_dir.is_none() && suits(&change.path) && renamed_from(change).is_none_or(suits)
    }

    /// `path` as listings name it: relative if it lies in the project.
    pub fn name<'a>(&self, path: &'a Path) -> &'a Path {
        match path.strip_prefix(&self.project) {
            Ok(rest) if rest.as_os_str().is_empty() => Path::new("."),
            rest => rest.unwrap_or(path),
        }
    }

    /// A small file as the guest sees it.
    fn read_guest_file(&self, path: &Path, limit: u64) -> Option<Vec<u8>> {
        self.store.as_ref()?.read_file(path, limit).ok()?
    }
}
