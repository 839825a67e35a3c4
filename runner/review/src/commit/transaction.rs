//! Carrying out a plan, and taking it back.
//!
//! Every function here can be cut off anywhere and run again: each asks the filesystem what is
//! left to do in the log's phase. The filesystems are synced before each change of phase.

use std::fs::File;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use rustc_hash::{FxHashMap, FxHashSet};

use super::log::{Beside, Fingerprint, FolderChange, FolderStatus, Phase, Placed, Step, UndoLog};
use super::{Meter, Progress, Recovery};
use crate::files::{self, Copier, exists, remove_tree};
use crate::git::objects;
use crate::{Result, upkeep};
use vfs::Kind;
use vfs::bytes_path::{as_bytes, as_path, below, split};
use vfs::host::{self, if_present};
use vfs::store::Context;

pub struct Transaction {
    pub log: UndoLog,
}

impl Transaction {
    pub fn new(log: UndoLog) -> Transaction {
        Transaction { log }
    }

    fn steps(&self) -> impl Iterator<Item = (usize, &Step)> {
        self.log.plan.steps.iter().enumerate()
    }

    fn beside(&self, step: usize, what: Beside) -> Vec<u8> {
        self.log.plan.beside(step, what)
    }

    /// Brings a transaction that failed or was cut off to one of its two ends.
    pub fn settle(&mut self) -> Result<Recovery> {
        let progress = Progress { done: 0, total: 0 };
        let meter = &mut Meter { progress, report: &mut |_| {} };
        match self.log.phase {
            Phase::Done => {}
            Phase::Applied | Phase::Fetching => self.finish()?,
            Phase::Planned | Phase::Swapping | Phase::Reverting | Phase::Withdrawn => {
                self.roll_back(meter)?;
                return Ok(Recovery::RolledBack);
            }
        }
        Ok(Recovery::Finished)
    }

    /// Swaps the staged files in. When this returns, the commit stands.
    pub fn apply(
        &mut self,
        placed: Placed,
        remaining_journal: u32,
        meter: &mut Meter,
    ) -> Result<()> {
        self.log.note_staged(placed, remaining_journal)?;
        self.enter(Phase::Swapping)?;
        let first_kept = self.log.kept(0);
        let keep = host::open(split(&first_kept).0, host::FOLDER_HANDLE);
        let keep = keep.context("open", self.log.folder())?;
        let mut to_copy = Vec::new();
        for (index, step) in self.steps() {
            files::at(&step.path, |folder, name| {
                let kept = self.log.kept(index);
                match step.has_old.then(|| files::rename_at(folder, name, &keep, split(&kept).1)) {
                    Some(Err(error)) if needs_copy(error) => {
                        let old = self.beside(index, Beside::Old);
                        files::rename_at(folder, name, folder, split(&old).1)?;
                        to_copy.push((old, kept));
                    }
                    moved => moved.unwrap_or(Ok(()))?,
                }
                if step.has_new {
                    let new = self.beside(index, Beside::New);
                    files::rename_at(folder, split(&new).1, folder, name)?;
                }
                Ok(())
            })
            .context("replace", as_path(&step.path))?;
            meter.step();
        }
        let mut copier = Copier::default();
        for (old, kept) in to_copy {
            copier.copy(&old, &[&kept, &b".part"[..]].concat(), &kept)?;
        }
        // Now, while a failure can still be rolled back.
        self.set_folders(|folder| &folder.after)?;
        self.enter(Phase::Applied)
    }

    /// Tidies up after a commit that stands, and puts the remaining overlay in its store.
    pub fn finish(&mut self) -> Result<()> {
        self.unlock_folders()?;
        for (index, _) in self.steps().filter(|(_, step)| step.has_old) {
            let (old, kept) = (self.beside(index, Beside::Old), self.log.kept(index));
            if self.log.phase == Phase::Fetching {
                remove_tree(&self.beside(index, Beside::Partial))?;
                if exists(&old)? && !exists(&kept)? {
                    files::rename(&old, &kept).context("move", as_path(&old))?;
                }
            }
            remove_tree(&old)?;
        }
        // A moved file must not be left with a second link in the undo folder.
        for each in &self.log.plan.moves {
            let kept = [self.log.kept(each.step), each.suffix.clone()].concat();
            let unlink = |folder: &_, name: &_| {
                nix::unistd::unlinkat(folder, name, nix::unistd::UnlinkatFlags::NoRemoveDir)
            };
            let removed = files::unlocked(split(&kept).0, || files::at(&kept, unlink));
            if let Err(error) = if_present(removed) {
                tracing::debug!(%error, "a moved file stays in the undo folder");
            }
        }
        self.set_folders(|folder| &folder.after)?;

        let store = as_path(&self.log.plan.store);
        let (remaining, before) = (self.log.remaining_store(), self.log.store_before());
        if remaining.exists() {
            if !before.exists() && store.exists() {
                std::fs::rename(store, &before).context("move", store)?;
            }
            if let Some(above) = store.parent().filter(|above| above.exists()) {
                std::fs::rename(&remaining, store).context("replace", store)?;
                File::open(above).and_then(|above| above.sync_all()).context("sync", above)?;
            }
        }
        self.log.enter(Phase::Done)
    }

    /// The steps that an undo leaves standing: git objects added to a repository that has been
    /// used since, where a tag, a push or a stash may have come to need them.
    fn needed_objects(&self) -> FxHashSet<usize> {
        let time = self.log.plan.made_after().unwrap_or_default();
        let is_placed = |path: &[u8], found: &_| {
            self.log.placed.get(path) == Some(&Fingerprint::of(path, path, found))
        };
        let mut is_used = FxHashMap::default();
        let needed = self.steps().filter(|(_, step)| !step.has_old).filter(|(_, step)| {
            objects::repository_storing(&step.path).is_some_and(|repository| {
                *(is_used.entry(repository))
                    .or_insert_with(|| objects::is_used_since(repository, time, is_placed))
            })
        });
        needed.map(|(index, _)| index).collect()
    }

    /// The paths at which an undo would overwrite later work.
    pub fn edited_since(&self) -> Result<Vec<PathBuf>> {
        let mut edited = Vec::new();
        let mut seen = FxHashSet::default();
        let standing = self.needed_objects();
        for (_, step) in self.steps().filter(|(index, _)| !standing.contains(index)) {
            match self.edits_in(step, &step.path, &mut seen) {
                // Nothing can be put back where the folder is gone, or has become a symlink.
                Ok(_)
                    if step.has_old
                        && if_present(files::at(&step.path, |_, _| Ok(()))) == Ok(None) =>
                {
                    edited.push(as_path(&step.path).to_owned());
                }
                Ok(found) => edited.extend(found),
                Err(_) if self.is_below_closed_folder(&step.path) => {}
                Err(error) => return Err(error),
            }
        }
        // A moved file has no other copy, and an old one that comes back may have been unwanted.
        let needed = self.log.plan.moves.iter().map(|each| &each.to);
        let needed = needed
            .chain(self.steps().filter(|(_, s)| s.has_old && s.has_new).map(|(_, s)| &s.path));
        let removed =
            needed.filter(|path| !seen.contains(*path) && matches!(exists(path), Ok(false)));
        edited.extend(removed.map(|path| as_path(path).to_owned()));
        edited.sort();
        edited.dedup();
        Ok(edited)
    }

    fn is_below_closed_folder(&self, path: &[u8]) -> bool {
        let mut closed = self.log.plan.folders.iter().filter(|each| each.after.mode & 0o100 == 0);
        closed.any(|folder| below(path, &folder.path).is_some())
    }

    /// The files in a step's new tree, which is now at `top`, that the commit did not put there.
    fn edits_in(
        &self,
        step: &Step,
        top: &[u8],
        seen: &mut FxHashSet<Vec<u8>>,
    ) -> Result<Vec<PathBuf>> {
        let mut edited = Vec::new();
        files::walk(top, |now_at, found| {
            let path = [&step.path, &now_at[top.len()..]].concat();
            if self.log.placed.get(&path) != Some(&Fingerprint::of(&path, now_at, found)) {
                edited.push(as_path(&path).to_owned());
            }
            seen.insert(path);
            Ok(())
        })?;
        Ok(edited)
    }

    /// Takes back a finished commit, and puts the overlay at `store`.
    pub fn revert(&mut self, store: &Path, meter: &mut Meter) -> Result<()> {
        self.log.note_restore_to(store)?;
        if as_bytes(store) != self.log.plan.store {
            upkeep::unshare(&self.log.store_before())?;
        }
        self.log.enter(Phase::Fetching)?;
        self.unlock_folders()?;
        for each in &self.log.plan.moves {
            let kept = [self.log.kept(each.step), each.suffix.clone()].concat();
            if !matches!(exists(&kept), Ok(false)) {
                continue;
            }
            let copy = || {
                let found = files::at(&each.to, |folder, name| host::stat_at(folder, name))?;
                files::copy_one(&each.to, &found, &kept)
            };
            let restore = || files::link(&each.to, &kept).or_else(|_| copy());
            files::unlocked(split(&kept).0, restore).context("move back", as_path(&each.to))?;
        }
        self.fetch_old_files()?;
        self.enter(Phase::Reverting)?;
        self.roll_back(meter)
    }

    /// Brings each old file from the undo folder to beside its place.
    fn fetch_old_files(&self) -> Result<()> {
        let mut copier = Copier::default();
        for (index, _) in self.steps().filter(|(_, step)| step.has_old) {
            let (kept, old) = (self.log.kept(index), self.beside(index, Beside::Old));
            if exists(&kept)? && !exists(&old)? {
                match files::rename(&kept, &old) {
                    Err(error) if needs_copy(error) => {
                        copier.copy(&kept, &self.beside(index, Beside::Partial), &old)?;
                    }
                    moved => moved.context("move", as_path(&kept))?,
                }
            }
        }
        Ok(())
    }

    fn roll_back(&mut self, meter: &mut Meter) -> Result<()> {
        self.unlock_folders()?;
        if matches!(self.log.phase, Phase::Swapping | Phase::Reverting) {
            self.fetch_old_files()?;
            let standing = self.needed_objects();
            for (index, step) in self.steps() {
                let new = self.beside(index, Beside::New);
                if step.has_new && !standing.contains(&index) && !exists(&new)? {
                    if_present(files::rename(&step.path, &new))
                        .context("take back", as_path(&step.path))?;
                }
                meter.step();
            }
            self.enter(Phase::Withdrawn)?;
        }
        for (index, step) in self.steps() {
            let (old, new) = (self.beside(index, Beside::Old), self.beside(index, Beside::New));
            let edited = self.beside(index, Beside::Edited);
            // The user may have been at work between a cut and this recovery.
            let put_back = match files::rename(&old, &step.path) {
                Err(Errno::EEXIST) => {
                    files::rename(&step.path, &[&edited, &b"-later"[..]].concat())
                        .and_then(|()| files::rename(&old, &step.path))
                }
                other => other,
            };
            if_present(put_back).context("put back", as_path(&step.path))?;
            if self.log.phase == Phase::Withdrawn
                && !self.edits_in(step, &new, &mut FxHashSet::default())?.is_empty()
            {
                files::rename(&new, &edited).context("keep", as_path(&step.path))?;
                tracing::warn!(
                    "{:?} was edited during a commit: see {:?}",
                    as_path(&step.path),
                    as_path(&edited)
                );
            }
            remove_tree(&new)?;
        }
        self.set_folders(|folder| &folder.before)?;
        if self.log.phase == Phase::Withdrawn {
            self.sync()?;
        }
        let before = self.log.store_before();
        if let Some(store) = self.log.restore_to.as_deref().map(as_path).filter(|_| before.exists())
        {
            upkeep::remove(store)?;
            std::fs::rename(&before, store).context("restore", store)?;
        }
        self.log.remove()
    }

    pub fn unlock_folders(&self) -> Result<()> {
        for FolderChange { path, .. } in &self.log.plan.folders {
            let found = files::stat(path)?.filter(|found| found.kind() == Kind::Directory);
            if let Some(found) = found.filter(files::is_locked) {
                match files::set_mode(path, found.permissions() | 0o700) {
                    // It is another user's, and may be writable all the same.
                    Err(Errno::EPERM) => {}
                    other => other.context("unlock", as_path(path))?,
                }
            }
        }
        Ok(())
    }

    fn set_folders(&self, side: impl Fn(&FolderChange) -> &FolderStatus) -> Result<()> {
        for folder in self.log.plan.folders.iter().rev() {
            let (path, wanted) = (&folder.path, side(folder));
            let Some(found) = files::stat(path)?.filter(|found| found.kind() == Kind::Directory)
            else {
                continue;
            };
            let set = || {
                if (found.uid, found.gid) != wanted.owner
                    && folder.before.owner != folder.after.owner
                {
                    files::at(path, |above, name| files::set_owner(above, name, wanted.owner))?;
                }
                for (name, value) in &wanted.xattrs {
                    let opened = File::from(host::open(path, host::FOLDER_READ)?);
                    files::set_xattr(&opened, name, value.as_deref())?;
                }
                if found.permissions() == wanted.mode {
                    Ok(())
                } else {
                    files::set_mode(path, wanted.mode)
                }
            };
            set().context("set the mode of", as_path(path))?;
        }
        Ok(())
    }

    fn enter(&mut self, phase: Phase) -> Result<()> {
        self.sync()?;
        self.log.enter(phase)
    }

    fn sync(&self) -> Result<()> {
        let kept = self.log.kept(0);
        let folders = self.steps().map(|(_, step)| split(&step.path).0).chain([split(&kept).0]);
        let open = |path| {
            host::open(path, host::FOLDER_READ).and_then(|at| Ok((host::stat(&at)?.dev, at)))
        };
        let home = open(as_bytes(self.log.folder())).context("open", self.log.folder())?.0;
        let mut synced = FxHashSet::default();
        for path in folders.collect::<FxHashSet<_>>() {
            let Ok((device, folder)) = open(path) else { continue };
            // What crosses filesystems is copied, and those copies are not synced one by one.
            let outcome = if self.log.plan.is_small && device == home {
                nix::unistd::fsync(folder)
            } else if synced.insert(device) {
                nix::unistd::syncfs(folder)
            } else {
                Ok(())
            };
            outcome.context("sync", as_path(path))?;
        }
        if !synced.is_empty() && !synced.contains(&home) {
            let folder = self.log.folder();
            nix::unistd::syncfs(File::open(folder).context("open", folder)?)
                .context("sync", folder)?;
        }
        Ok(())
    }
}

/// A move is refused across filesystems, and for a read-only folder, whose `..` would change.
fn needs_copy(error: Errno) -> bool {
    matches!(error, Errno::EXDEV | Errno::EACCES)
}
