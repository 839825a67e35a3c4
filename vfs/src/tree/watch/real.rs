//! The real inotify watches, and turning their events into the guest's.

use std::os::unix::ffi::OsStrExt;

use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags as Mask, InotifyEvent, WatchDescriptor};

use super::ADD_TO_MASK;
use super::hub::Watches;
use crate::Result;
use crate::lower::Origin;
use crate::store::contents::Contents;
use crate::tree::node::WeakNode;
use crate::tree::{Node, Vfs};
use crate::view::compiled::Appearance;

/// What happens through descriptors. Opens are reported by the tree, which sees only the guest's.
const THROUGH_DESCRIPTORS: Mask =
    Mask::IN_ACCESS.union(Mask::IN_MODIFY).union(Mask::IN_ATTRIB).union(Mask::IN_CLOSE);
const READS: Mask = Mask::IN_ACCESS.union(Mask::IN_CLOSE_NOWRITE);
/// Keeps the cookies of the host's renames apart from the guest's.
const HOST_COOKIE: u32 = 1 << 31;
/// The most reads in a row, so that a busy writer cannot keep a call waiting.
const MAX_READS: usize = 256;

impl Watches {
    /// Sets up the real watches that reporting `mask` on `node` needs.
    pub(super) fn watch_for_real(&mut self, vfs: &Vfs, node: &Node, mask: Mask) -> Result<()> {
        let inotify = &self.signals.inotify;
        if mask.intersects(THROUGH_DESCRIPTORS) {
            let mask = mask & THROUGH_DESCRIPTORS | ADD_TO_MASK;
            let earlier = self.contents.replace(inotify.add_watch(&vfs.contents.path, mask)?);
            self.content_events = earlier.map_or(mask, |_| self.content_events | mask);
        }
        let origin = if node.is_stored() { None } else { node.read().origin.clone() };
        let follows_host = |Origin { folder, name }: &&Origin| {
            vfs.lower.appearance(folder, name) == Appearance::Shown
                && !vfs.lower.is_frozen(&folder.path, name)
        };
        let Some(origin) = origin.as_ref().filter(follows_host) else { return Ok(()) };
        let mask = mask & (Mask::IN_ALL_EVENTS - Mask::IN_OPEN);
        let mask = mask | Mask::IN_DELETE_SELF | Mask::IN_DONT_FOLLOW | ADD_TO_MASK;
        let real = match inotify.add_watch(&*vfs.lower.locate_origin(origin), mask) {
            // The host has nothing there that the guest could see change.
            Err(Errno::ENOENT | Errno::ENOTDIR | Errno::EACCES | Errno::ENAMETOOLONG) => {
                return Ok(());
            }
            other => other?,
        };
        if self.nodes.get_mut(node).is_some_and(|watched| watched.real.replace(real) != Some(real))
        {
            self.origins.entry(real).or_default().push(node.downgrade());
        }
        Ok(())
    }

    /// Removes the real watches that nothing needs now that a node is no longer watched.
    pub(super) fn release_real_watches(&mut self, its_own: Option<WatchDescriptor>) {
        let is_needed =
            |node: &WeakNode| node.upgrade().is_some_and(|node| self.nodes.contains_key(&node));
        let its_own = its_own
            .filter(|real| !self.origins.get(real).is_some_and(|all| all.iter().any(is_needed)));
        for real in its_own.into_iter().chain(self.contents.take_if(|_| self.nodes.is_empty())) {
            self.origins.remove(&real);
            // The kernel removes a watch by itself when its file goes.
            _ = self.signals.inotify.rm_watch(real);
        }
    }

    pub(super) fn read_real_events(&mut self, vfs: &Vfs) {
        for _ in 0..MAX_READS {
            let Ok(events) = self.signals.inotify.read_events() else { break };
            events.into_iter().for_each(|event| self.translate(vfs, event));
        }
    }

    fn translate(&mut self, vfs: &Vfs, event: InotifyEvent) {
        let name = event.name.as_deref().map(OsStrExt::as_bytes);
        if event.mask.contains(Mask::IN_Q_OVERFLOW) {
            return self.overflowed();
        }
        if Some(event.wd) == self.contents {
            let known = |number| vfs.opened.lock().get(&number)?.upgrade();
            let node = name.and_then(Contents::number).and_then(known);
            return node.iter().for_each(|node| self.happened(node, event.mask));
        }
        // The tree itself reads the host's folders.
        if event.mask.contains(Mask::IN_ISDIR) && event.mask.intersects(READS) {
            return;
        }
        let nodes = self.origins.get(&event.wd).into_iter().flatten().filter_map(WeakNode::upgrade);
        for node in nodes.collect::<Vec<_>>() {
            match name {
                Some(name) => self.host_changed_entry(vfs, &node, name, &event),
                None if node.is_stored() => {}
                None => {
                    vfs.distrust(&node);
                    node.write().expires = 0;
                    if event.mask.intersects(Mask::IN_DELETE_SELF | Mask::IN_UNMOUNT) {
                        self.ended(&node);
                    } else {
                        self.send(&node, event.mask, 0, b"", false);
                    }
                }
            }
        }
    }

    fn host_changed_entry(&mut self, vfs: &Vfs, node: &Node, name: &[u8], event: &InotifyEvent) {
        let (lower, child, is_overridden) = {
            let mut state = node.write();
            state.withdraw_name(name);
            let Ok(folder) = state.folder_mut() else { return };
            let Some(lower) = folder.lower.clone() else { return };
            let entry = folder.entries.get(name).map(|entry| entry.node.clone());
            let cached = folder.cache.get_mut(name).map(|cached| {
                // Whoever hears of a change will look at once, and must not get the old answer.
                cached.expires = 0;
                cached.node.clone()
            });
            folder.entries_changed();
            state.expires = 0;
            (lower, entry.clone().or(cached).flatten(), entry.is_some())
        };
        let follows_host = child.is_some_and(|child| {
            let mut state = child.write();
            state.expires = 0;
            state
                .folder
                .iter()
                .flat_map(|folder| &folder.lower)
                .for_each(|at| vfs.lower.distrust(at));
            let is_in_place = state
                .origin
                .as_ref()
                .is_some_and(|at| *at.name == *name && at.folder.path == lower.path);
            is_in_place && !state.is_stored()
        });
        if (follows_host || !is_overridden)
            && vfs.lower.appearance(&lower, name) != Appearance::Absent
            && !vfs.lower.is_frozen(&lower.path, name)
        {
            let cookie = if event.cookie == 0 { 0 } else { event.cookie | HOST_COOKIE };
            self.send(node, event.mask, cookie, name, false);
        }
    }
}
