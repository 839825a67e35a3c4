//! The undo folder and its log. The types here are a stored format.
//!
//! The folder holds the log, `old/` with the host's replaced files, and the overlay: `remaining`
//! until the commit is finished, `before` afterwards. The log's file name is the phase that the
//! commit is in, so moving on to the next needs no disk space.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::index;
use super::replaced::Replaced;
use crate::Result;
use crate::upkeep::{self, real_path};
use vfs::bytes_path::{as_bytes, as_path, below, join, split, tree_order};
use vfs::store::frames::{Format, Frames, each_value};
use vfs::store::{Context, StoreError};
use vfs::{Kind, Stat, Time};

const FORMAT: Format = Format { magic: *b"usrunund", version: 2 };
const DRAFT: &str = "draft";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// New files are being built under temporary names.
    Planned,
    /// They are being swapped in. A cut rolls back.
    Swapping,
    /// The commit stands, and is being tidied up after.
    Applied,
    Done,
    /// An undo is bringing the old files near their places. A cut leaves the commit standing.
    Fetching,
    /// An undo is taking the new files out. A cut goes on.
    Reverting,
    /// The new files are out, and the old ones are being put back.
    Withdrawn,
}

impl Phase {
    const ALL: [(Phase, &str); 7] = [
        (Phase::Done, "log.done"),
        (Phase::Planned, "log.planned"),
        (Phase::Swapping, "log.swapping"),
        (Phase::Applied, "log.applied"),
        (Phase::Fetching, "log.fetching"),
        (Phase::Reverting, "log.reverting"),
        (Phase::Withdrawn, "log.withdrawn"),
    ];

    /// Whether the commit is on the host, or is certain to be.
    pub fn stands(self) -> bool {
        matches!(self, Phase::Applied | Phase::Done | Phase::Fetching)
    }

    fn file_name(self) -> &'static str {
        Phase::ALL.iter().find(|(phase, _)| *phase == self).map_or(DRAFT, |(_, name)| name)
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Plan {
    pub store: Vec<u8>,
    /// Makes this commit's temporary names its own, and says when it was planned.
    pub token: String,
    /// Whether syncing each file is cheaper than syncing whole filesystems.
    pub is_small: bool,
    pub steps: Vec<Step>,
    /// In tree order.
    pub folders: Vec<FolderChange>,
    pub moves: Vec<Move>,
}

/// Takes away what is at a path, puts something there, or both. Either may be a whole tree.
#[derive(Debug, Serialize, Deserialize)]
pub struct Step {
    pub path: Vec<u8>,
    pub has_old: bool,
    pub has_new: bool,
}

/// A folder that stays, and either changes or has to be made writable for a while.
#[derive(Debug, Serialize, Deserialize)]
pub struct FolderChange {
    pub path: Vec<u8>,
    pub before: FolderStatus,
    pub after: FolderStatus,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FolderStatus {
    pub mode: u32,
    pub owner: (u32, u32),
    pub xattrs: Vec<(Vec<u8>, Option<Vec<u8>>)>,
}

/// A file of a step's old tree that lives on at another path, so that `old/` keeps no copy.
#[derive(Debug, Serialize, Deserialize)]
pub struct Move {
    pub step: usize,
    /// Its path from the step's: empty, or starting with a slash.
    pub suffix: Vec<u8>,
    pub to: Vec<u8>,
}

/// Enough about a committed file to tell whether it has been edited since.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fingerprint {
    Folder,
    File {
        mode: u32,
        size: u64,
        mtime: Time,
    },
    /// A checksum of what it stages: `git status` rewrites an index without editing it.
    GitIndex(u32),
}

impl Fingerprint {
    /// `path` is where the file belongs, and `now_at` where it is.
    pub fn of(path: &[u8], now_at: &[u8], stat: &Stat) -> Fingerprint {
        let is_index =
            stat.kind() == Kind::File && index::is_index(path) && stat.size <= index::LARGEST;
        let text = is_index.then(|| fs::read(as_path(now_at)).ok()).flatten();
        match text.and_then(|text| index::checksum(&text)) {
            Some(sum) => Fingerprint::GitIndex(sum),
            None if stat.kind() == Kind::Directory => Fingerprint::Folder,
            None => Fingerprint::File { mode: stat.mode, size: stat.size, mtime: stat.mtime },
        }
    }
}

pub type Placed = FxHashMap<Vec<u8>, Fingerprint>;

#[derive(Serialize, Deserialize)]
enum Entry<P, F, R> {
    Plan(P),
    /// What was staged, and a checksum of the journal that remains.
    Staged(F, u32),
    /// Where an undo puts the overlay.
    RestoreTo(Vec<u8>),
    /// Since version 2, in one frame with `Staged`.
    Replaced(R),
}

pub struct UndoLog {
    folder: PathBuf,
    length: u64,
    pub phase: Phase,
    pub plan: Plan,
    pub placed: Placed,
    pub replaced: Option<Replaced>,
    pub remaining_journal: Option<u32>,
    pub restore_to: Option<Vec<u8>>,
}

impl UndoLog {
    pub fn phase_in(folder: &Path) -> Option<Phase> {
        Phase::ALL.iter().find(|(_, name)| folder.join(name).exists()).map(|&(phase, _)| phase)
    }

    pub fn create(folder: &Path, plan: Plan) -> Result<UndoLog> {
        let mut folders = DirBuilder::new();
        folders.mode(0o700);
        if let Some(above) = folder.parent() {
            folders.recursive(true).create(above).context("create", above)?;
        }
        let folder = real_path(folder)?;
        folders.recursive(false).create(&folder).context("create", &folder)?;
        let mut log = UndoLog::new(folder, Phase::Planned, plan);
        let draft = log.folder.join(DRAFT);
        let written = folders.create(log.folder.join("old")).and_then(|()| {
            let mut frames = Frames::default();
            frames.push(&Entry::<_, (), ()>::Plan(&log.plan));
            let bytes = [FORMAT.header(), frames.take()].concat();
            log.length = bytes.len() as u64;
            fs::write(&draft, bytes)?;
            File::open(&draft)?.sync_data()?;
            fs::rename(&draft, log.path())?;
            log.folder.ancestors().take(2).try_for_each(|folder| File::open(folder)?.sync_all())
        });
        written.inspect_err(|_| drop(upkeep::remove(&log.folder))).context("write", &draft)?;
        Ok(log)
    }

    fn new(folder: PathBuf, phase: Phase, plan: Plan) -> UndoLog {
        let placed = Placed::default();
        UndoLog {
            folder,
            length: 0,
            phase,
            plan,
            placed,
            replaced: None,
            remaining_journal: None,
            restore_to: None,
        }
    }

    pub fn open(folder: &Path, phase: Phase) -> Result<UndoLog> {
        let mut log = UndoLog::new(real_path(folder)?, phase, Plan::default());
        let path = log.path();
        let extent = FORMAT.read(&path, 0, |payload| {
            each_value(payload, |entry: Entry<Plan, Placed, Replaced>| {
                match entry {
                    Entry::Plan(plan) => log.plan = plan,
                    Entry::Staged(placed, sum) => {
                        (log.placed, log.remaining_journal) = (placed, Some(sum))
                    }
                    Entry::RestoreTo(store) => log.restore_to = Some(store),
                    Entry::Replaced(replaced) => log.replaced = Some(replaced),
                }
                Some(())
            })
        })?;
        log.length = extent.good;
        let is_whole = extent.damaged_to.is_none()
            && !log.plan.token.is_empty()
            && (phase == Phase::Planned || log.remaining_journal.is_some())
            && log.plan.moves.iter().all(|each| each.step < log.plan.steps.len());
        if is_whole { Ok(log) } else { Err(StoreError::Damaged { path }.into()) }
    }

    fn path(&self) -> PathBuf {
        self.folder.join(self.phase.file_name())
    }

    pub fn enter(&mut self, phase: Phase) -> Result<()> {
        let path = self.folder.join(phase.file_name());
        fs::rename(self.path(), &path).context("write", &path)?;
        self.phase = phase;
        Ok(File::open(&self.folder).and_then(|folder| folder.sync_all()).context("sync", &path)?)
    }

    pub fn note_staged(
        &mut self,
        placed: Placed,
        replaced: Replaced,
        remaining_journal: u32,
    ) -> Result<()> {
        self.append(&[Entry::Staged(&placed, remaining_journal), Entry::Replaced(&replaced)])?;
        self.replaced = Some(replaced);
        (self.placed, self.remaining_journal) = (placed, Some(remaining_journal));
        Ok(())
    }

    pub fn note_restore_to(&mut self, store: &Path) -> Result<()> {
        self.append(&[Entry::RestoreTo(as_bytes(store).to_vec())])?;
        self.restore_to = Some(as_bytes(store).to_vec());
        Ok(())
    }

    fn append(&mut self, entries: &[Entry<(), &Placed, &Replaced>]) -> Result<()> {
        let mut frames = Frames::default();
        entries.iter().for_each(|entry| frames.push(entry));
        let (bytes, path) = (frames.take(), self.path());
        (File::options().write(true).open(&path))
            .and_then(|file| {
                // A failed write may have left a part of a frame.
                file.set_len(self.length)?;
                file.write_all_at(&bytes, self.length)?;
                file.sync_data()
            })
            .context("write", &path)?;
        self.length += bytes.len() as u64;
        Ok(())
    }

    /// Removes the log first: without it, what is left of the folder means nothing.
    pub fn remove(&self) -> Result<()> {
        fs::remove_file(self.path()).context("remove", self.path())?;
        upkeep::remove(&self.folder)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn remaining_store(&self) -> PathBuf {
        self.folder.join("remaining")
    }

    pub fn store_before(&self) -> PathBuf {
        self.folder.join("before")
    }

    /// Where a store is gathered that cannot be renamed in one step.
    pub fn store_in_transit(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{name}.part"))
    }

    /// Where a step's old file is kept.
    pub fn kept(&self, step: usize) -> Vec<u8> {
        as_bytes(&self.folder.join(format!("old/{step}"))).to_vec()
    }
}

/// What a temporary name beside a step's path holds.
#[derive(Clone, Copy)]
pub enum TempFile {
    New,
    Old,
    /// A copy of the old file that is not yet whole.
    Partial,
    /// A new file that the user edited while it was being taken out.
    Edited,
    /// An old file that could not be put back, because the user has written one in its place.
    Earlier,
}

impl Plan {
    pub fn token_at(time: Time) -> String {
        format!("{:x}{:08x}", time.seconds, time.nanos)
    }

    /// A time before that of any file written since the plan was made.
    pub fn made_after(&self) -> Option<Time> {
        /// Files are stamped by a clock that lags by up to this.
        const TICK_NANOS: u32 = 10_000_000;
        let (seconds, nanos) = self.token.split_at_checked(self.token.len().checked_sub(8)?)?;
        let seconds = i64::from_str_radix(seconds, 16).ok()?;
        let nanos = u32::from_str_radix(nanos, 16).ok()?;
        Some(match nanos.checked_sub(TICK_NANOS) {
            Some(nanos) => Time { seconds, nanos },
            None => Time { seconds: seconds - 1, nanos: nanos + (1_000_000_000 - TICK_NANOS) },
        })
    }

    /// The step that covers `path`, and the rest of the path: empty, or starting with a slash.
    pub fn step_at<'p>(&self, path: &'p [u8]) -> Option<(usize, &'p [u8])> {
        let after = self.steps.partition_point(|step| tree_order(&step.path, path).is_le());
        let top = &self.steps[after.checked_sub(1)?].path;
        below(path, top).map(|_| (after - 1, &path[top.len()..]))
    }

    pub fn temp_path(&self, step: usize, what: TempFile) -> Vec<u8> {
        let token = &self.token;
        let name = match what {
            TempFile::New => format!(".usrun-{token}-{step}.new"),
            TempFile::Old => format!(".usrun-{token}-{step}.old"),
            TempFile::Partial => format!(".usrun-{token}-{step}.part"),
            TempFile::Edited => format!("usrun-{token}-{step}.edited"),
            TempFile::Earlier => format!("usrun-{token}-{step}.earlier"),
        };
        join(split(&self.steps[step].path).0, name.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fixture() -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/undo-1")
    }

    #[test]
    fn version_1_is_read() {
        let log = UndoLog::open(&fixture(), UndoLog::phase_in(&fixture()).unwrap()).unwrap();
        let name = |path: &[u8]| String::from_utf8_lossy(split(path).1).into_owned();
        let steps: Vec<_> = (log.plan.steps.iter())
            .map(|step| format!("{} {} {}", name(&step.path), step.has_old, step.has_new))
            .collect();
        assert_eq!(
            steps,
            ["changed true true", "deleted true false", "moved true false", "new false true"]
        );
        let [folder] = &log.plan.folders[..] else { panic!("{:?}", log.plan.folders) };
        assert_eq!((folder.before.mode, folder.after.mode), (0o755, 0o700));
        assert_eq!((log.plan.moves[0].step, name(&log.plan.moves[0].to)), (2, "there".into()));
        let changed = log.placed[&log.plan.steps[0].path];
        assert!(matches!(changed, Fingerprint::File { mode: 0o100644, size: 4, .. }));
        assert_eq!((log.phase, log.placed.len()), (Phase::Done, 5));
    }

    #[test]
    fn version_2_is_read() {
        let log = UndoLog::open(&fixture().with_file_name("undo-2"), Phase::Done).unwrap();
        let replaced = log.replaced.unwrap();
        let mut old: Vec<_> =
            replaced.files.iter().map(|(path, old)| (split(path).1, old.is_folder())).collect();
        old.sort();
        assert_eq!(old, [(&b"changed"[..], false), (b"file", false), (b"gone", true)]);
        assert_eq!((replaced.files[&log.plan.steps[0].path].size, replaced.content_files), (4, 2));
    }

    /// Version 1 renamed the old file out, then the new one in, and listed no replaced files.
    #[test]
    fn version_1_is_recovered_and_undone() {
        for (phase, renames) in
            [0, 1, 2].map(|it| (Phase::Swapping, it)).into_iter().chain([(Phase::Done, 2)])
        {
            let scratch = tempfile::tempdir().unwrap();
            let top = scratch.path().canonicalize().unwrap();
            let [file, undo, store] = ["file", "undo", "store"].map(|name| top.join(name));
            let step = Step { path: as_bytes(&file).into(), has_old: true, has_new: true };
            let plan =
                Plan { token: Plan::token_at(Time::now()), steps: vec![step], ..Plan::default() };
            let mut log = UndoLog::create(&undo, plan).unwrap();
            let new = log.plan.temp_path(0, TempFile::New);
            fs::write(&file, "old").and(fs::write(as_path(&new), "newer")).unwrap();
            let staged = Fingerprint::of(&new, &new, &crate::files::stat(&new).unwrap().unwrap());
            let placed = Placed::from_iter([(as_bytes(&file).into(), staged)]);
            log.append(&[Entry::Staged(&placed, 0)]).unwrap();
            log.enter(phase).unwrap();
            let header = Format { version: 1, ..FORMAT }.header();
            File::options().write(true).open(log.path()).unwrap().write_all_at(&header, 0).unwrap();
            for (from, to) in
                [(&*file, as_path(&log.kept(0))), (as_path(&new), &file)].iter().take(renames)
            {
                fs::rename(from, to).unwrap();
            }
            if phase == Phase::Done {
                upkeep::create_store(&log.store_before()).unwrap();
                fs::write(log.store_before().join("journal"), "").unwrap();
                crate::undo(&undo, &store, None, &mut |_| {}).unwrap();
                fs::remove_dir_all(store).unwrap();
            } else {
                assert_eq!(crate::recover(&undo).unwrap(), crate::Recovery::RolledBack);
            }
            assert_eq!(fs::read(&file).unwrap(), b"old");
            assert_eq!(top.read_dir().unwrap().count(), 1);
        }
    }

    #[test]
    fn a_newer_version_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let newer = Format { version: FORMAT.version + 1, ..FORMAT };
        fs::write(folder.path().join(Phase::Swapping.file_name()), newer.header()).unwrap();
        let error = crate::recover(folder.path()).unwrap_err().to_string();
        assert!(
            error.ends_with("has format 3, and this usrun reads up to 2: upgrade usrun"),
            "{error}"
        );
    }
}
