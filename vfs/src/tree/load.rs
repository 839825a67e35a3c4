//! Building the live tree from a store. The host is asked for nothing but its root.

use std::borrow::Cow;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;

use nix::errno::Errno;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::Vfs;
use super::budget::Budget;
use super::cache::Caches;
use super::edit::EditState;
use super::node::{Content, Cover, Entry, Folder, Name, Node, Place, State};
use crate::bytes_path::{as_bytes, split};
use crate::lower::{HostFolder, Lower, Origin};
use crate::store::contents::{self, Contents};
use crate::store::journal::Journal;
use crate::store::record::{Number, Own, ROOT, Record};
use crate::store::snapshot::{SavedNode, Snapshot};
use crate::store::{Context, StoreError};
use crate::view::Overrides;
use crate::view::compiled::Appearance;
use crate::{Kind, View, host};

impl Vfs {
    /// Opens the overlay in the folder `store`, which is created if need be, under `view`.
    /// The caller must keep other runs out of it.
    pub fn load(store: &Path, view: View) -> Result<Vfs, StoreError> {
        let folder = store.join(contents::FOLDER_NAME);
        DirBuilder::new().recursive(true).mode(0o700).create(&folder).context("create", &folder)?;
        let contents = Arc::new(Contents::open(store)?);
        let snapshot = Snapshot::read(store, &contents)?;
        if snapshot.view.as_ref().is_some_and(|earlier| earlier.image() != view.image()) {
            return Err(StoreError::OtherImage { path: store.to_owned() });
        }
        if let Some(image) = view.image() {
            Overrides::read(image).context("use the image in", image)?;
        }
        snapshot.sweep(&contents);
        contents.number_from(snapshot.last_number + 1);
        let journal = Journal::open(store, snapshot.length)?;
        let lower = Lower::new(&view, &host::stat(contents.folder()).context("inspect", &folder)?)?;
        let lower = lower.with_frozen(snapshot.frozen, Arc::clone(&contents));

        let mut edits = EditState::default();
        if snapshot.view.as_ref() != Some(&view) {
            edits.frames.push(&Record::View(Cow::Borrowed(&view)));
        }
        let (caches, budget) = (Caches::new(), Budget::new());
        let mut builder = Builder {
            lower: &lower,
            contents: &contents,
            budget: &budget,
            folders: Default::default(),
        };
        let mut nodes = builder.build(snapshot.nodes);
        for (&number, node) in &nodes {
            if node.read().attributes.own.contains(Own::LINKS) {
                edits.linked.insert(number, caches.share(node.clone()));
            }
        }
        let root = match nodes.remove(&ROOT).filter(Node::is_folder) {
            Some(root) => root,
            None => clean_root(&lower).context("inspect", "/")?,
        };
        let vfs = Vfs {
            root,
            project: as_bytes(&view.project).into(),
            persisted: Vec::new(),
            group: Default::default(),
            freezing: Mutex::default(),
            lower,
            contents,
            caches,
            budget,
            journal: Mutex::new(journal),
            edits: Mutex::new(edits),
            journal_is_due: false.into(),
            opened: Mutex::default(),
            mount_folders: Mutex::default(),
            hub: Default::default(),
            hub_start: Mutex::default(),
            audit_hook: Default::default(),
        };
        vfs.flush().context("write the journal in", store)?;
        Ok(vfs)
    }
}

fn clean_root(lower: &Lower) -> crate::Result<Node> {
    let origin = lower.origin_at(b"/");
    let mut state = State { number: ROOT, ..State::default() };
    state.attributes.stat = lower.stat(&origin.folder, b"")?.ok_or(Errno::ENOENT)?;
    state.folder = Some(Folder::over(Some(Arc::clone(&origin.folder))));
    state.origin = Some(origin);
    Ok(Node::new(state))
}

struct Builder<'a> {
    lower: &'a Lower,
    contents: &'a Arc<Contents>,
    budget: &'a Arc<Budget>,
    folders: FxHashMap<Box<[u8]>, Arc<HostFolder>>,
}

impl Builder<'_> {
    fn build(&mut self, saved: FxHashMap<Number, SavedNode>) -> FxHashMap<Number, Node> {
        let mut nodes = FxHashMap::default();
        let mut folders = Vec::new();
        for (number, mut saved) in saved {
            let entries = std::mem::take(&mut saved.entries);
            let Some(node) = self.node(number, saved) else { continue };
            self.budget.charge_node(&mut node.write());
            if !entries.is_empty() {
                folders.push((node.clone(), entries));
            }
            nodes.insert(number, node);
        }
        for (folder, entries) in folders {
            for (name, saved) in entries {
                let name = Name::from(name);
                let node = saved.node.and_then(|number| nodes.get(&number)).cloned();
                if let Some(node) = &node {
                    node.write().add_place(Place { folder: folder.clone(), name: name.clone() });
                }
                let cover = if saved.covers { Cover::Unsaved } else { Cover::Nothing };
                if let Ok(folder) = folder.write().folder_mut() {
                    let _charge = self.budget.charge_entry(&name);
                    folder.entries.insert(name, Entry { node, cover, _charge });
                }
            }
        }
        nodes
    }

    /// Returns `None` for a file whose origin this run's view hides. Its names then read as
    /// removed, and the journal keeps it for a later run.
    fn node(&mut self, number: Number, saved: SavedNode) -> Option<Node> {
        let origin = saved
            .origin
            .as_deref()
            .map(split)
            .map(|(folder, name)| Origin { folder: self.host_folder(folder), name: name.into() });
        let is_folder = saved.kind() == Kind::Directory;
        if let Some(Origin { folder, name }) = &origin
            && self.lower.appearance(folder, name) == Appearance::Absent
        {
            return None;
        }
        let mut attributes = saved.attributes;
        attributes.stat = self.lower.owners.to_guest(attributes.stat);
        let content = || Content { durable: true, ..Content::new(self.contents) };
        Some(Node::new(State {
            attributes,
            number,
            recorded: true,
            unlinked: number != ROOT,
            content: saved.owns(Own::CONTENT).then(content),
            folder: is_folder
                .then(|| Folder::over(saved.origin.as_deref().map(|path| self.host_folder(path)))),
            origin,
            target: saved.target.map(Name::from),
            xattrs: saved.xattrs,
            ..State::default()
        }))
    }

    fn host_folder(&mut self, path: &[u8]) -> Arc<HostFolder> {
        if let Some(known) = self.folders.get(path) {
            return Arc::clone(known);
        }
        let folder = self.lower.folder_at(path);
        self.folders.insert(path.into(), Arc::clone(&folder));
        folder
    }
}
