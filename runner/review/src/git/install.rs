//! Putting git's new files in place under git's own locks, and taking them back.
//!
//! A log beside the undo folder names every temporary file and lock before it is made. The files'
//! transaction decides the outcome: if that stands, [`recover`] tidies up, and else it rolls back.
//! A lock is a symlink to the log's token, so that it can be told from one of the user's.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::stat::Mode;
use serde::{Deserialize, Serialize};
use vfs::bytes_path::{as_bytes, as_path, below, join, names, split, tree_order};
use vfs::host::{self, if_present};
use vfs::store::frames::{Format, Frames, each_value};
use vfs::store::{Context, StoreError};
use vfs::{Kind, Stat, Time};

use super::layout::{in_worktree, is_on_host, is_state};
use super::usage;
use super::writer::Versions;
use crate::guest_file::may_give_away;
use crate::{Error, Result, files};

const FORMAT: Format = Format { magic: *b"usrungit", version: 1 };
/// How long one of the user's locks is waited for.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);
/// How often all is prepared anew because the user's git came between.
const ATTEMPTS: u32 = 8;
/// Past this many new files, syncing the filesystem is cheaper than syncing each.
const MOST_SYNCED: usize = 64;

pub enum Content {
    /// A file to copy, and the permissions to give it.
    File(PathBuf, u32),
    Text(Vec<u8>),
    Symlink(Vec<u8>),
    Folder,
}

pub struct Edit {
    pub path: Vec<u8>,
    /// Missing for a removal.
    pub content: Option<Content>,
}

/// The edits of one repository.
pub struct Installation {
    git_dir: Vec<u8>,
    /// In tree order.
    edits: Vec<(Vec<u8>, Option<Content>)>,
    /// Folders that come or go whole, each with the existing folder that it is built in.
    trees: BTreeMap<Vec<u8>, Vec<u8>>,
    watched: BTreeSet<Vec<u8>>,
    versions: Versions,
}

/// The nearest folder above `path` that exists.
fn home_of(path: &[u8]) -> Vec<u8> {
    let is_folder =
        |at: &&[u8]| matches!(files::stat(at), Ok(Some(it)) if it.kind() == Kind::Directory);
    let above = as_path(path).ancestors().skip(1).map(as_bytes);
    above.into_iter().find(is_folder).unwrap_or(b"/").to_vec()
}

impl Installation {
    /// Of two edits of one path the later counts.
    pub fn new(
        git_dir: &[u8],
        edits: Vec<Edit>,
        trees: Vec<Vec<u8>>,
        watched: BTreeSet<Vec<u8>>,
        versions: Versions,
    ) -> Installation {
        let edits: BTreeMap<_, _> =
            edits.into_iter().map(|edit| (edit.path, edit.content)).collect();
        let mut edits: Vec<_> = edits.into_iter().collect();
        edits.sort_by(|one, other| tree_order(&one.0, &other.0));
        let trees = trees.into_iter().map(|tree| (tree.clone(), home_of(&tree))).collect();
        Installation { git_dir: git_dir.to_vec(), edits, trees, watched, versions }
    }

    /// Also removes the folder `tree`, by way of `home`.
    pub fn remove_tree(&mut self, tree: &[u8], home: &[u8]) {
        let home = if as_path(home).is_dir() { home.to_vec() } else { home_of(tree) };
        self.trees.insert(tree.to_vec(), home);
        self.edits.push((tree.to_vec(), None));
    }

    pub fn homes(&self) -> BTreeMap<Vec<u8>, Vec<u8>> {
        self.trees.clone()
    }

    pub fn is_empty(&self) -> bool {
        !self.edits.iter().any(|(_, content)| !matches!(content, Some(Content::Folder)))
    }

    /// Whether git takes a lock to write the file. The others go by a lock of these, or never change.
    fn has_lock(&self, path: &[u8]) -> bool {
        let relative = in_worktree(below(path, &self.git_dir).unwrap_or_default()).1;
        match names(relative).next().unwrap_or_default() {
            b"reftable" => relative == b"reftable/tables.list",
            first => first != b"logs" && !first.starts_with(b"sharedindex.") && is_state(relative),
        }
    }

    /// The order in which readers never miss anything: what is named comes before what names it.
    fn rank(&self, path: &[u8], is_removal: bool) -> Rank {
        let relative = in_worktree(below(path, &self.git_dir).unwrap_or_default()).1;
        match relative {
            _ if self.trees.contains_key(path) => Rank::Tree,
            _ if is_removal => Rank::Removal,
            b"packed-refs" | b"reftable/tables.list" => Rank::List,
            _ if relative != b"shallow"
                && (self.has_lock(path) || relative.starts_with(b"logs/")) =>
            {
                Rank::State
            }
            _ => Rank::Store,
        }
    }
}

/// The types below are a stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Rank {
    /// Objects and the like. The user's git may come to need one, so none is taken back.
    Store,
    List,
    Removal,
    State,
    Tree,
}

#[derive(Debug, Serialize, Deserialize)]
struct Step {
    path: Vec<u8>,
    rank: Rank,
    /// Where the new file waits. The old one is kept under this name with `.old` added.
    staged: Vec<u8>,
    has_new: bool,
    /// The new file's size and mtime, once it is staged.
    placed: Option<(u64, Time)>,
}

impl Step {
    fn old(&self) -> Vec<u8> {
        [&self.staged[..], b".old"].concat()
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct Log {
    token: String,
    is_undo: bool,
    locks: BTreeSet<Vec<u8>>,
    /// The folders that may have been made for locks and new files.
    folders: BTreeSet<Vec<u8>>,
    steps: Vec<Step>,
}

pub struct Installer {
    path: PathBuf,
    log: Log,
    is_logged: bool,
    held: BTreeSet<Vec<u8>>,
    prepared: Vec<Installation>,
}

fn log_path(undo: &Path) -> PathBuf {
    undo.with_added_extension("git")
}

fn unlink(path: &[u8]) -> Result<()> {
    let removed = files::at(path, |folder, name| {
        nix::unistd::unlinkat(folder, name, nix::unistd::UnlinkatFlags::NoRemoveDir)
    });
    Ok(if_present(removed).map(drop).context("remove", as_path(path))?)
}

fn replace(from: &[u8], to: &[u8]) -> Result<()> {
    let renamed = files::at(from, |above, from| {
        files::at(to, |folder, to| nix::fcntl::renameat(above, from, folder, to))
    });
    Ok(renamed.context("write", as_path(to))?)
}

/// Makes `folder` and those above it, each like the one that it lies in.
fn make_folders(folder: &[u8]) -> Result<()> {
    let is_missing = |at: &&[u8]| !matches!(files::exists(at), Ok(true));
    let missing: Vec<&[u8]> =
        as_path(folder).ancestors().map(as_bytes).take_while(is_missing).collect();
    for path in missing.into_iter().rev() {
        let like = files::stat(split(path).0)?.unwrap_or_default();
        match files::make_folder(path, 0o700) {
            Err(Errno::EEXIST) => continue,
            made => made
                .and_then(|()| adopt(path, &like, like.mode & 0o2775))
                .context("create", as_path(path))?,
        }
    }
    Ok(())
}

/// Gives a new file its mode and, if root commits, the repository's owner.
fn adopt(path: &[u8], like: &Stat, mode: u32) -> vfs::Result<()> {
    if may_give_away() {
        files::at(path, |folder, name| files::set_owner(folder, name, (like.uid, like.gid)))?;
    }
    files::set_mode(path, mode)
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

fn build(path: &[u8], content: &Content, like: &Stat, syncs: bool) -> vfs::Result<()> {
    let create = || {
        files::at(path, |folder, name| host::open_at(folder, name, files::CREATE)).map(File::from)
    };
    let io = |error: std::io::Error| host::errno(&error);
    let (file, mode) = match content {
        Content::Folder => {
            return files::make_folder(path, 0o700)
                .and_then(|()| adopt(path, like, like.mode & 0o2775));
        }
        Content::Symlink(target) => {
            return files::at(path, |folder, name| nix::unistd::symlinkat(&**target, folder, name));
        }
        Content::Text(text) => {
            let mut file = create()?;
            file.write_all(text).map_err(io)?;
            (file, like.mode & 0o664)
        }
        Content::File(from, mode) => {
            // It may lie in a store, which a sentry wrote.
            let source =
                File::from(host::open(as_bytes(from), OFlag::O_NONBLOCK | OFlag::O_NOCTTY)?);
            let (found, file) = (host::stat(&source)?, create()?);
            if found.kind() != Kind::File {
                return Err(Errno::EINVAL);
            }
            host::copy_content(&source, &found, &file, found.size)?;
            // An index must not look newer than when git compared it with the files.
            host::copy_times(&file, &found)?;
            (file, *mode)
        }
    };
    if may_give_away() {
        files::set_owner(&file, b"", (like.uid, like.gid))?;
    }
    nix::sys::stat::fchmod(&file, Mode::from_bits_truncate(mode))?;
    if syncs { nix::unistd::fsync(file) } else { Ok(()) }
}

/// Makes the names `paths` durable and, if `wholly`, all of their filesystems.
fn sync(paths: &[&[u8]], wholly: bool) -> Result<()> {
    let folders: BTreeSet<&[u8]> = paths.iter().map(|path| split(path).0).collect();
    let (wholly, mut devices) = (wholly || folders.len() > MOST_SYNCED, BTreeSet::new());
    for path in folders {
        let Ok(folder) = host::open(path, host::FOLDER_READ) else { continue };
        let synced = match host::stat(&folder).map(|found| found.dev) {
            Ok(device) if wholly && devices.insert(device) => nix::unistd::syncfs(folder),
            Ok(_) if wholly => Ok(()),
            _ => nix::unistd::fsync(folder),
        };
        synced.context("sync", as_path(path))?;
    }
    Ok(())
}

impl Log {
    fn read(path: &Path) -> Result<Log> {
        let mut log = None;
        let mut keep = |read| {
            log = Some(read);
            Some(())
        };
        FORMAT.read(path, 0, |payload| each_value(payload, &mut keep))?;
        Ok(log.ok_or_else(|| StoreError::Damaged { path: path.to_owned() })?)
    }

    fn release(&self, lock: &[u8]) -> Result<()> {
        let target = files::at(lock, |folder, name| host::read_link(folder, name));
        if target.is_ok_and(|target| target == self.token.as_bytes()) {
            unlink(lock)
        } else {
            Ok(())
        }
    }

    fn unlock(&self) -> Result<()> {
        self.locks.iter().try_for_each(|lock| self.release(lock))
    }

    /// Renames a file to `path`, where the emptied folder of other refs may be in the way.
    fn move_in(&self, from: &[u8], path: &[u8]) -> Result<()> {
        if files::stat(path)?.is_some_and(|found| found.kind() == Kind::Directory) {
            let mut inside = Vec::new();
            files::walk(path, |at, found| {
                inside.push((at.to_vec(), found.kind()));
                Ok(())
            })?;
            for (at, kind) in inside.iter().rev() {
                match kind {
                    Kind::Directory => {
                        fs::remove_dir(as_path(at)).context("remove", as_path(at))?
                    }
                    _ => self.release(at)?,
                }
            }
        }
        make_folders(split(path).0)?;
        replace(from, path)
    }

    /// Takes a step back, unless the user's git has written the file since.
    fn withdraw(&self, step: &Step) -> Result<()> {
        let present = files::stat(&step.path)?;
        let is_placed = step.placed.is_some() && !files::exists(&step.staged)?;
        let old = step.old();
        if step.rank == Rank::Tree {
            if files::exists(&old)? && present.is_none() {
                make_folders(split(&step.path).0)?;
                files::rename(&old, &step.path).context("move back", as_path(&step.path))?;
            } else if let Some((_, time)) = step.placed.filter(|_| is_placed && present.is_some()) {
                let since = Time { seconds: time.seconds + 1, ..time };
                if !usage::is_used_since(&step.path, since, |path, _| path.ends_with(b"/index")) {
                    files::rename(&step.path, &step.staged)
                        .context("remove", as_path(&step.path))?;
                }
            }
            return Ok(());
        }
        let file = present.filter(|found| found.kind() != Kind::Directory);
        let is_ours = is_placed && file.map(|found| (found.size, found.mtime)) == step.placed;
        if step.rank == Rank::Store {
            Ok(())
        } else if files::exists(&old)? {
            if is_ours || !step.has_new && file.is_none() {
                self.move_in(&old, &step.path)
            } else {
                Ok(())
            }
        } else if is_ours {
            replace(&step.path, &step.staged)
        } else {
            Ok(())
        }
    }

    fn settle(&self, path: &Path, stands: bool) -> Result<()> {
        if !stands {
            self.steps.iter().rev().try_for_each(|step| self.withdraw(step))?;
            sync(&self.steps.iter().map(|step| &step.path[..]).collect::<Vec<_>>(), false)?;
        }
        for step in &self.steps {
            // The old one goes first: without the new one's name, the step would count as placed.
            files::remove_tree(&step.old())?;
            files::remove_tree(&step.staged)?;
        }
        self.unlock()?;
        for folder in self.folders.iter().rev() {
            // Most are in use by now.
            _ = fs::remove_dir(as_path(folder));
        }
        unlink(as_bytes(
            &std::path::absolute(path.with_added_extension("new")).context("find", path)?,
        ))?;
        match fs::remove_file(path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            removed => Ok(removed.context("remove", path)?),
        }
    }
}

/// Ends an installation that was cut off, if there is one. `is_committed` says whether the files
/// of the commit in `undo` are on the host, or are certain to be.
pub fn recover(undo: &Path, is_committed: bool) -> Result<()> {
    let path = log_path(undo);
    if !path.exists() {
        return Ok(());
    }
    let log = Log::read(&path)?;
    log.settle(&path, is_committed != log.is_undo)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The log of a commit that moves a branch, adds a stash and changes a setting.
    const VERSION_1: &[u8] = include_bytes!("../../tests/fixtures/git-1/undo.git");

    #[test]
    fn version_1_is_read_and_a_newer_one_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let (undo, path) = (folder.path().join("undo"), folder.path().join("undo.git"));
        fs::write(&path, VERSION_1).unwrap();
        let log = Log::read(&path).unwrap();
        let last = log.steps.last().unwrap();
        assert!(last.path.ends_with(b"/.git/logs/refs/heads/main") && last.placed.is_some());
        assert_eq!((log.steps[0].rank, last.rank, log.is_undo), (Rank::Store, Rank::State, false));
        assert!(log.locks.iter().any(|lock| lock.ends_with(b"/.git/index.lock")));

        fs::write(&path, Format { version: 2, ..FORMAT }.header()).unwrap();
        assert!(recover(&undo, false).unwrap_err().to_string().ends_with("upgrade usrun"));
        assert!(path.exists());
    }
}
