//! One step of a plan: putting its new file in place, and taking it out again.
//!
//! A file is exchanged with its replacement, so that its name is never missing, and what came out
//! is checked afterwards. The user may write at any moment, also between a cut and the recovery.
//! So nothing is removed unless it is as the commit staged it, and a file that the user has
//! written keeps its name.

use std::os::fd::OwnedFd;

use nix::errno::Errno;
use vfs::bytes_path::{as_path, split};
use vfs::host::{self, if_present};
use vfs::store::Context;
use vfs::{Kind, Stat};

use super::log::{Fingerprint, Phase, Step, TempFile, UndoLog};
use super::replaced::{conflict, refuse};
use crate::files::{self, exists, remove_tree};
use crate::moving::{is_refused, move_tree};
use crate::{ConflictReason, Result};

pub struct Swap<'a> {
    log: &'a UndoLog,
    index: usize,
    pub step: &'a Step,
    new: Vec<u8>,
    pub old: Vec<u8>,
    pub kept: Vec<u8>,
}

impl<'a> Swap<'a> {
    pub fn new(log: &'a UndoLog, index: usize) -> Swap<'a> {
        let [new, old] = [TempFile::New, TempFile::Old].map(|what| log.plan.temp_path(index, what));
        Swap { log, index, step: &log.plan.steps[index], new, old, kept: log.kept(index) }
    }

    /// Whether the two files are exchanged. After a cut, only their status tells which is which,
    /// so it must differ. A log of version 1 lists no replaced files, and exchanged none.
    fn exchanges(&self) -> bool {
        let old = self.log.replaced.as_ref().and_then(|all| all.files.get(&self.step.path));
        match (old, self.log.placed.get(&self.step.path)) {
            (Some(old), Some(&Fingerprint::File { mode, size, mtime })) => {
                !old.is_folder() && (old.mode, old.size, old.mtime) != (mode, size, mtime)
            }
            _ => false,
        }
    }

    /// Puts the new file in place. The old one goes to `undo_folder`, or else stays beside its
    /// place: returns whether it did that.
    pub fn place(&self, undo_folder: &OwnedFd) -> Result<bool> {
        let path = as_path(&self.step.path);
        let (above, name) = split(&self.step.path);
        let folder = host::open(above, host::FOLDER_HANDLE).context("replace", path)?;
        let [new, old, kept] = [&self.new, &self.old, &self.kept].map(|path| split(path).1);
        let mut is_exchanged = false;
        let mut is_beside = false;
        if self.step.has_old {
            self.check_old(&folder, name)?;
            is_exchanged = self.exchanges()
                && files::exchange_at(&folder, new, name).context("replace", path)?;
            if is_exchanged && let Err(edited) = self.check_old(&folder, new) {
                files::exchange_at(&folder, new, name).context("put back", path)?;
                return Err(edited);
            }
            let (outgoing, from) =
                if is_exchanged { (new, &self.new) } else { (name, &self.step.path) };
            match files::rename_at(&folder, outgoing, undo_folder, kept) {
                Err(error) if is_refused(error) => {
                    move_tree(from, &self.old)?;
                    is_beside = files::rename_at(&folder, old, undo_folder, kept).is_err();
                }
                moved => moved.context("replace", path)?,
            }
        }
        if self.step.has_new && !is_exchanged {
            match files::rename_at(&folder, new, &folder, name) {
                Err(Errno::EEXIST) => self.stop(ConflictReason::Created)?,
                placed => placed.context("replace", path)?,
            }
        }
        Ok(is_beside)
    }

    /// Fails unless `name` is the old file as it was compared.
    fn check_old(&self, folder: &OwnedFd, name: &[u8]) -> Result<()> {
        let path = &self.step.path;
        let old = self.log.replaced.as_ref().and_then(|all| all.files.get(path));
        match if_present(host::stat_at(folder, name)).context("inspect", as_path(path))? {
            None => self.stop(ConflictReason::Removed),
            Some(now) if old.is_some_and(|old| old.is(path, &now)) => Ok(()),
            Some(_) => self.stop(ConflictReason::Changed),
        }
    }

    fn stop(&self, reason: ConflictReason) -> Result<()> {
        refuse(vec![conflict(&self.step.path, reason)])
    }

    /// The first half of taking a step back: the new file goes, unless it is to be exchanged.
    /// The old one must have been fetched from the undo folder.
    pub fn withdraw(&self) -> Result<()> {
        let path = &self.step.path;
        let has_old = exists(&self.old)?;
        if self.exchanges() {
            if !has_old && exists(&self.new)? && !self.is_staged(&self.new)? {
                // The cut came just after the exchange.
                files::rename(&self.new, &self.old).context("take back", as_path(path))?;
            }
            return Ok(());
        }
        // An undo may have been cut off in the middle of moving a folder piece by piece.
        let is_placed = self.log.phase == Phase::Reverting || !exists(&self.new)?;
        if !self.step.has_new || !is_placed || !exists(path)? {
            return Ok(());
        }
        if self.step.has_old && !has_old {
            tracing::warn!("{:?} stays as committed: its saved version is gone", as_path(path));
        } else if self.is_staged(path)? {
            move_tree(path, &self.new)?;
        } else if !self.step.has_old {
            tracing::warn!("{:?} was edited during a commit or undo, and stays", as_path(path));
        }
        Ok(())
    }

    /// The second half: the old file comes back, and the temporary names go.
    pub fn put_back(&self) -> Result<()> {
        let path = &self.step.path;
        if self.exchanges() && exists(&self.old)? {
            self.exchange_back()?;
        }
        if exists(&self.old)? {
            move_tree(&self.old, path)?;
            self.set_aside(&self.old, TempFile::Earlier)?;
        }
        // A moved file is staged as a second name of the user's own.
        let has_other_name = |found: Stat| found.kind() != Kind::Directory && found.nlink > 1;
        if self.log.phase == Phase::Withdrawn
            && files::stat(&self.new)?.is_some_and(|found| !has_other_name(found))
            && !self.is_staged(&self.new)?
        {
            self.set_aside(&self.new, TempFile::Edited)?;
        }
        remove_tree(&self.new)
    }

    /// Leaves something at the old file's temporary name only if that is still to be moved.
    fn exchange_back(&self) -> Result<()> {
        let path = &self.step.path;
        let exchange = || {
            files::at(path, |folder, name| files::exchange_at(folder, split(&self.old).1, name))
                .context("put back", as_path(path))
        };
        if !self.is_staged(&self.old)? && self.is_staged(path)? {
            if !exchange()? {
                return move_tree(path, &self.new);
            } else if !self.is_staged(&self.old)? {
                // The user wrote between the check and the exchange.
                exchange()?;
            }
        }
        if self.is_staged(&self.old)? { remove_tree(&self.old) } else { Ok(()) }
    }

    /// Gives what is left at a temporary name one that lasts, and tells the user.
    fn set_aside(&self, temporary: &[u8], what: TempFile) -> Result<()> {
        let (path, lasting) = (as_path(&self.step.path), self.log.plan.temp_path(self.index, what));
        if exists(temporary)? {
            move_tree(temporary, &lasting)?;
            tracing::warn!(
                "{path:?} was edited during a commit or undo; its other version is {:?}",
                as_path(&lasting)
            );
        }
        Ok(())
    }

    /// Whether there is something at `top`, and all of it is as the commit staged it.
    fn is_staged(&self, top: &[u8]) -> Result<bool> {
        let mut is_staged = None;
        self.walk_new(top, |_, is_same| is_staged = Some(is_same && is_staged != Some(false)))?;
        Ok(is_staged == Some(true))
    }

    /// Visits the step's new tree, which is now at `top`, with each file's own path and whether
    /// the commit staged it so.
    pub fn walk_new(&self, top: &[u8], mut visit: impl FnMut(Vec<u8>, bool)) -> Result<()> {
        files::walk(top, |now_at, found| {
            let path = [&self.step.path, &now_at[top.len()..]].concat();
            let now = Fingerprint::of(&path, now_at, found);
            let is_same = self.log.placed.get(&path) == Some(&now);
            visit(path, is_same);
            Ok(())
        })
    }
}
