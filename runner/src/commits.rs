//! Commit and undo, and the records that let the next command finish one that was cut off.
//!
//! The review crate does the work on the host. This keeps its undo folders in the state folder:
//!
//! ```text
//! commits/lock                     one commit or undo runs at a time
//! commits/pending                  a link to the record whose work has begun and not ended
//! commits/unsettled/TIME-NAME      a record that could not be settled, which blocks its project
//! commits/TIME-NAME/overlay.json   the overlay that was committed
//! commits/TIME-NAME/undo/          the undo log and the host's earlier files
//! commits/TIME-NAME/undo.git       git's locks and temporary files, while they exist
//! ```
//!
//! Lock order: an overlay, `commits/lock`, and then the project. Undo and recovery take an
//! overlay later, and so wait for it only briefly.

mod project_lock;

use std::fs::File;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use review::{Committed, Progress, Recovery, RemarkKind, Report};

use self::project_lock::ProjectLock;
use crate::error::{Context, Error, Result};
use crate::lock::Lock;
use crate::overlay::{Claim, LockedOverlay, Metadata, Overlay};
use crate::state::{self, State};
use crate::text;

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
    /// Put the guest's commits, and what it left uncommitted as one more, on a new branch of this
    /// name. The user's files, index and HEAD stay as they are, so nothing conflicts.
    pub branch: Option<String>,
}

impl CommitOptions {
    pub(crate) fn for_review(&self, overlay: &Overlay) -> Result<review::CommitOptions> {
        let CommitOptions { paths, all, force, branch } = self.clone();
        let started_on = overlay.metadata().branch.clone().map(|name| name.0.into_vec());
        let (guard, launcher) = (crate::changes::guard(overlay)?, Some(overlay.git_launcher()));
        Ok(review::CommitOptions { paths, all, force, branch, started_on, guard, launcher })
    }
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

    fn name(&self) -> String {
        text::display(self.folder.file_name().unwrap_or_default())
    }

    fn undo(&self) -> PathBuf {
        self.folder.join("undo")
    }

    /// The project that it changed, unless all that records it is lost.
    fn project(&self, state: &State) -> Option<PathBuf> {
        match Metadata::read(&self.folder) {
            Ok(Some(metadata)) => Some(metadata.project.0.into()),
            _ => Some(state.overlay(&self.overlay).ok()?.project().to_owned()),
        }
    }

    fn remove(&self) -> Result<()> {
        Metadata::remove(&self.folder)?;
        Ok(review::remove(&self.folder)?)
    }
}

pub(crate) fn folder(state: &State) -> PathBuf {
    state.path().join("commits")
}

fn unsettled_folder(state: &State) -> PathBuf {
    folder(state).join("unsettled")
}

/// A commit or an undo that was cut off, and that could be neither finished nor rolled back.
struct Unsettled {
    record: Record,
    cause: Error,
    /// Whether this was the first attempt.
    is_new: bool,
}

impl Unsettled {
    fn into_error(self, state: &State) -> Error {
        Error::Unsettled {
            project: self.record.project(state).unwrap_or_default(),
            overlay: self.record.overlay,
            folder: self.record.folder,
            cause: Box::new(self.cause),
        }
    }
}

/// Held while a commit or an undo changes the host.
struct CommitLock<'a> {
    state: &'a State,
    _lock: Lock,
    _project: Option<ProjectLock>,
}

impl<'a> CommitLock<'a> {
    /// Waits for the state folder's other commits.
    fn wait(state: &'a State) -> Result<CommitLock<'a>> {
        crate::reserve::release(state.path());
        state::make_private_folder(&folder(state))?;
        let lock = folder(state).join("lock");
        Ok(CommitLock { state, _lock: Lock::take(&lock).at("lock", &lock)?, _project: None })
    }

    /// Waits for other commits to `project`, and settles those that were cut off. `held` names
    /// the overlay whose lock the caller has.
    fn take(state: &'a State, project: &Path, held: Option<&str>) -> Result<CommitLock<'a>> {
        let commit_lock = CommitLock::wait(state)?;
        let is_in_the_way = |it: &Unsettled| it.record.project(state).as_deref() == Some(project);
        match commit_lock.recover(held)?.1.into_iter().find(is_in_the_way) {
            Some(unsettled) => Err(unsettled.into_error(state)),
            None => Ok(CommitLock { _project: Some(ProjectLock::take(project)), ..commit_lock }),
        }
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
        match self.settle(record, &marker) {
            Err(error) if outcome.is_err() => tracing::warn!("{error}"),
            settled => drop(settled?),
        }
        Ok(outcome?)
    }

    fn settle(&self, record: &Record, marker: &Path) -> Result<Recovery> {
        let recovery = review::recover(&record.undo())?;
        if record.folder.exists() && !record.undo().exists() {
            record.remove()?;
        }
        std::fs::remove_file(marker).at("remove", marker)?;
        Ok(recovery)
    }

    /// Settles each record that was cut off. Returns a line for each that it settled, and the rest.
    fn recover(&self, held: Option<&str>) -> Result<(Vec<String>, Vec<Unsettled>)> {
        let (mut lines, mut failures) = (Vec::new(), Vec::new());
        let aside = unsettled_folder(self.state);
        let earlier = state::names_in(&aside)?.into_iter().map(|name| aside.join(name));
        for marker in earlier.chain([self.marker()]) {
            let Ok(name) = marker.read_link() else { continue };
            let Some(record) = name.to_str().and_then(|name| Record::named(self.state, name))
            else {
                tracing::warn!("removing {}, which names no commit", text::display(&marker));
                std::fs::remove_file(&marker).at("remove", &marker)?;
                continue;
            };
            let line =
                |outcome| format!("{outcome} the interrupted commit of overlay {}", record.overlay);
            match self.recover_one(&record, &marker, held) {
                Ok(Recovery::Nothing) => {}
                Ok(Recovery::Finished) => lines.push(line("finished")),
                Ok(Recovery::RolledBack) => lines.push(line("rolled back")),
                Err(cause) => {
                    let is_new = marker == self.marker();
                    if is_new {
                        // Out of the way of other projects' commits.
                        state::make_private_folder(&aside)?;
                        std::fs::rename(&marker, aside.join(name)).at("move", &marker)?;
                    }
                    failures.push(Unsettled { record, cause, is_new });
                }
            }
        }
        if failures.is_empty() {
            // Its absence spares later commands the lock.
            _ = std::fs::remove_dir(&aside);
        }
        Ok((lines, failures))
    }

    fn recover_one(&self, record: &Record, marker: &Path, held: Option<&str>) -> Result<Recovery> {
        let overlay =
            self.state.overlay(&record.overlay).ok().filter(|_| held != Some(&record.overlay));
        let _overlay = overlay.map(|overlay| overlay.lock()).transpose()?;
        let _project = record.project(self.state).map(|project| ProjectLock::take(&project));
        self.settle(record, marker)
    }
}

/// Settles the commits and undos that were cut off, and says what it did. One that cannot be
/// settled is an error the first time; after that only its own project's commits report it.
pub(crate) fn recover(state: &State) -> Result<Vec<String>> {
    if !is_pending(state) && !unsettled_folder(state).exists() {
        return Ok(Vec::new());
    }
    let path = folder(state).join("lock");
    let Some(lock) = Lock::try_take(&path).at("lock", &path)? else { return Ok(Vec::new()) };
    let (lines, failures) = CommitLock { state, _lock: lock, _project: None }.recover(None)?;
    match failures.into_iter().find(|unsettled| unsettled.is_new) {
        Some(unsettled) => Err(unsettled.into_error(state)),
        None => Ok(lines),
    }
}

/// Whether a commit or an undo has begun and not ended.
pub(crate) fn is_pending(state: &State) -> bool {
    folder(state).join("pending").is_symlink()
}

/// Forgets how to undo the commits made before `time`, and returns their number. One that is
/// unsettled stays, as it may hold the only copy of the user's files.
pub(crate) fn forget_before(state: &State, time: SystemTime) -> Result<usize> {
    let commit_lock = CommitLock::wait(state)?;
    let (_, unsettled) = commit_lock.recover(None)?;
    let mut records = Record::all(state)?;
    records.retain(|record| {
        record.time <= time && !unsettled.iter().any(|each| each.record.folder == record.folder)
    });
    records.iter().try_for_each(Record::remove)?;
    Ok(records.len())
}

impl LockedOverlay {
    /// Applies changes to the host: all that are chosen, or after an error none. What is not
    /// applied stays in the overlay. Git work that stays is logged as a warning.
    pub fn commit(
        &self,
        options: &CommitOptions,
        progress: impl FnMut(Progress),
    ) -> Result<Committed> {
        let Report { committed, remarks, .. } = self.commit_with_report(options, progress)?;
        for remark in remarks.iter().filter(|remark| remark.kind >= RemarkKind::Left) {
            tracing::warn!("{}: {}", text::display(&remark.git_dir), text::display(&remark.text));
        }
        Ok(committed)
    }

    /// Like [`Self::commit`], and also says what happened in each git repository.
    pub fn commit_with_report(
        &self,
        options: &CommitOptions,
        mut progress: impl FnMut(Progress),
    ) -> Result<Report> {
        let commit_lock = CommitLock::take(self.state(), self.project(), Some(self.name()))?;
        if !self.store().exists() {
            return Ok(Report::default());
        }
        let options = options.for_review(self)?;
        self.check_project(options.force)?;
        let view = self.view()?;
        self.note_commit(&options)?;
        let record = Record::create(self)?;
        let report = commit_lock.run(&record, || {
            review::commit(&self.store(), &view, &record.undo(), &options, &mut progress)
        })?;
        if options.branch.is_none() && record.undo().exists() {
            let mut metadata = self.metadata().clone();
            metadata.note_branch(options.guard.is_users_project);
            metadata.write(&self.folder()).unwrap_or_else(|error| tracing::debug!(%error));
        }
        if record.undo().exists() && self.keeps_caches() {
            let kept = self.keep_downloads(&record.name(), &report.committed.remaining);
            kept.unwrap_or_else(|error| tracing::warn!("no downloads were kept: {error}"));
        }
        for (old, _) in
            Record::of_project(self.state(), self.project())?.iter().skip(KEPT_PER_PROJECT)
        {
            old.remove().unwrap_or_else(|error| tracing::warn!("{error}"));
        }
        Ok(report)
    }
}

impl State {
    /// Reverts the last commit to `project`, and returns its changes to an overlay. It refuses
    /// to overwrite later edits.
    pub fn undo(&self, project: &Path, mut progress: impl FnMut(Progress)) -> Result<Undone> {
        let commit_lock = CommitLock::take(self, project, None)?;
        let last = Record::of_project(self, project)?.into_iter().next();
        let (record, metadata) = last.ok_or(Error::Review(review::Error::NothingToUndo))?;
        let mut undo_into = |overlay: &LockedOverlay| {
            let launcher = overlay.git_launcher();
            let paths = commit_lock.run(&record, || {
                review::undo(&record.undo(), &overlay.store(), Some(&*launcher), &mut progress)
            })?;
            crate::caches::forget_commit(self, project, &record.name()).map(|()| paths)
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
