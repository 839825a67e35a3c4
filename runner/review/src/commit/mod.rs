//! Applying an overlay's changes to the host, all or nothing.
//!
//! [`select`] decides what goes and settles conflicts, with nothing written. [`plan`] turns that
//! into renames, which [`log`] makes durable. [`stage`] builds the new files beside their places,
//! [`rebase`] builds the overlay that remains, and [`transaction`] swaps them in or takes them back.
//! Git's part is prepared first, and is put in place within the same transaction.

mod index;
mod log;
mod plan;
mod rebase;
mod replaced;
mod select;
mod stage;
mod swap;
mod transaction;

use std::path::{Path, PathBuf};

use self::log::{Phase, UndoLog};
use self::replaced::Replaced;
use self::select::{Selection, Selector};
use self::transaction::Transaction;
use super::compare::Comparison;
use super::git::found::Repositories;
use super::git::install::Installer;
use super::git::land::{self, Context, Landing};
use super::request::Request;
use super::upkeep::{self, real_path};
use super::{Change, CommitOptions, Conflict, Error, Hold, Launcher, Overlay, Remark, Result, git};
use vfs::bytes_path::as_path;
use vfs::store::journal;

/// How far a commit or an undo has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    /// The steps done.
    pub done: u64,
    /// The steps in all.
    pub total: u64,
}

/// What a commit did.
#[derive(Clone, Debug, Default)]
pub struct Committed {
    /// The changes that are now on the host.
    pub applied: Vec<Change>,
    /// The files in which they were merged with the host's edits.
    pub merged: Vec<PathBuf>,
    /// The changes that are still in the overlay.
    pub remaining: Vec<Change>,
}

/// What a commit did, in files and in git.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The files.
    pub committed: Committed,
    /// What happened in each repository.
    pub remarks: Vec<Remark>,
}

/// What a commit would meet.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Forecast {
    /// These would stop it.
    pub conflicts: Vec<Conflict>,
    /// What it would say of each repository.
    pub remarks: Vec<Remark>,
}

/// What [`recover`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recovery {
    /// Nothing had been cut off.
    Nothing,
    /// The host and the overlay are as before the commit, and the undo folder is gone.
    RolledBack,
    /// The commit now stands.
    Finished,
}

/// Counts steps for a caller's progress function.
struct Meter<'a> {
    progress: Progress,
    report: &'a mut dyn FnMut(Progress),
}

impl Meter<'_> {
    fn step(&mut self) {
        self.progress.done = self.progress.total.min(self.progress.done + 1);
        (self.report)(self.progress);
    }
}

/// All that a commit has decided before it writes.
struct Decision {
    comparison: Comparison,
    changes: Vec<Change>,
    selection: Selection,
    landing: Landing,
}

impl Overlay {
    /// Without an `installer` it only rehearses.
    fn decide(
        &self,
        options: &CommitOptions,
        installer: Option<&mut Installer>,
    ) -> Result<Decision> {
        let request = Request::new(self, options);
        let survey = |differences: &[_]| {
            let repositories = Repositories::of(self, differences, options.branch.is_some());
            (self.describe(differences, &repositories, &request.inspector), repositories)
        };
        let mut comparison = self.compare(None)?;
        let (mut changes, mut repositories) = survey(&comparison.differences);
        let asked = Selector::new(self, &comparison.differences, &changes, &request);
        let context = Context {
            overlay: self,
            differences: &comparison.differences,
            request: &request,
            is_asked: &|index| asked.is_asked(index),
            is_gits: &|index| repositories.owner(index).is_some(),
            is_rehearsal: installer.is_none(),
        };
        let mut landing = land::prepare(context, &repositories, installer)?;
        if !landing.followed.is_empty() {
            landing.merge_followed(&mut comparison.differences);
            (changes, repositories) = survey(&comparison.differences);
        }
        let selector = Selector::new(self, &comparison.differences, &changes, &request);
        let selection = selector.finish(&comparison, &repositories, &landing, &request)?;
        Ok(Decision { comparison, changes, selection, landing })
    }

    /// Says what a commit would meet, and writes nothing. It works while a sandbox runs.
    pub fn forecast(&self, options: &CommitOptions) -> Result<Forecast> {
        let Decision { selection, landing, .. } = self.decide(options, None)?;
        Ok(Forecast { conflicts: selection.conflicts, remarks: landing.remarks })
    }

    /// The same at no cost, where [`ChangeSet::may_conflict`](crate::ChangeSet) is not set.
    pub fn forecast_without_conflicts(&self, options: &CommitOptions) -> Forecast {
        let remarks = git::note_switch(&self.view, options).into_iter().collect();
        Forecast { conflicts: Vec::new(), remarks }
    }
}

impl Decision {
    fn report(&mut self) -> Report {
        let Decision { comparison, changes, selection, landing } = self;
        let (applied, mut remaining): (Vec<_>, Vec<_>) =
            changes.drain(..).partition(|change| selection.applies(change.difference));
        remaining.retain(|change| selection.leaves(change.difference));
        for config in remaining.iter_mut().filter(|it| landing.held_configs.contains(&it.path)) {
            config.hold.get_or_insert(Hold::GitCommandSetting);
        }
        let mut merged: Vec<PathBuf> = (selection.merged.keys())
            .map(|&index| as_path(&comparison.differences[index].path).to_owned())
            .collect();
        merged.sort();
        let committed = Committed { applied, merged, remaining };
        Report { committed, remarks: std::mem::take(&mut landing.remarks) }
    }
}

/// Commits changes of the overlay in `store`, which afterwards holds only what remains.
///
/// `undo` is a new folder on the store's filesystem. It receives the undo log, the host's old
/// files and the overlay as it was; it is not created if nothing is applied. If this fails the
/// host is as before, or else [`recover`] will make it so.
pub fn commit(
    store: &Path,
    view: &vfs::View,
    undo: &Path,
    options: &CommitOptions,
    progress: &mut dyn FnMut(Progress),
) -> Result<Report> {
    let overlay = Overlay::open(store, view)?.with_launcher(options.launcher.clone());
    let mut installer = Installer::new(undo, false);
    let mut begun = None;
    let outcome = (|| {
        let mut decision = overlay.decide(options, Some(&mut installer))?;
        let report = decision.report();
        let Decision { comparison, selection, landing, .. } = &decision;
        if !selection.conflicts.is_empty() {
            return Err(Error::Conflicts(selection.conflicts.clone()));
        }
        comparison.warn_of_stranded_files(|index| selection.takes(index));
        if report.committed.applied.is_empty() && !landing.has_edits() {
            return Ok((report, Ok(())));
        }
        let (plan, builds) = plan::plan(&overlay, &real_path(store)?, comparison, selection)?;
        let total = (builds.len() + plan.steps.len()) as u64;
        let mut meter = Meter { progress: Progress { done: 0, total }, report: progress };
        let transaction = begun.insert(Transaction::new(UndoLog::create(undo, plan)?));
        let applied = (|| {
            let (differences, rest) = (&comparison.differences, transaction.log.remaining_store());
            let journal = rebase::write(&overlay, differences, selection, landing, &rest)?;
            git::undo::write_record(undo, &landing.crossed)?;
            transaction.unlock_folders()?;
            let placed = stage::stage(&overlay, builds, transaction.log.plan.is_small, &mut meter)?;
            installer.stage(&landing.installations)?;
            let replaced = Replaced::of(&overlay, differences, selection);
            transaction.apply(placed, replaced, journal, &mut installer, &mut meter)
        })();
        Ok((report, applied))
    })();
    // Git's part comes last and goes first: a new repository lies in a new folder.
    installer.finish(begun.as_ref().is_some_and(Transaction::stands))?;
    let (report, applied) = outcome?;
    match (begun, applied) {
        (None, _) => {}
        (Some(mut transaction), Ok(())) => transaction.finish()?,
        (Some(mut transaction), Err(error)) => {
            if transaction.settle()? == Recovery::RolledBack {
                return Err(error);
            }
        }
    }
    Ok(report)
}

/// Finishes or rolls back a commit or an undo that was cut off. It is cheap if none was.
pub fn recover(undo: &Path) -> Result<Recovery> {
    let phase = UndoLog::phase_in(undo);
    git::install::recover(undo, phase.is_some_and(Phase::stands))?;
    match phase {
        Some(Phase::Done) => Ok(Recovery::Nothing),
        Some(phase) => Transaction::new(UndoLog::open(undo, phase)?).settle(),
        None if undo.symlink_metadata().is_err() => Ok(Recovery::Nothing),
        // The log is written before anything else, and removed when all is back in place.
        None => upkeep::remove(undo).map(|()| Recovery::RolledBack),
    }
}

/// Reverts a commit on the host, puts the overlay as it was before at `store`, and removes the
/// folder `undo`. Returns the files and folders that were swapped back.
pub fn undo(
    undo: &Path,
    store: &Path,
    launcher: Option<&dyn Launcher>,
    progress: &mut dyn FnMut(Progress),
) -> Result<Vec<PathBuf>> {
    recover(undo)?;
    let phase = UndoLog::phase_in(undo).ok_or(Error::NothingToUndo)?;
    let mut transaction = Transaction::new(UndoLog::open(undo, phase)?);
    let (log, store) = (&transaction.log, real_path(store)?);
    if store.exists() {
        let journal = std::fs::read(journal::path_in(&store)).unwrap_or_default();
        if log.remaining_journal != Some(crc32fast::hash(&journal)) {
            return Err(Error::StoreInUse(store));
        }
    }
    transaction.check_saved_files()?;
    let steps = log.plan.steps.iter().map(|step| &step.path);
    let folders = log.plan.folders.iter().filter(|each| each.before != each.after).map(|f| &f.path);
    let mut paths: Vec<PathBuf> =
        steps.chain(folders).map(|path| as_path(path).to_owned()).collect();
    let total = log.plan.steps.len() as u64;
    let mut meter = Meter { progress: Progress { done: 0, total }, report: progress };

    let mut installer = Installer::new(undo, true);
    let begun = (|| {
        let mut reversal = git::undo::prepare(undo, launcher, &mut installer)?;
        let mut edited = transaction.edited_since()?;
        edited.retain(|path| !reversal.removed.iter().any(|folder| path.starts_with(folder)));
        edited.append(&mut reversal.edited);
        if !edited.is_empty() {
            return Err(Error::EditedSince(edited));
        }
        paths.append(&mut reversal.restored);
        installer.stage(&reversal.installations)?;
        transaction.revert(&store, &mut installer)
    })();
    installer.finish(!transaction.stands())?;
    match begun.and_then(|()| transaction.roll_back(&mut meter)) {
        Err(error) if transaction.settle()? == Recovery::Finished => Err(error),
        _ => Ok(paths),
    }
}
