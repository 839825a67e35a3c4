//! Changing the tree and the journal together.
//!
//! An [`Edit`] holds the edit lock, so edits are serial, and what one logs is one frame: after a
//! crash a call has happened whole or not at all. It works in memory only. All that can fail
//! comes before its first visible change.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use nix::errno::Errno;
use parking_lot::MutexGuard;
use rustc_hash::FxHashMap;

use super::Vfs;
use super::cache::has_other_names;
use super::copy_up::SavedBase;
use super::node::{Cover, Entry, Name, Node, Place, State, remove_name};
use crate::bytes_path::join;
use crate::lower::Origin;
use crate::store::frames::Frames;
use crate::store::record::{Attributes, Identity, Number, Own, Record};
use crate::{Caller, Result, Time, host};

/// The buffered bytes of journal at which a call writes them out itself.
const JOURNAL_BUFFER: usize = 256 * 1024;

#[derive(Default)]
pub(super) struct EditState {
    pub frames: Frames,
    /// Changed host files with other names, which may have no entry to hold them.
    pub linked: FxHashMap<Number, Node>,
    last_stamp: Time,
}

/// A name in a folder, and what it stood for when it was looked up.
pub(super) struct Slot {
    pub folder: Node,
    pub name: Name,
    pub node: Option<Node>,
    /// The host's file, if the overlay had no entry.
    host_file: Option<Identity>,
    /// Its text, if that has been saved because it is about to be replaced.
    pub saved: Option<SavedBase>,
}

impl Slot {
    pub fn place(&self) -> Place {
        Place { folder: self.folder.clone(), name: Arc::clone(&self.name) }
    }

    /// Whether no other call has changed the name since. Meaningful under the edit lock.
    pub fn is_current(&self) -> bool {
        match self.folder.read().folder().ok().and_then(|folder| folder.entries.get(&self.name)) {
            Some(entry) => entry.node == self.node,
            None => self.node.is_none() || self.host_file.is_some(),
        }
    }

    /// The host file under this name, if it may still need saving as a merge base.
    pub fn unsaved_origin(&self) -> Option<Origin> {
        let state = self.folder.read();
        let folder = state.folder().ok()?;
        let entry = folder.entries.get(&self.name);
        let unsaved = entry.map_or(self.host_file.is_some(), |e| e.cover == Cover::Unsaved);
        let lower = folder.lower.as_ref().filter(|_| unsaved)?;
        Some(Origin { folder: Arc::clone(lower), name: Arc::clone(&self.name) })
    }
}

pub(super) struct Edit<'a> {
    vfs: &'a Vfs,
    edits: MutexGuard<'a, EditState>,
    pub now: Time,
}

impl Vfs {
    /// Looks up a name that a call means to change.
    pub(super) fn slot(&self, caller: &Caller, folder: &Node, name: &[u8]) -> Result<Slot> {
        let mut slot = Slot {
            folder: folder.clone(),
            name: name.into(),
            node: None,
            host_file: None,
            saved: None,
        };
        if let Some(foreign) = folder.foreign() {
            slot.node = host::if_present(foreign.lookup(caller, name))?;
            return Ok(slot);
        }
        let found = self.find(caller.credentials, folder, name, host::ticks())?;
        if let Some(node) = found.node.as_ref().filter(|_| found.from_host) {
            let (mut stat, recorded) = {
                let state = node.read();
                (*state.stat(), state.recorded)
            };
            if recorded {
                // It was changed under another of its names, so its status is not the host's.
                let lower = folder.read().folder()?.lower.clone().ok_or(Errno::ENOENT)?;
                stat = self.lower.stat(&lower, name)?.unwrap_or(stat);
            }
            slot.host_file = Some(Identity::of(&stat));
        }
        slot.node = found.node;
        Ok(slot)
    }

    pub(super) fn edit(&self) -> Result<Edit<'_>> {
        if self.journal_is_due.load(Ordering::Relaxed) {
            self.flush()?;
        }
        Ok(self.edit_to_free_space())
    }

    /// An edit that goes ahead even if the journal cannot be written, as on a full disk.
    pub(super) fn edit_to_free_space(&self) -> Edit<'_> {
        self.deliver_real_events();
        let clock = host::next_file_stamp();
        let mut edits = self.edits.lock();
        // Another thread may have read the clock later and got here first.
        if clock > edits.last_stamp || clock.seconds != edits.last_stamp.seconds {
            edits.last_stamp = clock;
        }
        Edit { vfs: self, now: edits.last_stamp, edits }
    }
}

impl Edit<'_> {
    pub fn log(&mut self, record: &Record) {
        self.edits.frames.push(record);
    }

    /// Records a folder whose entries are about to change.
    pub fn open_folder(&mut self, folder: &Node) -> Result<()> {
        self.record(folder);
        let state = folder.read();
        if state.recorded && !state.unlinked { Ok(()) } else { Err(Errno::ENOENT) }
    }

    /// Records a clean node and the folders above it. A node that has no name stays unrecorded,
    /// since nothing about it outlasts the run.
    pub fn record(&mut self, node: &Node) {
        let mut chain = Vec::new();
        let mut at = node.clone();
        loop {
            let state = at.read();
            if state.recorded {
                break;
            }
            let (place, unlinked) = (state.places.last().cloned(), state.unlinked);
            drop(state);
            let is_taken = |place: &Place| {
                place.folder.read().folder().is_ok_and(|f| f.entries.contains_key(&place.name))
            };
            if unlinked || place.as_ref().is_some_and(is_taken) {
                return;
            }
            chain.push((at, place.clone()));
            let Some(place) = place else { break };
            at = place.folder;
        }
        for (node, place) in chain.into_iter().rev() {
            let identity = Identity::of(node.read().stat());
            self.introduce(&node);
            if let Some(place) = place {
                self.put_entry(&place, Some(&node), Some(identity), Cover::Unsaved);
            }
        }
    }

    /// Gives a node its number and its first record.
    pub fn introduce(&mut self, node: &Node) {
        let mut state = node.write();
        if state.number == 0 {
            state.number = self.vfs.contents.new_number();
        }
        state.recorded = true;
        self.vfs.budget.charge_node(&mut state);
        if state.origin.is_some() && has_other_names(state.stat()) {
            state.attributes.own.insert(Own::LINKS);
            self.edits.linked.insert(state.number, node.clone());
        }
        self.log_node(&state, state.origin.as_ref().map(Origin::path).as_deref());
    }

    fn log_node(&mut self, state: &State, origin: Option<&[u8]>) {
        self.log(&Record::Node {
            node: state.number,
            origin,
            target: state.target.as_deref(),
            attributes: self.for_journal(state),
        });
        for (name, value) in &state.xattrs {
            self.log(&Record::Xattr { node: state.number, name, value: value.as_deref() });
        }
    }

    /// Has the journal say that a recorded node came from `origin`. The live node stays as it is.
    pub fn log_with_origin(&mut self, node: &Node, origin: Option<&[u8]>) {
        let state = node.read();
        self.log_node(&state, origin);
        let entries = state.folder.iter().flat_map(|folder| &folder.entries);
        let entries: Vec<_> =
            entries.map(|(name, it)| (name.clone(), it.node.clone(), it.cover)).collect();
        let folder = state.number;
        drop(state);
        for (name, node, cover) in entries {
            let node = node.map(|node| node.read().number);
            self.log(&Record::Entry { folder, name: &name, node, covers: cover != Cover::Nothing });
        }
    }

    /// Says that the host has a file under an entry's name.
    pub fn cover(&mut self, Place { folder, name }: &Place, cover: Cover) {
        let mut state = folder.write();
        let Some(entry) = state.folder_mut().ok().and_then(|it| it.entries.get_mut(name)) else {
            return;
        };
        entry.cover = cover;
        let (node, folder) = (entry.node.clone(), state.number);
        drop(state);
        let node = node.map(|node| node.read().number);
        self.log(&Record::Entry { folder, name, node, covers: true });
    }

    /// Leaves a name that was removed to the host again.
    pub fn drop_entry(&mut self, Place { folder, name }: &Place) {
        let mut state = folder.write();
        state.withdraw_name(name);
        let number = state.number;
        let Ok(folder) = state.folder_mut() else { return };
        if folder.entries.get(name).is_some_and(|entry| entry.node.is_none()) {
            remove_name(&mut folder.entries, name);
            folder.cache.remove(name);
            folder.entries_changed();
            self.log(&Record::Entry { folder: number, name, node: None, covers: false });
        }
    }

    fn for_journal(&self, state: &State) -> Attributes {
        Attributes { stat: self.vfs.lower.owners.to_host(*state.stat()), ..state.attributes }
    }

    /// Changes a node's attributes and its ctime.
    pub fn update(&mut self, node: &Node, change: impl FnOnce(&mut State)) {
        let now = self.now;
        self.record(node);
        self.update_quietly(node, |state| {
            state.attributes.stat.ctime = now;
            change(state);
        });
    }

    /// Changes a node without recording it or stamping it.
    pub fn update_quietly(&mut self, node: &Node, change: impl FnOnce(&mut State)) {
        let mut state = node.write();
        change(&mut state);
        if state.recorded && state.stat().nlink == 0 {
            state.recorded = false;
            self.edits.linked.remove(&state.number);
            self.log(&Record::Forget { node: state.number });
        } else if state.recorded {
            self.log(&Record::Attributes {
                node: state.number,
                attributes: self.for_journal(&state),
            });
        }
    }

    /// Makes a slot's name stand for a recorded node, or for nothing. Link counts and places
    /// are the caller's to change.
    pub fn set_entry(&mut self, slot: &Slot, node: Option<&Node>) {
        let cover = if node.is_some() { Cover::Saved } else { Cover::Unsaved };
        self.put_entry(&slot.place(), node, slot.host_file, cover);
        if let Some(saved) = &slot.saved {
            self.log(&saved.record());
        }
        let subfolders = |node: Option<&Node>| i64::from(node.is_some_and(Node::is_folder));
        let gained = subfolders(node) - subfolders(slot.node.as_ref());
        let now = self.now;
        self.update(&slot.folder, |State { attributes, .. }| {
            attributes.own.insert(Own::MTIME);
            attributes.stat.mtime = now;
            attributes.subfolders = attributes.subfolders.saturating_add(gained);
            // A count of one means that the filesystem does not count subfolders.
            if attributes.stat.nlink >= 2 {
                attributes.stat.nlink = attributes.stat.nlink.saturating_add_signed(gained).max(2);
            }
        });
    }

    fn put_entry(
        &mut self,
        place: &Place,
        node: Option<&Node>,
        host_file: Option<Identity>,
        cover: Cover,
    ) {
        let number = node.map(|node| node.read().number);
        let mut state = place.folder.write();
        state.withdraw_name(&place.name);
        let folder_number = state.number;
        let Ok(folder) = state.folder_mut() else { return };
        let name = &place.name;
        let cover = match (folder.entries.get(name), host_file, &folder.lower) {
            (Some(entry), ..) if entry.cover == Cover::Unsaved => cover,
            (Some(entry), ..) => entry.cover,
            (None, Some(identity), Some(lower)) => {
                let identity = identity.as_base();
                self.log(&Record::Base { path: &join(&lower.path, name), identity });
                cover
            }
            (None, ..) => Cover::Nothing,
        };
        let covers = cover != Cover::Nothing;
        if node.is_some() || covers {
            let _charge = self.vfs.budget.charge_entry(name);
            folder.entries.insert(Arc::clone(name), Entry { node: node.cloned(), cover, _charge });
        } else {
            remove_name(&mut folder.entries, name);
        }
        folder.cache.remove(name);
        folder.entries_changed();
        self.log(&Record::Entry { folder: folder_number, name, node: number, covers });
    }

    /// Notes the time, if the slot holds a host folder that is about to leave its own place.
    pub fn before_move(&mut self, slot: &Slot) {
        let Some(node) = slot.node.as_ref().filter(|node| node.is_folder()) else { return };
        let lower = slot.folder.read().folder().ok().and_then(|folder| folder.lower.clone());
        let state = node.read();
        if let Some(path) = lower.map(|lower| join(&lower.path, &slot.name))
            && state.origin.as_ref().is_some_and(|origin| origin.path() == path)
        {
            self.log(&Record::Base { path: &path, identity: Identity::of(state.stat()).as_base() });
        }
    }

    /// Prepares for a node to lose a name. One that will be gone for good needs no record.
    pub fn before_unlink(&mut self, node: &Node) {
        if has_other_names(node.read().stat()) {
            self.record(node);
        }
    }

    /// Accounts for the slot's node having lost that name.
    pub fn after_unlink(&mut self, slot: &Slot) {
        let Some(node) = &slot.node else { return };
        let now = self.now;
        self.update_quietly(node, |state| {
            state.remove_place(&slot.folder, &slot.name);
            let known_names = if state.unlinked { 0 } else { state.places.len() as u64 };
            let stat = &mut state.attributes.stat;
            stat.ctime = now;
            stat.nlink = stat.nlink.saturating_sub(1).max(known_names);
            if let Some(folder) = &mut state.folder {
                stat.nlink = 0;
                folder.take_children().for_each(drop);
                folder.entries_changed();
            }
        });
    }
}

impl Drop for Edit<'_> {
    fn drop(&mut self) {
        self.edits.frames.seal();
        if self.edits.frames.len() >= JOURNAL_BUFFER {
            self.vfs.journal_is_due.store(true, Ordering::Relaxed);
        }
    }
}
