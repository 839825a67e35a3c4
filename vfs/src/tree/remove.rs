//! Calls that take a name away: `unlink`, `rmdir` and `rename`.

use std::sync::atomic::Ordering;

use nix::errno::Errno;

use super::edit::{Edit, Slot};
use super::permission::{self, WRITE};
use super::walk::{Last, Parent};
use super::{At, Node, Vfs};
use crate::view::compiled::Appearance;
use crate::{Caller, DirEntry, Rename, Result};

impl Vfs {
    /// Removes a name of anything but a folder, and returns the file that had it.
    pub fn unlink(&self, caller: &Caller, at: &At) -> Result<Node> {
        let parent = self.parent(caller, at)?;
        let Last::Name(name) = parent.last else { return Err(Errno::EISDIR) };
        loop {
            let slot = self.slot(caller, &parent.folder, name)?;
            let node = slot.node.as_ref().ok_or(Errno::ENOENT)?;
            if parent.trailing_slash {
                return Err(if node.is_folder() { Errno::EISDIR } else { Errno::ENOTDIR });
            }
            self.check_remove(caller, &slot, node, false)?;
            self.check_not_mounted(&slot)?;
            self.freeze_around(caller, &slot)?;
            if self.detach(&slot, node, &[])? {
                return Ok(node.clone());
            }
        }
    }

    /// Removes an empty folder. One that holds only hidden files is empty.
    pub fn rmdir(&self, caller: &Caller, at: &At) -> Result<()> {
        let parent = self.parent(caller, at)?;
        let name = match parent.last {
            Last::Name(name) => name,
            Last::Dot => return Err(Errno::EINVAL),
            Last::DotDot => return Err(Errno::ENOTEMPTY),
            Last::Root => return Err(Errno::EBUSY),
        };
        loop {
            let slot = self.slot(caller, &parent.folder, name)?;
            let node = slot.node.as_ref().ok_or(Errno::ENOENT)?;
            self.check_remove(caller, &slot, node, true)?;
            self.check_not_mounted(&slot)?;
            let host_entries = self.host_entries(node)?;
            self.freeze_around(caller, &slot)?;
            if self.detach(&slot, node, &host_entries)? {
                return Ok(());
            }
        }
    }

    /// Empties a slot. Returns false if another call has changed it first.
    fn detach(&self, slot: &Slot, node: &Node, host_entries: &[DirEntry]) -> Result<bool> {
        if self.journal_is_due.load(Ordering::Relaxed) {
            match self.flush() {
                Err(Errno::ENOSPC | Errno::EDQUOT) => {}
                other => other?,
            }
        }
        let mut edit = self.edit_to_free_space();
        if !slot.is_current() {
            return Ok(false);
        }
        check_empty(node, host_entries)?;
        edit.open_folder(&slot.folder)?;
        edit.before_unlink(node);
        edit.set_entry(slot, None);
        edit.after_unlink(slot);
        drop(edit);
        self.notify(|watches| watches.removed(node, &slot.place()));
        Ok(true)
    }

    /// Moves a name, or swaps two. Moving a host folder copies nothing. Returns the file that it
    /// has replaced.
    pub fn rename(&self, caller: &Caller, from: &At, to: &At, how: Rename) -> Result<Option<Node>> {
        let (from, to) = (self.parent(caller, from)?, self.parent(caller, to)?);
        if from.folder.foreign().is_some() != to.folder.foreign().is_some() {
            return Err(Errno::EXDEV);
        }
        let (old_name, new_name) = match (from.last, to.last) {
            (Last::Name(old), Last::Name(new)) => (old, new),
            (Last::Name(_), _) if how == Rename::NoReplace => return Err(Errno::EEXIST),
            _ => return Err(Errno::EBUSY),
        };
        loop {
            let mut old = self.slot(caller, &from.folder, old_name)?;
            let node = old.node.clone().ok_or(Errno::ENOENT)?;
            let mut new = self.slot(caller, &to.folder, new_name)?;
            check_rename_paths(&node, &from, &new, &to, how)?;
            self.without_renames(|| check_no_loop(&old, &new, how))?;
            if old.node == new.node {
                return Ok(None);
            }
            self.check_rename_rights(caller, &old, &node, &new, how)?;
            let replaced = new.node.clone().filter(|_| how != Rename::Exchange);
            let host_entries = replaced.as_ref().map(|node| self.host_entries(node)).transpose()?;
            self.freeze_around(caller, &old)?;
            self.freeze_around(caller, &new)?;
            self.keep_if_persisted(caller, &node)?;
            self.save_base_under(&mut new, &node);
            if let (Some(other), Rename::Exchange) = (new.node.clone(), how) {
                self.keep_if_persisted(caller, &other)?;
                self.save_base_under(&mut old, &other);
            }

            let mut edit = self.edit()?;
            if !old.is_current() || !new.is_current() {
                continue;
            }
            check_no_loop(&old, &new, how)?;
            if let Some((replaced, host_entries)) = replaced.as_ref().zip(host_entries) {
                check_empty(replaced, &host_entries)?;
            }
            move_names(&mut edit, &old, &node, &new, how)?;
            drop(edit);
            self.notify(|watches| {
                let (from, to) = (old.place(), new.place());
                watches.moved(&node, &from, &to, replaced.as_ref());
                if let (Some(other), Rename::Exchange) = (&new.node, how) {
                    watches.moved(other, &to, &from, None);
                }
            });
            return Ok(replaced);
        }
    }

    fn check_rename_rights(
        &self,
        caller: &Caller,
        old: &Slot,
        node: &Node,
        new: &Slot,
        how: Rename,
    ) -> Result<()> {
        self.check_remove(caller, old, node, node.is_folder())?;
        match &new.node {
            None => drop(self.check_create(caller, &new.folder)?),
            Some(other) if how == Rename::Exchange => {
                self.check_remove(caller, new, other, other.is_folder())?;
            }
            Some(other) => self.check_remove(caller, new, other, node.is_folder())?,
        }
        let swapped = new.node.as_ref().filter(|_| how == Rename::Exchange);
        for moved in swapped.into_iter().chain([node]) {
            // Its `..` changes.
            if moved.is_folder() && old.folder != new.folder {
                self.check_access(caller.credentials, moved, &self.access_stat(moved)?, WRITE)?;
            }
        }
        self.check_not_mounted(old)?;
        self.check_not_mounted(new)
    }

    fn check_remove(
        &self,
        caller: &Caller,
        slot: &Slot,
        node: &Node,
        as_folder: bool,
    ) -> Result<()> {
        let (folder, victim) = (self.access_stat(&slot.folder)?, self.access_stat(node)?);
        self.check_access(caller.credentials, &slot.folder, &folder, WRITE | permission::SEARCH)?;
        permission::check_sticky(caller.credentials, &folder, &victim)?;
        match (as_folder, node.is_folder()) {
            (true, false) => Err(Errno::ENOTDIR),
            (false, true) => Err(Errno::EISDIR),
            _ if slot.folder.foreign().is_some() => Err(Errno::EPERM),
            _ => Ok(()),
        }
    }

    /// The sentry's files, the folders that hold them and private folders act as mount points.
    fn check_not_mounted(&self, slot: &Slot) -> Result<()> {
        let Some(node) = &slot.node else { return Ok(()) };
        let is_mount_point = node.foreign().is_some()
            || node.read().folder().is_ok_and(|folder| {
                let appearance =
                    folder.lower.as_ref().map(|l| self.lower.view.appearance(&l.scope));
                !folder.mounts.is_empty() || matches!(appearance, Some(Appearance::Private(_)))
            });
        if is_mount_point { Err(Errno::EBUSY) } else { Ok(()) }
    }
}

fn move_names(edit: &mut Edit, old: &Slot, node: &Node, new: &Slot, how: Rename) -> Result<()> {
    let swapped = new.node.as_ref().filter(|_| how == Rename::Exchange);
    edit.open_folder(&old.folder)?;
    edit.open_folder(&new.folder)?;
    for moved in swapped.into_iter().chain([node]) {
        edit.record(moved);
        if !moved.read().recorded {
            return Err(Errno::ENOENT);
        }
    }
    edit.before_move(old);
    swapped.iter().for_each(|_| edit.before_move(new));
    new.node.iter().for_each(|replaced| edit.before_unlink(replaced));
    // The new name is set first, so that a reader never finds it missing.
    edit.set_entry(new, Some(node));
    edit.set_entry(old, swapped);
    let mut relocate = |node: &Node, from: &Slot, to: &Slot| {
        edit.update(node, |state| {
            state.remove_place(&from.folder, &from.name);
            state.add_place(to.place());
            // A folder's listing holds its `..`.
            state.folder.iter_mut().for_each(|folder| folder.entries_changed());
        });
    };
    relocate(node, old, new);
    match swapped {
        Some(other) => relocate(other, new, old),
        None => edit.after_unlink(new),
    }
    Ok(())
}

fn check_rename_paths(
    node: &Node,
    from: &Parent,
    new: &Slot,
    to: &Parent,
    how: Rename,
) -> Result<()> {
    let named_by_new_path = match (&new.node, how) {
        (Some(_), Rename::NoReplace) => return Err(Errno::EEXIST),
        (None, Rename::Exchange) => return Err(Errno::ENOENT),
        (Some(other), Rename::Exchange) => other,
        _ => node,
    };
    if (from.trailing_slash && !node.is_folder())
        || (to.trailing_slash && !named_by_new_path.is_folder())
    {
        return Err(Errno::ENOTDIR);
    }
    Ok(())
}

/// Refuses to move a folder into itself or over one above it. The caller holds the edit lock.
fn check_no_loop(old: &Slot, new: &Slot, how: Rename) -> Result<()> {
    let holds = |outer: &Slot, inner: &Slot| {
        outer.node.as_ref().filter(|node| node.is_folder()).is_some_and(|outer| {
            std::iter::successors(Some(inner.folder.clone()), |at| Some(at.place()?.folder))
                .any(|above| above == *outer)
        })
    };
    if old.folder == new.folder {
        Ok(())
    } else if holds(old, new) {
        Err(Errno::EINVAL)
    } else if holds(new, old) {
        Err(if how == Rename::Exchange { Errno::EINVAL } else { Errno::ENOTEMPTY })
    } else {
        Ok(())
    }
}

fn check_empty(node: &Node, host_entries: &[DirEntry]) -> Result<()> {
    let state = node.read();
    let Ok(folder) = state.folder() else { return Ok(()) };
    let is_empty = folder.entries.values().all(|entry| entry.node.is_none())
        && host_entries.iter().all(|host| folder.entries.contains_key(&*host.name));
    if is_empty { Ok(()) } else { Err(Errno::ENOTEMPTY) }
}
