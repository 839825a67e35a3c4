//! Carrying out a plan, and taking it back.
//!
//! Every function here can be cut off anywhere and run again: each asks the filesystem what is
//! left to do in the log's phase. The filesystems are synced before each change of phase.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use rustc_hash::{FxHashMap, FxHashSet};

use super::log::{Fingerprint, FolderChange, FolderStatus, Phase, Placed, Step, TempFile, UndoLog};
use super::replaced::{Replaced, refuse};
use super::swap::Swap;
use super::{Meter, Progress, Recovery};
use crate::files::{self, Copier, exists, remove_tree};
use crate::git::install::Installer;
use crate::git::usage;
use crate::moving::{is_refused, rename_folder};
use crate::{Result, upkeep};
use vfs::bytes_path::{as_bytes, as_path, below, split};
use vfs::host::{self, if_present};
use vfs::store::contents::Contents;
use vfs::store::snapshot::Snapshot;
use vfs::store::{Context, StoreError, journal};
use vfs::{Kind, Stat};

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

    fn swaps(&self) -> impl Iterator<Item = Swap<'_>> {
        self.steps().map(|(index, _)| Swap::new(&self.log, index))
    }

    fn temp_path(&self, step: usize, what: TempFile) -> Vec<u8> {
        self.log.plan.temp_path(step, what)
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

    /// Swaps the staged files in, unless the user edits what they replace. When this returns,
    /// the commit stands.
    pub fn apply(
        &mut self,
        placed: Placed,
        replaced: Replaced,
        remaining_journal: u32,
        installer: &mut Installer,
        meter: &mut Meter,
    ) -> Result<()> {
        self.log.note_staged(placed, replaced, remaining_journal)?;
        // Staging can take long. Stopping here disturbs nothing, and names every conflict.
        self.check_old_files(|swap| &swap.step.path)?;
        self.enter(Phase::Swapping)?;
        let first_kept = self.log.kept(0);
        let keep = host::open(split(&first_kept).0, host::FOLDER_HANDLE);
        let keep = keep.context("open", self.log.folder())?;
        let mut beside = BTreeMap::new();
        for swap in self.swaps() {
            if swap.place(&keep)? {
                beside.insert(swap.old, swap.kept);
            }
            meter.step();
        }
        let mut copier = Copier::default();
        for (old, kept) in &beside {
            copier.copy(old, &[kept, &b".part"[..]].concat(), kept)?;
        }
        // Now, while a failure can still be rolled back.
        installer.place()?;
        self.set_folders(|folder| &folder.after)?;
        self.sync()?;
        // Last of all: a program that had opened a file writes to the one that was taken out.
        self.check_old_files(
            |swap| if beside.contains_key(&swap.old) { &swap.old } else { &swap.kept },
        )?;
        self.log.enter(Phase::Applied)
    }

    /// Fails if the old files, each at the path that `now_at` gives, are not as they were compared.
    fn check_old_files(&self, now_at: impl for<'s> Fn(&'s Swap) -> &'s [u8]) -> Result<()> {
        let Some(replaced) = &self.log.replaced else { return Ok(()) };
        let mut conflicts = Vec::new();
        for swap in self.swaps().filter(|swap| swap.step.has_old) {
            conflicts.extend(replaced.edits(&swap.step.path, now_at(&swap))?);
        }
        refuse(conflicts)
    }

    /// Tidies up after a commit that stands, and puts the remaining overlay in its store.
    pub fn finish(&mut self) -> Result<()> {
        self.unlock_folders()?;
        for (index, _) in self.steps().filter(|(_, step)| step.has_old) {
            let (old, kept) = (self.temp_path(index, TempFile::Old), self.log.kept(index));
            if self.log.phase == Phase::Fetching {
                remove_tree(&self.temp_path(index, TempFile::Partial))?;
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
            if !before.exists() {
                self.rename_store(store, "before", &before)?;
            }
            if let Some(above) = store.parent().filter(|above| above.exists()) {
                std::fs::rename(&remaining, store).context("replace", store)?;
                File::open(above).and_then(|above| above.sync_all()).context("sync", above)?;
            }
        }
        self.log.enter(Phase::Done)
    }

    fn rename_store(&self, from: &Path, name: &str, to: &Path) -> Result<()> {
        rename_folder(as_bytes(from), as_bytes(&self.log.store_in_transit(name)), as_bytes(to))
    }

    /// The steps that an undo leaves standing: objects that version 1 of the log added as files to a
    /// repository that has been used since, where a tag, a push or a stash may have come to need them.
    fn needed_objects(&self) -> FxHashSet<usize> {
        let time = self.log.plan.made_after().unwrap_or_default();
        let is_placed = |path: &[u8], found: &_| {
            self.log.placed.get(path) == Some(&Fingerprint::of(path, path, found))
        };
        let mut is_used = FxHashMap::default();
        let needed = self.steps().filter(|(_, step)| !step.has_old).filter(|(_, step)| {
            usage::repository_storing(&step.path).is_some_and(|repository| {
                *(is_used.entry(repository))
                    .or_insert_with(|| usage::is_used_since(repository, time, is_placed))
            })
        });
        needed.map(|(index, _)| index).collect()
    }

    /// The paths at which an undo would overwrite later work.
    pub fn edited_since(&self) -> Result<Vec<PathBuf>> {
        let mut edited = Vec::new();
        let mut seen = FxHashSet::default();
        let standing = self.needed_objects();
        for (index, step) in self.steps().filter(|(index, _)| !standing.contains(index)) {
            let walked = Swap::new(&self.log, index).walk_new(&step.path, |path, is_staged| {
                edited.extend((!is_staged).then(|| as_path(&path).to_owned()));
                seen.insert(path);
            });
            match walked {
                // Nothing can be put back where the folder is gone, or has become a symlink.
                Ok(())
                    if step.has_old
                        && if_present(files::at(&step.path, |_, _| Ok(()))) == Ok(None) =>
                {
                    edited.push(as_path(&step.path).to_owned());
                }
                Ok(()) => {}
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

    /// Fails if the undo folder has lost something that an undo would put back.
    pub fn check_saved_files(&self) -> Result<()> {
        let lost = |path: &[u8], saved: &[u8]| {
            let [path, saved] = [path, saved].map(|path| as_path(path).to_owned());
            Err(StoreError::SavedFileLost { path, saved }.into())
        };
        let plan = &self.log.plan;
        let moved: FxHashSet<Vec<u8>> = plan
            .moves
            .iter()
            .map(|it| [&plan.steps[it.step].path[..], &it.suffix].concat())
            .collect();
        for swap in self.swaps().filter(|swap| swap.step.has_old) {
            if !moved.contains(&swap.step.path) && !exists(&swap.kept)? {
                return lost(&swap.step.path, &swap.kept);
            }
        }
        let old_files = self.log.replaced.iter().flat_map(|replaced| &replaced.files);
        for (path, old) in old_files.filter(|(path, _)| !moved.contains(*path)) {
            let Some((step, suffix)) = plan.step_at(path) else { continue };
            let saved = [&self.log.kept(step), suffix].concat();
            // A folder that the user cannot enter was saved by a rename, and comes back by one.
            if files::stat(&saved).is_ok_and(|it| it.is_none_or(|it| !old.is_whole_in(&it))) {
                return lost(path, &saved);
            }
        }
        // Without the overlay, an undo would destroy the only copy of the guest's work.
        let before = self.log.store_before();
        let needed = self.log.replaced.as_ref().map_or(0, |replaced| replaced.content_files);
        let count = || Snapshot::read(&before, &Contents::open(&before)?);
        if !journal::path_in(&before).exists() || count()?.content_in_use().count() < needed {
            return lost(&plan.store, as_bytes(&before));
        }
        Ok(())
    }

    /// Whether the commit is on the host, or is certain to be.
    pub fn stands(&self) -> bool {
        self.log.phase.stands()
    }

    /// Begins to take back a finished commit, and to put the overlay at `store`. When this returns,
    /// [`Self::roll_back`] is all that is left.
    pub fn revert(&mut self, store: &Path, installer: &mut Installer) -> Result<()> {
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
        installer.place()?;
        self.enter(Phase::Reverting)
    }

    /// Brings each old file from the undo folder to beside its place.
    fn fetch_old_files(&self) -> Result<()> {
        let mut copier = Copier::default();
        for (index, _) in self.steps().filter(|(_, step)| step.has_old) {
            let (kept, old) = (self.log.kept(index), self.temp_path(index, TempFile::Old));
            if exists(&kept)? && !exists(&old)? {
                match files::rename(&kept, &old) {
                    Err(error) if is_refused(error) => {
                        copier.copy(&kept, &self.temp_path(index, TempFile::Partial), &old)?;
                    }
                    moved => moved.context("move", as_path(&kept))?,
                }
            }
        }
        Ok(())
    }

    pub fn roll_back(&mut self, meter: &mut Meter) -> Result<()> {
        self.unlock_folders()?;
        if matches!(self.log.phase, Phase::Swapping | Phase::Reverting) {
            self.fetch_old_files()?;
            let standing = self.needed_objects();
            for (index, swap) in self.swaps().enumerate() {
                if !standing.contains(&index) {
                    swap.withdraw()?;
                }
                meter.step();
            }
            self.enter(Phase::Withdrawn)?;
        }
        self.swaps().try_for_each(|swap| swap.put_back())?;
        if self.log.phase == Phase::Withdrawn {
            self.restore_folder_modes()?;
        }
        self.set_folders(|folder| &folder.before)?;
        if self.log.phase == Phase::Withdrawn {
            self.sync()?;
        }
        let before = self.log.store_before();
        if let Some(store) = self.log.restore_to.as_deref().map(as_path)
            && (before.exists() || self.log.store_in_transit("restored").exists())
        {
            upkeep::remove(store)?;
            self.rename_store(&before, "restored", store)?;
        }
        self.log.remove()
    }

    /// A folder that is moved piece by piece is writable meanwhile, and a cut leaves it so.
    fn restore_folder_modes(&self) -> Result<()> {
        let old_files = self.log.replaced.iter().flat_map(|replaced| &replaced.files);
        let mut folders: Vec<_> = old_files.filter(|(_, old)| old.is_folder()).collect();
        folders.sort_by(|one, other| other.0.cmp(one.0));
        for (path, old) in folders {
            let is_unlocked = |found: Stat| {
                found.mode != old.mode
                    && [old.mode | 0o700, libc::S_IFDIR | 0o700].contains(&found.mode)
            };
            if files::stat(path).is_ok_and(|found| found.is_some_and(is_unlocked)) {
                files::set_mode(path, old.mode).context("set the mode of", as_path(path))?;
            }
        }
        Ok(())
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
