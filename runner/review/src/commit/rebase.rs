//! The overlay that a commit leaves: the differences that it did not take, over the new host.
//!
//! It is built afresh, from differences, as a store of its own. Its content files are hard links
//! to the old store's, and a host file that the commit is about to take away is copied in.

use std::path::Path;

use rustc_hash::{FxHashMap, FxHashSet};

use super::select::Selection;
use crate::compare::{Difference, position};
use crate::git::frozen_group;
use crate::git::land::Landing;
use crate::guest_file::{Data, GuestFile};
use crate::isolation::Remainder;
use crate::{ConflictReason, Hold, Overlay, Result, upkeep};
use vfs::bytes_path::{as_bytes, as_path, below, join, names, split};
use vfs::store::Context;
use vfs::store::contents::Contents;
use vfs::store::frozen::FrozenFile;
use vfs::store::record::{Attributes, Identity, Number, Own, ROOT};
use vfs::store::snapshot::{Base, SavedEntry, SavedNode, Snapshot};
use vfs::{FileId, Kind, Stat};

struct Rebase<'a> {
    overlay: &'a Overlay,
    differences: &'a [Difference],
    selection: &'a Selection,
    snapshot: Snapshot,
    folders: FxHashMap<&'a [u8], Number>,
    /// The nodes made for host files that had none.
    adopted: FxHashMap<FileId, Number>,
    /// Content files to fill from the host.
    to_copy: FxHashMap<Number, Data>,
}

/// Writes the remaining overlay to the new folder `store`, and returns its journal's checksum.
pub fn write(
    overlay: &Overlay,
    differences: &[Difference],
    selection: &Selection,
    landing: &Landing,
    store: &Path,
) -> Result<u32> {
    let mut snapshot = Snapshot::default();
    (snapshot.view, snapshot.last_number) =
        (Some(overlay.view.clone()), overlay.snapshot.last_number);
    let (folders, adopted, to_copy) = Default::default();
    let mut rebase =
        Rebase { overlay, differences, selection, snapshot, folders, adopted, to_copy };
    let grafted = rebase.keep_repositories(&landing.kept);
    let is_grafted =
        |path: &[u8]| as_path(path).ancestors().any(|at| grafted.contains(as_bytes(at)));
    // The last path that the guest has no folder at. Removals below it need no entry.
    let mut gone: Option<&[u8]> = None;
    let left = differences.iter().enumerate().filter_map(|(index, difference)| {
        let covered = position(&landing.covered, &difference.path).map(|at| &landing.covered[at]);
        covered.or(selection.leaves(index).then_some(difference))
    });
    for difference in left.filter(|difference| !overlay.isolates(&difference.path)) {
        if !grafted.is_empty() && is_grafted(&difference.path) {
            continue;
        }
        rebase.keep_base(difference);
        if gone.is_none_or(|gone| below(&difference.path, gone).is_none()) {
            rebase.keep_entry(difference);
            gone = (difference.new_kind() != Some(Kind::Directory)).then_some(&difference.path);
        }
    }
    rebase.keep_isolated()?;
    landing.covered.iter().for_each(|difference| rebase.start_from_checkout(&difference.path));

    let contents = upkeep::create_store(store)?;
    for number in rebase.snapshot.content_in_use() {
        if let Some(data) = rebase.to_copy.get(&number) {
            upkeep::fill_content(&overlay.open_data(data)?, &contents, number)?;
            continue;
        }
        let (name, flags) = (Contents::name(number), nix::fcntl::AtFlags::empty());
        if nix::unistd::linkat(overlay.contents.folder(), &*name, contents.folder(), &*name, flags)
            .is_err()
        {
            upkeep::copy_content(&overlay.contents, &contents, number)?;
        }
    }
    if !rebase.to_copy.is_empty() {
        nix::unistd::syncfs(contents.folder()).context("sync", store)?;
    }
    contents.sync_names().context("sync", store)?;
    let journal = rebase.snapshot.to_journal();
    vfs::store::journal::replace(store, &journal)?;
    Ok(crc32fast::hash(&journal))
}

impl<'a> Rebase<'a> {
    fn keep_isolated(&mut self) -> Result<()> {
        let overlay = self.overlay;
        let gone = (0..self.differences.len()).filter(|&at| !self.selection.leaves(at));
        let gone = gone.map(|at| &*self.differences[at].path);
        let Remainder { tops, to_copy } = overlay.keep_isolated(&mut self.snapshot, gone)?;
        self.to_copy.extend(to_copy);
        for ((above, name), node) in tops.into_iter().map(|(top, node)| (split(top), node)) {
            let folder = self.folder(above);
            self.set_entry(folder, name, SavedEntry { node, covers: true });
        }
        Ok(())
    }

    /// Carries over refs, indexes and objects as the guest sees them, so that they still agree with
    /// each other. Returns the tops of the trees that it took.
    fn keep_repositories(&mut self, kept: &'a [(Vec<u8>, Option<Vec<u8>>)]) -> FxHashSet<Vec<u8>> {
        let (old, members) = (&self.overlay.snapshot, frozen_group().members);
        self.snapshot.frozen = old.frozen.clone();
        for (folder, _) in old.frozen.groups() {
            if !kept.iter().any(|(git_dir, _)| git_dir == folder) {
                self.snapshot.frozen.thaw(folder);
            }
        }
        let mut grafted = FxHashSet::default();
        for (git_dir, note) in kept {
            let note = note.as_deref().or(old.notes.get(&git_dir[..]).map(|note| &**note));
            self.snapshot.notes.extend(note.map(|note| (git_dir[..].into(), note.into())));
            let in_place = self.overlay.folder_at(git_dir).filter(|folder| folder.is_at(git_dir));
            let Some(saved) = in_place
                .filter(|_| !self.overlay.isolates(git_dir))
                .and_then(|folder| old.nodes.get(&folder.node?))
            else {
                continue;
            };
            let folder = self.folder(git_dir);
            let is_whole =
                |name: &[u8]| members.contains(name) || matches!(name, b"objects" | b"lfs");
            for (name, &entry) in saved.entries.iter().filter(|(name, _)| is_whole(name)) {
                self.set_entry(folder, name, entry);
                self.copy_nodes(entry.node.into_iter().collect());
                grafted.insert(join(git_dir, name));
            }
            let is_kept = |path: &[u8]| {
                below(path, git_dir).is_some_and(|rest| names(rest).next().is_none_or(is_whole))
            };
            let bases = old.bases.iter().filter(|(path, _)| is_kept(path));
            self.snapshot.bases.extend(bases.map(|(path, &base)| (path.clone(), base)));
        }
        grafted
    }

    /// Git checks a file out at `path`, so that is what the guest's version must differ from.
    fn start_from_checkout(&mut self, path: &[u8]) {
        let new = position(self.differences, path).and_then(|at| self.differences[at].new.as_ref());
        let start = new.map(|file| {
            let content = file.data.clone().map(|data| {
                let number = self.new_number();
                self.to_copy.insert(number, data);
                number
            });
            FrozenFile { content, target: file.target.clone(), ..FrozenFile::of(file.stat) }
        });
        if self.overlay.isolates(path) {
            self.snapshot.committed.insert(path.into(), start);
        } else if let Some(FrozenFile { stat, content, .. }) = start {
            self.snapshot
                .bases
                .insert(path.into(), Base { identity: Identity::of(&stat), saved: content });
            let (above, name) = split(path);
            let folder =
                self.folders.get(above).and_then(|number| self.snapshot.nodes.get_mut(number));
            folder
                .and_then(|folder| folder.entries.get_mut(name))
                .into_iter()
                .for_each(|entry| entry.covers = true);
        } else {
            self.snapshot.bases.remove(path);
        }
    }

    fn keep_base(&mut self, difference: &Difference) {
        let seen = difference
            .old
            .as_ref()
            .filter(|_| difference.conflict != Some(ConflictReason::Created));
        let implied = seen.map(|old| Base { identity: Identity::of(&old.stat), saved: None });
        let mut base = self.overlay.snapshot.bases.get(&difference.path).copied().or(implied);
        if let Some(base) = base.as_mut().filter(|_| difference.lacks_base) {
            // No file has this size, so the conflict lasts.
            *base = Base { identity: Identity { size: u64::MAX, ..base.identity }, saved: None };
        }
        if let Some(base) = base {
            self.snapshot.bases.insert(difference.path.clone(), base);
        }
    }

    fn keep_entry(&mut self, difference: &'a Difference) {
        let (above, name) = split(&difference.path);
        let folder = self.folder(above);
        let node = difference.new.as_ref().map(|file| self.node(difference, file));
        let covers = self.snapshot.bases.contains_key(&difference.path);
        if difference.adds_folder() {
            self.snapshot.nodes.entry(folder).and_modify(|folder| {
                folder.attributes.subfolders += 1;
            });
        }
        self.set_entry(folder, name, SavedEntry { node, covers });
    }

    fn set_entry(&mut self, folder: Number, name: &[u8], entry: SavedEntry) {
        self.snapshot.nodes.entry(folder).or_default().entries.insert(name.into(), entry);
    }

    fn new_number(&mut self) -> Number {
        self.snapshot.last_number += 1;
        self.snapshot.last_number
    }

    /// The node of the folder at `path`. Those that are missing are the host's own.
    fn folder(&mut self, path: &'a [u8]) -> Number {
        let ancestors = std::iter::successors(Some(path), |&at| (at != b"/").then(|| split(at).0));
        let missing: Vec<_> = ancestors.take_while(|at| !self.folders.contains_key(at)).collect();
        for path in missing.into_iter().rev() {
            let number = if path == b"/" { ROOT } else { self.new_number() };
            // The live tree takes the rest from the host when it first needs it.
            let stat = Stat { mode: libc::S_IFDIR | 0o755, nlink: 2, ..Stat::default() };
            let attributes = Attributes { stat, ..Attributes::default() };
            let node = SavedNode { origin: Some(path.into()), attributes, ..SavedNode::default() };
            self.snapshot.nodes.insert(number, node);
            self.folders.insert(path, number);
            if let (above, name @ [_, ..]) = split(path) {
                let base = Base { identity: Identity::of(&stat).as_base(), saved: None };
                self.snapshot.bases.insert(path.into(), base);
                self.set_entry(
                    self.folders[above],
                    name,
                    SavedEntry { node: Some(number), covers: true },
                );
            }
        }
        self.folders[path]
    }

    fn node(&mut self, difference: &'a Difference, file: &'a GuestFile) -> Number {
        let adopted = self.adopted.get(&file.stat.id()).filter(|_| file.stat.nlink > 1).copied();
        let number = file.number.or(adopted).unwrap_or_else(|| self.new_number());
        if let Some(known) = self.snapshot.nodes.get_mut(&number) {
            known.attributes.stat.nlink += u64::from(!known.owns(Own::LINKS));
            return number;
        }
        let saved = self.overlay.node(file);
        let mut node = SavedNode {
            attributes: Attributes {
                stat: file.stat,
                ..saved.map(|n| n.attributes).unwrap_or_default()
            },
            target: file.target.clone(),
            xattrs: saved.map(|node| node.xattrs.clone()).unwrap_or_default(),
            ..SavedNode::default()
        };
        if file.kind() == Kind::Directory {
            self.folders.insert(&difference.path, number);
            node.attributes.own.insert(Own::MODE | Own::OWNER);
            node.attributes.subfolders = 0;
            node.origin = (!difference.adds_folder()).then(|| difference.path.clone());
            if difference.barred == Some(Hold::TooDeep) {
                self.graft(&mut node, saved);
            }
        } else {
            self.adopted.extend(file.number.is_none().then_some((file.stat.id(), number)));
            self.settle_origin(number, &mut node, file);
        }
        self.snapshot.nodes.insert(number, node);
        number
    }

    /// Keeps a file's origin only if the commit leaves that in place.
    fn settle_origin(&mut self, number: Number, node: &mut SavedNode, file: &'a GuestFile) {
        let stays = |origin: &&[u8]| {
            position(self.differences, origin).is_none_or(|index| !self.selection.takes(index))
        };
        node.origin = file.origin_path().filter(stays).map(Box::from);
        let (own, stat) = (&mut node.attributes.own, &mut node.attributes.stat);
        if node.origin.is_none() {
            own.remove(Own::LINKS);
            own.insert(Own::MODE | Own::OWNER);
        }
        if !own.contains(Own::LINKS) {
            stat.nlink = 1;
        }
        match &file.data {
            Some(Data::Host(path)) if node.origin.as_deref() == Some(path) => {
                // An unchanged copy is what keeps a link whole if the host removes its origin.
                match self
                    .overlay
                    .snapshot
                    .bases
                    .get(&**path)
                    .filter(|_| own.contains(Own::CONTENT))
                {
                    Some(&base) => _ = self.snapshot.bases.entry((**path).into()).or_insert(base),
                    None => own.remove(Own::CONTENT),
                }
            }
            Some(data) => {
                own.insert(Own::CONTENT);
                self.to_copy
                    .extend((*data != Data::Stored(number)).then(|| (number, data.clone())));
            }
            None => {}
        }
    }

    /// Carries over, as it is, a tree that is too deep to have been compared.
    fn graft(&mut self, node: &mut SavedNode, saved: Option<&SavedNode>) {
        node.entries = saved.map(|saved| saved.entries.clone()).unwrap_or_default();
        self.copy_nodes(node.entries.values().filter_map(|each| each.node).collect());
    }

    /// Copies these nodes, and all below them.
    fn copy_nodes(&mut self, mut pending: Vec<Number>) {
        while let Some(number) = pending.pop() {
            let saved = &self.overlay.snapshot.nodes[&number];
            pending.extend(saved.entries.values().filter_map(|entry| entry.node));
            self.snapshot.nodes.entry(number).or_insert_with(|| saved.clone());
        }
    }
}
