//! Freezing a group of host files before the guest first changes one of them.
//!
//! The copying is done under `freezing` alone, which comes before every other lock.

use std::time::Duration;

use super::edit::Slot;
use super::{Node, Vfs};
use crate::bytes_path::{join, names, split};
use crate::store::copier::Copier;
use crate::store::frozen::Group;
use crate::{Caller, FileId, Result};

/// How often the group is gone through while the host keeps changing it. The last pass stands.
const MOST_PASSES: u32 = 20;
const PAUSE: Duration = Duration::from_millis(25);

impl Node {
    /// Whether the real file `id` is its frozen copy in the store.
    pub fn has_frozen_copy(&self, id: FileId) -> bool {
        self.read().frozen_copy.as_deref() == Some(&id)
    }
}

impl Vfs {
    /// Names the files that are frozen together.
    pub fn with_group(mut self, group: Group) -> Vfs {
        self.group = group;
        self
    }

    /// Call it before changing what a slot's name stands for.
    pub(super) fn freeze_around(&self, caller: &Caller, slot: &Slot) -> Result<()> {
        let lower = slot.folder.read().folder().ok().and_then(|folder| folder.lower.clone());
        lower.map_or(Ok(()), |lower| self.freeze_group_of(caller, &lower.path, &slot.name))
    }

    /// Call it before changing a file's content.
    pub(super) fn freeze_with(&self, caller: &Caller, node: &Node) -> Result<()> {
        let origin = node.read().origin.clone();
        origin.map_or(Ok(()), |at| self.freeze_group_of(caller, &at.folder.path, &at.name))
    }

    fn freeze_group_of(&self, caller: &Caller, folder: &[u8], name: &[u8]) -> Result<()> {
        let Group { members, locks, .. } = &self.group;
        if !names(folder).chain([name]).any(|name| members.contains(name))
            || self.lower.is_frozen(folder, name)
        {
            return Ok(());
        }
        let Some(top) = self.group_folder(folder, name)? else { return Ok(()) };
        (caller.before_slow_work)();
        let _freezing = self.freezing.lock();
        if self.lower.is_frozen(folder, name) {
            return Ok(());
        }
        let is_wanted = |path: &[u8]| {
            let (folder, name) = split(path);
            !locks.contains(name) && (folder != top || members.contains(name))
        };
        let mut copier = Copier::new(&self.lower, &self.contents);
        for pass in 1..=MOST_PASSES {
            // Only the members count: a writer's other files change their folder.
            let changed = copier.pass(&self.paths_in(&top, is_wanted)?, is_wanted);
            if changed.map_err(|(error, _)| error)?.is_none() && !self.is_locked(&top) {
                break;
            } else if pass > 1 {
                std::thread::sleep(PAUSE);
            }
        }
        let mut frozen = copier.finish();
        frozen.add_group(&top, self.group.frozen_names());
        let mut edit = self.edit().inspect_err(|_| frozen.remove_content(&self.contents))?;
        frozen.records(|record| edit.log(record));
        self.lower.freeze(frozen);
        Ok(())
    }

    fn paths_in(&self, top: &[u8], is_wanted: impl Fn(&[u8]) -> bool) -> Result<Vec<Vec<u8>>> {
        let entries = self.lower.list(&self.lower.folder_at(top))?;
        let paths = entries.iter().map(|entry| join(top, &entry.name));
        Ok(paths.filter(|path| is_wanted(path)).collect())
    }

    /// The topmost folder in which `name`, or a folder above it, is a member of a group.
    fn group_folder(&self, folder: &[u8], name: &[u8]) -> Result<Option<Vec<u8>>> {
        let mut path = b"/".to_vec();
        for name in names(folder).chain([name]) {
            if self.group.members.contains(name) && self.has_markers(&path)? {
                return Ok(Some(path));
            }
            path = join(&path, name);
        }
        Ok(None)
    }

    fn has_markers(&self, path: &[u8]) -> Result<bool> {
        let folder = self.lower.folder_at(path);
        for marker in &self.group.markers {
            if self.lower.stat(&folder, marker.as_bytes())?.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether a writer on the host is between two of the group's files.
    fn is_locked(&self, path: &[u8]) -> bool {
        let entries = self.lower.list(&self.lower.folder_at(path)).unwrap_or_default();
        entries.iter().any(|entry| self.group.locks.contains(&entry.name))
    }
}
