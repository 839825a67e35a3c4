//! Putting git's new files in place under git's own locks, and taking them back.
//!
//! A log beside the undo folder names every temporary file and lock before it is made. The files'
//! transaction decides the outcome: if that stands, [`recover`] tidies up, and else it rolls back.
//! A lock is a symlink to the log's token, so that it can be told from one of the user's.

mod edits;
mod log;
mod write;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use vfs::bytes_path::{as_bytes, as_path, below, join, split};
use vfs::store::Context;
use vfs::store::frames::Frames;
use vfs::{Kind, Time};

use self::edits::home_of;
pub use self::edits::{Content, Edit, Installation};
pub use self::log::recover;
use self::log::{FORMAT, Log, Rank, Step, log_path};
use self::write::{MOST_SYNCED, build, make_folders, replace, sync};
use super::layout::is_on_host;
use crate::{Error, Result, files};

/// How long one of the user's locks is waited for.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);
/// How often all is prepared anew because the user's git came between.
const ATTEMPTS: u32 = 8;

pub struct Installer {
    path: PathBuf,
    log: Log,
    is_logged: bool,
    held: BTreeSet<Vec<u8>>,
    prepared: Vec<Installation>,
}

impl Installer {
    pub fn new(undo: &Path, is_undo: bool) -> Installer {
        let now = Time::now();
        let log = Log {
            token: format!("usrun-{:x}{:08x}", now.seconds, now.nanos),
            is_undo,
            ..Log::default()
        };
        Installer {
            path: log_path(undo),
            log,
            is_logged: false,
            held: BTreeSet::new(),
            prepared: Vec::new(),
        }
    }

    /// Runs `prepare` until its installations still fit the host's repositories under their locks.
    pub fn retry<T>(
        &mut self,
        mut prepare: impl FnMut() -> Result<(T, Vec<Installation>)>,
    ) -> Result<T> {
        let mut attempt = 1;
        loop {
            let (value, installations) = prepare()?;
            let lockable = |it: &Installation| -> Vec<Vec<u8>> {
                it.watched
                    .iter()
                    .filter(|path| it.has_lock(path))
                    .map(|path| [path, &b".lock"[..]].concat())
                    .collect()
            };
            self.lock(installations.iter().flat_map(lockable).collect())?;
            let changed = |it: &Installation| {
                it.watched.iter().find(|path| !it.versions.holds_for(path)).cloned()
            };
            let Some(path) = installations.iter().find_map(changed) else {
                self.prepared = installations;
                return Ok(value);
            };
            if attempt == ATTEMPTS {
                let source = std::io::Error::other("git keeps changing it; try again");
                return Err(Error::Io { action: "update", path: as_path(&path).into(), source });
            } else if attempt == 1 {
                // From the second attempt on they are kept, or a busy user would always come first.
                self.held.clear();
                self.log.unlock()?;
            }
            attempt += 1;
        }
    }

    pub fn take_prepared(&mut self) -> Vec<Installation> {
        std::mem::take(&mut self.prepared)
    }

    fn write_log(&mut self) -> Result<()> {
        let mut frames = Frames::default();
        frames.push(&self.log);
        let (draft, folder) =
            (self.path.with_added_extension("new"), self.path.parent().unwrap_or(Path::new(".")));
        self.is_logged = true;
        let mut write = || {
            fs::create_dir_all(folder)?;
            let mut file = File::create(&draft)?;
            file.write_all(&[FORMAT.header(), frames.take()].concat())?;
            file.sync_data()?;
            fs::rename(&draft, &self.path)?;
            File::open(folder)?.sync_all()
        };
        Ok(write().context("write", &self.path)?)
    }

    fn note_folders(&mut self, path: &[u8]) {
        let above = as_path(path).ancestors().skip(1).map(as_bytes);
        let missing = above.take_while(|at| matches!(files::exists(at), Ok(false)));
        self.log.folders.extend(missing.map(Vec::from));
    }

    fn lock(&mut self, mut locks: BTreeSet<Vec<u8>>) -> Result<()> {
        // No `a/b` can be made while `a` is a ref, and the lock of that stands for both.
        let is_ref = |at: &Path| at.symlink_metadata().is_ok_and(|it| it.is_file());
        locks.retain(|lock| {
            !self.held.contains(lock) && !as_path(lock).ancestors().skip(1).any(is_ref)
        });
        if locks.is_empty() {
            return Ok(());
        }
        locks.iter().for_each(|lock| self.note_folders(lock));
        self.log.locks.extend(locks.iter().cloned());
        self.write_log()?;
        let deadline = Instant::now() + LOCK_TIMEOUT;
        // The index comes before the refs, as in git, which gives up on a lock after a moment.
        let mut locks: Vec<Vec<u8>> = locks.into_iter().collect();
        locks.sort_by_key(|lock| !lock.ends_with(b"/index.lock"));
        for lock in locks {
            loop {
                make_folders(split(&lock).0)?;
                match files::at(&lock, |folder, name| {
                    nix::unistd::symlinkat(&*self.log.token, folder, name)
                }) {
                    Ok(()) => break,
                    // Git removes empty folders as it goes.
                    Err(Errno::EEXIST | Errno::ENOENT) if Instant::now() < deadline => {
                        std::thread::sleep(Duration::from_millis(2));
                    }
                    Err(Errno::EEXIST) => {
                        let advice = "git is using the repository; let it finish or, if none runs, remove that file";
                        return Err(Error::Io {
                            action: "take",
                            path: as_path(&lock).into(),
                            source: std::io::Error::other(advice),
                        });
                    }
                    Err(errno) => return Ok(Err(errno).context("create", as_path(&lock))?),
                }
            }
            self.held.insert(lock);
        }
        Ok(())
    }

    /// Builds the new files under temporary names.
    pub fn stage(&mut self, installations: &[Installation]) -> Result<()> {
        let mut builds = Vec::new();
        for installation in installations.iter().filter(|it| !it.is_empty()) {
            let Installation { git_dir, trees, .. } = installation;
            let like =
                files::stat(&trees.get(git_dir).unwrap_or(git_dir).clone())?.unwrap_or_default();
            for (path, content) in &installation.edits {
                let inside = self.log.steps.last().filter(|step| step.rank == Rank::Tree);
                if let Some(step) =
                    inside.filter(|step| step.has_new && below(path, &step.path).is_some())
                {
                    builds.extend(
                        content.as_ref().map(|it| {
                            ([&step.staged, &path[step.path.len()..]].concat(), it, like)
                        }),
                    );
                    continue;
                }
                let rank = installation.rank(path, content.is_none());
                let home = match rank {
                    Rank::Tree => trees[path].clone(),
                    _ if matches!(content, Some(Content::Folder)) => continue,
                    Rank::Store => home_of(path),
                    _ => git_dir.clone(),
                };
                let staged = join(
                    &home,
                    format!(".{}-git{}", self.log.token, self.log.steps.len()).as_bytes(),
                );
                builds.extend(content.as_ref().map(|content| (staged.clone(), content, like)));
                // The folders above a new repository are the files' to make, unless it is a submodule's.
                let is_in_repository =
                    || as_path(&home).ancestors().any(|it| is_on_host(as_bytes(it)));
                if path != git_dir || is_in_repository() {
                    self.note_folders(path);
                }
                self.log.steps.push(Step {
                    path: path.clone(),
                    rank,
                    staged,
                    has_new: content.is_some(),
                    placed: None,
                });
            }
        }
        if self.log.steps.is_empty() {
            return Ok(());
        }
        // A tree inside another goes after it when they come, and before it when they go.
        let is_undo = self.log.is_undo;
        self.log.steps.sort_by_key(|step| {
            (step.rank, if is_undo { usize::MAX - step.path.len() } else { step.path.len() })
        });
        self.write_log()?;
        let syncs_each = builds.len() <= MOST_SYNCED;
        for (path, content, like) in &builds {
            if !matches!(content, Content::Folder) {
                make_folders(split(path).0)?;
            }
            build(path, content, like, syncs_each).context("create", as_path(path))?;
        }
        let staged: Vec<&[u8]> = builds.iter().map(|(path, ..)| &path[..]).collect();
        sync(&staged, !syncs_each)?;
        for step in self.log.steps.iter_mut().filter(|step| step.has_new) {
            step.placed = files::stat(&step.staged)?.map(|found| (found.size, found.mtime));
        }
        self.write_log()
    }

    /// Swaps the staged files in.
    pub fn place(&mut self) -> Result<()> {
        for step in &self.log.steps {
            let present = files::stat(&step.path)?;
            let is_file = present.is_some_and(|found| found.kind() != Kind::Directory);
            if step.rank == Rank::Tree {
                let (from, to) = if step.has_new {
                    (&step.staged, &step.path)
                } else {
                    (&step.path, &step.old())
                };
                make_folders(split(to).0)?;
                files::rename(from, to).context("move", as_path(from))?;
            } else if !step.has_new {
                if is_file {
                    replace(&step.path, &step.old())?;
                }
            } else {
                if let Some(found) = present.filter(|_| is_file) {
                    let keep = files::link(&step.path, &step.old())
                        .or_else(|_| files::copy_one(&step.path, &found, &step.old()));
                    keep.context("save", as_path(&step.path))?;
                }
                self.log.move_in(&step.staged, &step.path)?;
            }
        }
        sync(&self.log.steps.iter().map(|step| &step.path[..]).collect::<Vec<_>>(), false)
    }

    /// Ends the installation: for good if it `stands`, and else by taking it back.
    pub fn finish(self, stands: bool) -> Result<()> {
        if self.is_logged { self.log.settle(&self.path, stands) } else { Ok(()) }
    }
}
