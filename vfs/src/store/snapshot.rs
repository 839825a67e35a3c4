//! A journal, replayed into plain data.
//!
//! The live tree is built from a snapshot, and review works on one. The sentry writes the
//! journal, so nothing in it is trusted: names and paths are checked, and a snapshot that has
//! been read is a tree in which every entry leads to a node and every stored file has content.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::Path;

use rustc_hash::{FxHashMap, FxHashSet};

use super::contents::Contents;
use super::frames::{Frames, each_value};
use super::frozen::{Frozen, FrozenFile};
use super::record::{Attributes, Identity, JOURNAL_FORMAT, Number, Own, ROOT, Record, Xattrs};
use super::{StoreError, journal};
use crate::bytes_path::{is_normal, is_valid_name};
use crate::{Kind, View};

/// Far above any number that a real overlay reaches, and low enough to make an inode number of.
const NUMBER_LIMIT: Number = 1 << 48;
/// A project and its git folders make three.
const MOST_TREES: usize = 16;

#[derive(Clone, Debug, Default)]
pub struct SavedNode {
    pub origin: Option<Box<[u8]>>,
    pub target: Option<Box<[u8]>>,
    pub attributes: Attributes,
    pub xattrs: Xattrs,
    pub entries: BTreeMap<Box<[u8]>, SavedEntry>,
}

impl SavedNode {
    pub fn kind(&self) -> Kind {
        self.attributes.stat.kind()
    }

    pub fn owns(&self, what: Own) -> bool {
        self.attributes.own.intersects(what)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct SavedEntry {
    pub node: Option<Number>,
    pub covers: bool,
}

/// The version of a host file that a change started from.
#[derive(Clone, Copy, Debug)]
pub struct Base {
    pub identity: Identity,
    /// The content file that holds its text, if that was saved.
    pub saved: Option<Number>,
}

#[derive(Clone, Default)]
pub struct Snapshot {
    pub view: Option<View>,
    pub nodes: FxHashMap<Number, SavedNode>,
    pub bases: FxHashMap<Box<[u8]>, Base>,
    pub frozen: Frozen,
    /// What commits have taken from frozen trees. `None` is a removal.
    pub committed: BTreeMap<Box<[u8]>, Option<FrozenFile>>,
    pub notes: BTreeMap<Box<[u8]>, Box<[u8]>>,
    /// The highest number in use, by a node or a content file.
    pub last_number: Number,
    /// The length of the journal's good part.
    pub length: u64,
    /// The content files that existed just after the journal was read.
    present: FxHashSet<Number>,
}

impl Snapshot {
    pub fn read(store: &Path, contents: &Contents) -> Result<Snapshot, StoreError> {
        let mut snapshot = Snapshot::default();
        snapshot.catch_up(store)?;
        snapshot.tidy(contents)?;
        // The journal is written before any content, which must not be swept up without it.
        let path = journal::path_in(store);
        if !snapshot.present.is_empty() && !path.exists() {
            return Err(StoreError::Damaged { path });
        }
        Ok(snapshot)
    }

    /// Replays every frame that can be read, passing over damage, and tidies nothing.
    pub fn salvage(store: &Path) -> Result<Snapshot, StoreError> {
        let mut snapshot = Snapshot::default();
        while let Some(next_good) = snapshot.replay(store, u64::MAX)? {
            snapshot.length = next_good;
        }
        Ok(snapshot)
    }

    /// Makes what has been replayed a tree in which every stored file has content.
    pub fn tidy(&mut self, contents: &Contents) -> Result<(), StoreError> {
        self.present = contents.present()?;
        let numbers = self.present.iter().copied().filter(|&number| number < NUMBER_LIMIT);
        self.last_number = numbers.fold(self.last_number.max(ROOT), Number::max);
        self.drop_lost_content();
        self.drop_unreachable();
        Ok(())
    }

    /// Replays what the journal has gained since it was last read, and tidies nothing.
    pub fn catch_up(&mut self, store: &Path) -> Result<(), StoreError> {
        self.catch_up_to(store, u64::MAX)
    }

    /// The same, but only as far as the frame that ends at `length`.
    pub fn catch_up_to(&mut self, store: &Path, length: u64) -> Result<(), StoreError> {
        match self.replay(store, length)? {
            None => Ok(()),
            Some(_) => Err(StoreError::JournalDamaged {
                path: journal::path_in(store),
                offset: self.length,
            }),
        }
    }

    /// If it stops at damage, returns where that ends.
    fn replay(&mut self, store: &Path, until: u64) -> Result<Option<u64>, StoreError> {
        let path = journal::path_in(store);
        if !path.exists() {
            return Ok(None);
        }
        let extent = JOURNAL_FORMAT.read_between(&path, self.length, until, |payload| {
            each_value(payload, |record| self.apply(record))
        })?;
        self.length = extent.good;
        Ok(extent.damaged_to)
    }

    /// The shortest journal that gives this snapshot.
    pub fn to_journal(&self) -> Vec<u8> {
        let mut frames = Frames::default();
        if let Some(view) = &self.view {
            frames.push_alone(&Record::View(Cow::Borrowed(view)));
        }
        for (&node, saved) in &self.nodes {
            let (origin, target) = (saved.origin.as_deref(), saved.target.as_deref());
            frames.push(&Record::Node { node, origin, target, attributes: saved.attributes });
            for (name, value) in &saved.xattrs {
                frames.push(&Record::Xattr { node, name, value: value.as_deref() });
            }
            frames.seal();
        }
        for (path, &Base { identity, saved }) in &self.bases {
            frames.push(&Record::Base { path, identity });
            saved.inspect(|&content| frames.push(&Record::Saved { path, identity, content }));
            frames.seal();
        }
        self.frozen.records(|record| frames.push_alone(record));
        for (path, file) in &self.committed {
            frames.push_alone(&Record::Committed { path, file: file.clone() });
        }
        for (path, note) in &self.notes {
            frames.push_alone(&Record::Note { path, note });
        }
        for (&folder, saved) in &self.nodes {
            for (name, &SavedEntry { node, covers }) in &saved.entries {
                frames.push_alone(&Record::Entry { folder, name, node, covers });
            }
        }
        [JOURNAL_FORMAT.header(), frames.take()].concat()
    }

    /// Returns `None` for a record that no sentry writes.
    fn apply(&mut self, record: Record) -> Option<()> {
        match record {
            Record::HostView(view) => self.view = Some((*view).into()),
            Record::View(view) => self.view = Some(view.into_owned()),
            Record::Node { node, origin, target, attributes } => {
                let is_link = Kind::of_mode(attributes.stat.mode)? == Kind::Symlink;
                let valid = origin.is_none_or(is_normal) && target.is_some() == is_link;
                (valid && node < NUMBER_LIMIT).then_some(())?;
                self.last_number = self.last_number.max(node);
                let (origin, target) = (origin.map(Box::from), target.map(Box::from));
                self.nodes
                    .insert(node, SavedNode { origin, target, attributes, ..Default::default() });
            }
            Record::Attributes { node, attributes } => {
                if let Some(node) = self.nodes.get_mut(&node) {
                    (node.kind() == attributes.stat.kind()).then_some(())?;
                    node.attributes = attributes;
                }
            }
            Record::Xattr { node, name, value } => {
                if let Some(node) = self.nodes.get_mut(&node) {
                    node.xattrs.insert(name.into(), value.map(Box::from));
                }
            }
            Record::Forget { node } => drop(self.nodes.remove(&node)),
            Record::Entry { folder, name, node, covers } => {
                is_valid_name(name).then_some(())?;
                if let Some(folder) = self.nodes.get_mut(&folder) {
                    (folder.kind() == Kind::Directory).then_some(())?;
                    if node.is_some() || covers {
                        folder.entries.insert(name.into(), SavedEntry { node, covers });
                    } else {
                        folder.entries.remove(name);
                    }
                }
            }
            Record::Base { path, identity } => {
                let is_folder = |it: &Identity| Kind::of_mode(it.mode) == Some(Kind::Directory);
                match self.bases.get_mut(path).map(|base| &mut base.identity) {
                    Some(known) if *known == identity => {}
                    // A move renews only the time: the mode may be the guest's by then.
                    Some(known) if is_folder(known) && is_folder(&identity) => {
                        known.ctime = identity.ctime;
                    }
                    _ => _ = self.bases.insert(path.into(), Base { identity, saved: None }),
                }
            }
            Record::Saved { path, identity, content } => {
                if let Some(base) = self.bases.get_mut(path).filter(|b| b.identity == identity) {
                    base.saved = Some(content);
                }
            }
            Record::FrozenFile { path, file } => {
                (is_normal(path) && path != b"/" && file.is_valid()).then_some(())?;
                self.frozen.insert(path, file);
            }
            Record::FrozenGroup { folder, names } => {
                is_normal(folder).then(|| self.frozen.add_group(folder, names))?;
            }
            Record::FrozenTree { top } => {
                let is_new =
                    self.frozen.trees().count() < MOST_TREES && !self.frozen.is_in_tree(top);
                (is_normal(top) && top != b"/" && is_new).then(|| self.frozen.add_tree(top))?;
            }
            Record::Committed { path, file } => {
                is_normal(path).then_some(())?;
                file.as_ref().is_none_or(FrozenFile::is_valid).then_some(())?;
                self.committed.insert(path.into(), file);
            }
            Record::NoBase { path } => drop(self.bases.remove(path)),
            Record::Note { path, note } => drop(self.notes.insert(path.into(), note.into())),
        }
        Some(())
    }

    /// A content file is missing only if the record of its removal was lost or is yet to be read.
    /// The host's file, if there is one, is then the closest earlier state.
    fn drop_lost_content(&mut self) {
        let present = &self.present;
        self.nodes.retain(|number, node| {
            if node.kind() != Kind::File || !present.contains(number) {
                node.attributes.own.remove(Own::CONTENT);
            }
            node.kind() != Kind::File || node.owns(Own::CONTENT) || node.origin.is_some()
        });
        for base in self.bases.values_mut() {
            base.saved.take_if(|saved| !present.contains(saved));
        }
        self.frozen.drop_content(|number| !present.contains(&number));
        for file in self.committed.values_mut().flatten() {
            file.content.take_if(|number| !present.contains(number));
        }
    }

    /// Drops entries that lead nowhere or to a folder twice, and nodes that no name leads to.
    pub fn drop_unreachable(&mut self) {
        let mut reached = FxHashSet::from_iter([ROOT]);
        let mut folders = vec![ROOT];
        while let Some(number) = folders.pop() {
            let Some(folder) = self.nodes.get_mut(&number) else { continue };
            let mut entries = std::mem::take(&mut folder.entries);
            entries.retain(|_, entry| {
                let Some(child) = entry.node else { return true };
                let Some(node) = self.nodes.get(&child) else { return false };
                let first_time = reached.insert(child);
                if node.kind() == Kind::Directory && first_time {
                    folders.push(child);
                }
                first_time || node.kind() != Kind::Directory
            });
            self.nodes.entry(number).and_modify(|folder| folder.entries = entries);
        }
        self.nodes.retain(|number, node| {
            reached.contains(number) || (node.owns(Own::LINKS) && node.kind() != Kind::Directory)
        });
    }

    /// The content files that the snapshot needs, each once.
    pub fn content_in_use(&self) -> impl Iterator<Item = Number> {
        let stored = self.nodes.iter().filter(|(_, node)| node.owns(Own::CONTENT));
        let saved = self.bases.values().filter_map(|base| base.saved);
        // The names of one file share its copy.
        let committed = self.committed.values().filter_map(|file| file.as_ref()?.content);
        let frozen: FxHashSet<Number> = self.frozen.content_in_use().chain(committed).collect();
        stored.map(|(&number, _)| number).chain(saved).chain(frozen)
    }

    /// The content files that exist, and that no record names.
    pub fn unnamed_content(&self) -> impl Iterator<Item = Number> {
        let in_use: FxHashSet<Number> = self.content_in_use().collect();
        self.present.iter().copied().filter(move |number| !in_use.contains(number))
    }

    /// Removes the content files that nothing needs. No sandbox may be using the store.
    pub fn sweep(&self, contents: &Contents) {
        self.unnamed_content().for_each(|number| contents.remove(number));
    }
}
