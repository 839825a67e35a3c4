//! Commit and undo, and the records that let the next command finish one that was cut off.
//!
//! vfs does the work on the host. This keeps its undo folders in the state folder:
//!
//! ```text
//! commits/lock                     one commit or undo runs at a time
//! commits/pending                  a link to the record whose work has begun and not ended
//! commits/TIME-NAME/overlay.json   the overlay that was committed
//! commits/TIME-NAME/undo/          vfs's undo log and the host's earlier files
//! ```
//!
//! Lock order: an overlay, then `commits/lock`. Undo and recovery take an overlay second, and
//! so wait for it only briefly.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use review::{Committed, Progress, Recovery};

use crate::error::{Context, Error, Result};
use crate::lock::Lock;
use crate::overlay::{Claim, LockedOverlay, Metadata};
use crate::state::{self, State};

/// How many of a project's commits can be undone.
const KEPT_PER_PROJECT: usize = 5;

/// What a commit takes.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CommitOptions {
    /// Only the changes at and below these absolute paths; if empty, the project's.
    pub paths: Vec<PathBuf>,
    /// Also what lies outside the project, and what the host would later run unasked.
    pub all: bool,
    /// Where the host's file changed meanwhile, take the overlay's side.
    pub force: bool,
}

/// A commit that was reverted.
#[derive(Debug)]
#[non_exhaustive]
pub struct Undone {
    /// The overlay that holds the changes again.
    pub overlay: LockedOverlay,
    /// The host's paths that were restored.
    pub paths: Vec<PathBuf>,
}

/// One commit's folder.
struct Record {
    folder: PathBuf,
    time: SystemTime,
    overlay: String,
}

impl Record {
    fn named(state: &State, name: &str) -> Option<Record> {
        let (nanos, overlay) = name.split_once('-')?;
        let time = UNIX_EPOCH + Duration::from_nanos(nanos.parse().ok()?);
        Some(Record { folder: folder(state).join(name), time, overlay: overlay.to_owned() })
    }

    /// All records, the newest first.
    fn all(state: &State) -> Result<Vec<Record>> {
        let names = state::names_in(&folder(state))?;
        Ok(names.iter().rev().filter_map(|name| Record::named(state, name)).collect())
    }

    /// The records of one project, the newest first.
    fn of_project(state: &State, project: &Path) -> Result<Vec<(Record, Metadata)>> {
        let with_metadata = |record: Record| Some((Metadata::read(&record.folder).ok()??, record));
        Ok((Record::all(state)?.into_iter().filter_map(with_metadata))
            .filter(|(metadata, record)| metadata.project.0 == project && record.undo().exists())
            .map(|(metadata, record)| (record, metadata))
            .collect())
    }

    fn create(overlay: &LockedOverlay) -> Result<Record> {
        // Later than every other, even if the clock was set back.
        let newest = Record::all(overlay.state())?.first().map_or(UNIX_EPOCH, |record| record.time);
        let time = SystemTime::now().max(newest + Duration::from_nanos(1));
        let nanos = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        let folder = folder(overlay.state()).join(format!("{nanos:020}-{}", overlay.name()));
        state::make_private_folder(&folder)?;
        overlay.metadata().write(&folder)?;
        Ok(Record { folder, time, overlay: overlay.name().to_owned() })
    }

    fn undo(&self) -> PathBuf {
        self.folder.join("undo")
    }

    fn remove(&self) -> Result<()> {
        Metadata::remove(&self.folder)?;
        Ok(review::remove(&self.folder)?)
    }
}

fn folder(state: &State) -> PathBuf {
    state.path().join("commits")
}

/// The right to change the host.
struct Turn<'a> {
    state: &'a State,
    _lock: Lock,
}

impl<'a> Turn<'a> {
    /// Waits for other commits, and settles one that was cut off. `held` names the overlay
    /// whose lock the caller has.
    fn take(state: &'a State, held: Option<&str>) -> Result<Turn<'a>> {
        state::make_private_folder(&folder(state))?;
        let lock = folder(state).join("lock");
        let turn = Turn { state, _lock: Lock::take(&lock).at("lock", &lock)? };
        turn.recover(held)?;
        Ok(turn)
    }

    fn marker(&self) -> PathBuf {
        folder(self.state).join("pending")
    }

    /// Runs `work` so that, if this process dies in it, the next one settles the record.
    fn run<T>(
        &self,
        record: &Record,
        work: impl FnOnce() -> Result<T, review::Error>,
    ) -> Result<T> {
        let (marker, folder) = (self.marker(), folder(self.state));
        std::os::unix::fs::symlink(record.folder.file_name().unwrap_or_default(), &marker)
            .and_then(|()| File::open(&folder)?.sync_all())
            .at("write", &marker)?;
        let outcome = work();
        match self.settle(record) {
            Err(error) if outcome.is_err() => tracing::warn!("{error}"),
            settled => drop(settled?),
        }
        Ok(outcome?)
    }

    fn settle(&self, record: &Record) -> Result<Recovery> {
        let recovery = if record.undo().exists() {
            review::recover(&record.undo())?
        } else {
            Recovery::Nothing
        };
        if record.folder.exists() && !record.undo().exists() {
            record.remove()?;
        }
        std::fs::remove_file(self.marker()).at("remove", self.marker())?;
        Ok(recovery)
    }

    fn recover(&self, held: Option<&str>) -> Result<Option<String>> {
        let Ok(name) = self.marker().read_link() else { return Ok(None) };
        let record = name.to_str().and_then(|name| Record::named(self.state, name));
        let record = record.ok_or_else(|| Error::Damaged {
            path: self.marker(),
            problem: "it names no commit".to_owned(),
        })?;
        let overlay =
            self.state.overlay(&record.overlay).ok().filter(|_| held != Some(&record.overlay));
        let _overlay = overlay.map(|overlay| overlay.lock()).transpose()?;
        let outcome = match self.settle(&record)? {
            Recovery::Nothing => return Ok(None),
            Recovery::Finished => "finished",
            Recovery::RolledBack => "rolled back",
        };
        Ok(Some(format!("{outcome} the interrupted commit of overlay {}", record.overlay)))
    }
}

/// Settles a commit or undo that was cut off, and says what it did.
pub(crate) fn recover(state: &State) -> Result<Option<String>> {
    if !folder(state).join("pending").is_symlink() {
        return Ok(None);
    }
    let path = folder(state).join("lock");
    match Lock::try_take(&path).at("lock", &path)? {
        Some(lock) => Turn { state, _lock: lock }.recover(None),
        None => Ok(None),
    }
}

/// Forgets how to undo the commits made before `time`, and returns their number.
pub(crate) fn forget_before(state: &State, time: SystemTime) -> Result<usize> {
    let _turn = Turn::take(state, None)?;
    let mut records = Record::all(state)?;
    records.retain(|record| record.time <= time);
    records.iter().try_for_each(Record::remove)?;
    Ok(records.len())
}

impl LockedOverlay {
    /// Applies changes to the host: all that are chosen, or after an error none. What is not
    /// applied stays in the overlay.
    pub fn commit(
        &self,
        options: &CommitOptions,
        mut progress: impl FnMut(Progress),
    ) -> Result<Committed> {
        let turn = Turn::take(self.state(), Some(self.name()))?;
        if !self.store().exists() {
            return Ok(Committed {
                applied: Vec::new(),
                merged: Vec::new(),
                remaining: Vec::new(),
            });
        }
        let CommitOptions { paths, all, force } = options.clone();
        let options = review::CommitOptions {
            paths,
            all,
            force,
            guard: crate::changes::guard(self.state())?,
        };
        self.check_project(force)?;
        let view = self.view()?;
        let record = Record::create(self)?;
        let committed = turn.run(&record, || {
            review::commit(&self.store(), &view, &record.undo(), &options, &mut progress)
        })?;
        for (old, _) in
            Record::of_project(self.state(), self.project())?.iter().skip(KEPT_PER_PROJECT)
        {
            old.remove().unwrap_or_else(|error| tracing::warn!("{error}"));
        }
        Ok(committed)
    }
}

impl State {
    /// Reverts the last commit to `project`, and returns its changes to an overlay. It refuses
    /// to overwrite later edits.
    pub fn undo(&self, project: &Path, mut progress: impl FnMut(Progress)) -> Result<Undone> {
        let turn = Turn::take(self, None)?;
        let last = Record::of_project(self, project)?.into_iter().next();
        let (record, metadata) = last.ok_or(Error::Review(review::Error::NothingToUndo))?;
        let mut undo_into = |overlay: &LockedOverlay| {
            turn.run(&record, || review::undo(&record.undo(), &overlay.store(), &mut progress))
        };

        // The overlay's name may have been used again since; the changes then get a new one.
        let claim = Claim::try_take(self, &record.overlay)?;
        let is_free = claim.is_some_and(|claim| !claim.has_overlay());
        let same = self.overlay(&record.overlay).ok().filter(|o| o.created() == metadata.created);
        if let Some(overlay) = same.and_then(|overlay| overlay.lock().ok()) {
            match undo_into(&overlay) {
                Err(Error::Review(review::Error::StoreInUse(_))) => {}
                paths => return Ok(Undone { paths: paths?, overlay }),
            }
        }
        let overlay = LockedOverlay::create(self, is_free.then_some(&record.overlay), metadata)?;
        match undo_into(&overlay) {
            Ok(paths) => Ok(Undone { overlay, paths }),
            Err(error) if overlay.store().exists() => Err(error),
            Err(error) => overlay.discard().and(Err(error)),
        }
    }
}
