//! Applying an overlay's changes to the host, all or nothing.
//!
//! [`select`] decides what goes and settles conflicts, with nothing written. [`plan`] turns that
//! into renames, which [`log`] makes durable. [`stage`] builds the new files beside their places,
//! [`rebase`] builds the overlay that remains, and [`transaction`] swaps them in or takes them back.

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
use self::transaction::Transaction;
use super::upkeep::{self, real_path};
use super::{Change, Error, Guard, Overlay, Result};
use vfs::bytes_path::as_path;
use vfs::store::journal;

/// What to commit.
#[derive(Clone, Debug, Default)]
pub struct CommitOptions {
    /// Absolute paths at or below which changes are taken. With none, the project's are.
    pub paths: Vec<PathBuf>,
    /// Take what is held back too.
    pub all: bool,
    /// In a conflict, take the overlay's side.
    pub force: bool,
    /// What the guard needs to know.
    pub guard: Guard,
}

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
) -> Result<Committed> {
    let overlay = Overlay::open(store, view)?;
    let comparison = overlay.compare(None)?;
    let changes = overlay.describe(&comparison.differences, &options.guard);
    let selection = select::select(&overlay, &comparison, &changes, options)?;
    comparison.warn_of_stranded_files(|index| selection.takes(index));
    let (applied, mut remaining): (Vec<_>, Vec<_>) =
        changes.into_iter().partition(|change| selection.takes(change.difference));
    remaining.retain(|change| selection.leaves(change.difference));
    let mut merged: Vec<PathBuf> = (selection.merged.keys())
        .map(|&index| as_path(&comparison.differences[index].path).to_owned())
        .collect();
    merged.sort();
    if applied.is_empty() {
        return Ok(Committed { applied, merged, remaining });
    }

    let (plan, builds) = plan::plan(&overlay, &real_path(store)?, &comparison, &selection)?;
    let total = (builds.len() + plan.steps.len()) as u64;
    let mut meter = Meter { progress: Progress { done: 0, total }, report: progress };
    let mut transaction = Transaction::new(UndoLog::create(undo, plan)?);
    let outcome = (|| {
        let rest = transaction.log.remaining_store();
        let journal = rebase::write(&overlay, &comparison.differences, &selection, &rest)?;
        transaction.unlock_folders()?;
        let is_small = transaction.log.plan.is_small;
        let placed = stage::stage(&overlay, builds, is_small, &mut meter)?;
        let replaced = Replaced::of(&overlay, &comparison.differences, &selection);
        transaction.apply(placed, replaced, journal, &mut meter)
    })();
    match outcome {
        Ok(()) => transaction.finish()?,
        Err(error) if transaction.settle()? == Recovery::RolledBack => return Err(error),
        Err(_) => {}
    }
    Ok(Committed { applied, merged, remaining })
}

/// Finishes or rolls back a commit or an undo that was cut off. It is cheap if none was.
pub fn recover(undo: &Path) -> Result<Recovery> {
    match UndoLog::phase_in(undo) {
        Some(Phase::Done) => Ok(Recovery::Nothing),
        Some(phase) => Transaction::new(UndoLog::open(undo, phase)?).settle(),
        None if undo.symlink_metadata().is_err() => Ok(Recovery::Nothing),
        // The log is written before anything else, and removed when all is back in place.
        None => upkeep::remove(undo).map(|()| Recovery::RolledBack),
    }
}

/// Reverts a commit on the host, puts the overlay as it was before at `store`, and removes the
/// folder `undo`. Returns the files and folders that were swapped back.
pub fn undo(undo: &Path, store: &Path, progress: &mut dyn FnMut(Progress)) -> Result<Vec<PathBuf>> {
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
    let edited = transaction.edited_since()?;
    if !edited.is_empty() {
        return Err(Error::EditedSince(edited));
    }
    let steps = log.plan.steps.iter().map(|step| &step.path);
    let folders = log.plan.folders.iter().filter(|each| each.before != each.after).map(|f| &f.path);
    let paths: Vec<PathBuf> = steps.chain(folders).map(|path| as_path(path).to_owned()).collect();
    let total = log.plan.steps.len() as u64;
    let mut meter = Meter { progress: Progress { done: 0, total }, report: progress };
    match transaction.revert(&store, &mut meter) {
        Err(error) if transaction.settle()? == Recovery::Finished => Err(error),
        _ => Ok(paths),
    }
}
