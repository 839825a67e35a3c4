//! A project at one moment, as the paths at which it differs from what the host shows through.

use std::sync::Arc;

use nix::fcntl::OFlag;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use vfs::bytes_path::{below, join, names, split, tree_order};
use vfs::lower::Lower;
use vfs::store::contents::Contents;
use vfs::store::record::{Number, Own, ROOT};
use vfs::store::snapshot::{SavedNode, Snapshot};
use vfs::store::versions::{Epoch, Version};
use vfs::{Kind, Restored, host};

use crate::sparse;

/// A longer path is in no checkpoint.
const LONGEST_PATH: usize = 4095;

pub type Key = Arc<[u8]>;

/// What the overlay has at a path. This is a stored format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Entry {
    Removed,
    Present {
        /// Its type and permissions.
        mode: u32,
        owner: (u32, u32),
        /// Which of the two are its own, and not its origin's.
        own: Own,
        origin: Option<Box<[u8]>>,
        target: Option<Box<[u8]>>,
        version: Option<Version>,
    },
}

/// Entries that differ from those of the last checkpoint. `None` leaves the path to the host.
pub type Delta = Vec<(Key, Option<Entry>)>;

/// The last checkpoint's entries, with others over them.
pub struct Tree<'a> {
    pub latest: &'a FxHashMap<Key, Entry>,
    pub over: FxHashMap<&'a [u8], Option<&'a Entry>>,
}

impl Tree<'_> {
    fn get(&self, path: &[u8]) -> Option<&Entry> {
        self.over.get(path).copied().unwrap_or_else(|| self.latest.get(path))
    }

    /// The host's path that shows at `path`, which has no entry.
    fn shown_at(&self, path: &[u8]) -> Option<Vec<u8>> {
        let mut above = path;
        while let (folder, [_, ..]) = split(above) {
            above = folder;
            match self.get(above) {
                None => {}
                Some(Entry::Present { origin: Some(origin), mode, .. }) if is_folder(*mode) => {
                    return Some([origin, &path[above.len()..]].concat());
                }
                Some(_) => return None,
            }
        }
        Some(path.to_vec())
    }
}

pub fn is_folder(mode: u32) -> bool {
    Kind::of_mode(mode) == Some(Kind::Directory)
}

/// What was at a path in two trees.
pub struct Difference {
    pub path: Key,
    pub old: Option<Restored>,
    pub new: Option<Restored>,
    pub content_changed: bool,
}

/// Where the files' data is.
pub struct Sources<'a> {
    pub lower: &'a Lower,
    pub contents: &'a Contents,
    /// The saved versions, in order.
    pub saved: &'a [Version],
    pub epoch: Epoch,
    /// The host's names of the files with several that the guest has changed, and their nodes.
    pub linked: &'a [(Vec<u8>, Number)],
}

impl Sources<'_> {
    /// The saved version that has the data of `version`, unless the content file itself has.
    pub fn saved_for(&self, version: Version) -> Option<Version> {
        let first = self.saved.get(self.saved.partition_point(|&saved| saved < version));
        first.copied().filter(|saved| saved.number == version.number)
    }

    /// The name under which [`Contents::open_version`] finds it.
    pub fn locate(&self, version: Version) -> Version {
        self.saved_for(version)
            .unwrap_or(Version { epoch: self.epoch.max(version.epoch), ..version })
    }

    pub fn open(&self, file: &Restored) -> vfs::Result<std::fs::File> {
        match (file.version, &file.origin) {
            (Some(version), _) => self.contents.open_version(version),
            (None, origin) => {
                let origin = self.lower.origin_at(origin.as_deref().unwrap_or(b"/"));
                Ok(self.lower.open(&origin, OFlag::O_NONBLOCK)?.0.into())
            }
        }
    }

    /// The entries of `snapshot` below `roots` that are not as in `latest`. What has been written
    /// since counts as of `epoch`.
    pub fn delta(
        &self,
        snapshot: &Snapshot,
        roots: &[Vec<u8>],
        latest: &FxHashMap<Key, Entry>,
        epoch: Epoch,
    ) -> Delta {
        let (mut delta, mut entered) = (Delta::new(), FxHashSet::default());
        let mut met =
            FxHashSet::<*const Entry>::with_capacity_and_hasher(latest.len(), Default::default());
        let mut compare = |path: &[u8], node: Option<(Number, &SavedNode)>| {
            let known = latest.get(path);
            met.extend(known.map(std::ptr::from_ref));
            let entry = node
                .map_or(Entry::Removed, |(number, node)| self.entry(number, node, known, epoch));
            if known != Some(&entry) {
                delta.push((path.into(), Some(entry)));
            }
        };
        let node_of = |number: Number| Some((number, snapshot.nodes.get(&number)?));
        let (no_entries, mut folders) = (Default::default(), Vec::new());
        for root in roots {
            let child = |folder: &SavedNode, name| folder.entries.get(name).map(|entry| entry.node);
            let mut at = Some(Some(ROOT));
            for name in names(root) {
                at = at.and_then(|at| at.map_or(Some(None), |it| child(node_of(it)?.1, name)));
            }
            let Some(at) = at else {
                folders.push((root.clone(), Some(&**root), &no_entries));
                continue;
            };
            let node = at.and_then(node_of);
            if node.is_none_or(|(_, node)| !is_as_shown(node, root)) {
                compare(root, node);
            }
            folders.extend(
                node.map(|(_, node)| (root.clone(), node.origin.as_deref(), &node.entries)),
            );
        }
        while let Some((mut path, origin, entries)) = folders.pop() {
            // Such a name has changed with its file, and has no entry.
            for (host_path, number) in self.linked {
                let rest = origin.and_then(|origin| below(host_path, origin));
                if let Some(rest) =
                    rest.filter(|it| names(it).next().is_some_and(|it| !entries.contains_key(it)))
                {
                    compare(&join(&path, rest), node_of(*number));
                }
            }
            let length = path.len();
            for (name, entry) in entries {
                path.truncate(length);
                path.push(b'/');
                path.extend(name);
                let node = entry.node.and_then(node_of);
                if path.len() > LONGEST_PATH
                    || node.is_some_and(|(_, it)| it.kind() == Kind::Socket)
                {
                    continue;
                }
                let is_plain = node.is_some_and(|(_, node)| {
                    node.origin.is_some()
                        && origin.is_some_and(|it| is_as_shown(node, &join(it, name)))
                });
                if !is_plain {
                    compare(&path, node);
                }
                let inner = node.filter(|(number, node)| {
                    node.kind() == Kind::Directory && entered.insert(*number)
                });
                folders.extend(
                    inner.map(|(_, node)| (path.clone(), node.origin.as_deref(), &node.entries)),
                );
            }
        }
        if met.len() < latest.len() {
            let gone =
                latest.iter().filter(|(_, entry)| !met.contains(&std::ptr::from_ref(*entry)));
            delta.extend(gone.map(|(path, _)| (path.clone(), None)));
        }
        delta
    }

    fn entry(
        &self,
        number: Number,
        node: &SavedNode,
        known: Option<&Entry>,
        epoch: Epoch,
    ) -> Entry {
        let is_stored = node.kind() == Kind::File && node.owns(Own::CONTENT);
        let version = is_stored.then(|| match known {
            Some(&Entry::Present { version: Some(known), .. })
                if known.number == number
                    && self.saved_for(known).is_none_or(|it| it.epoch >= epoch) =>
            {
                known
            }
            _ => Version { number, epoch },
        });
        let stat = node.attributes.stat;
        Entry::Present {
            mode: stat.mode,
            owner: (stat.uid, stat.gid),
            own: node.attributes.own & (Own::MODE | Own::OWNER),
            origin: node.origin.clone().filter(|_| !is_stored),
            target: node.target.clone(),
            version,
        }
    }

    pub fn resolve(&self, tree: &Tree, path: &[u8]) -> Option<Restored> {
        let of_host = |path: &[u8]| {
            let at = self.lower.origin_at(path);
            let stat = self.lower.stat(&at.folder, &at.name).ok()??;
            let target =
                (stat.kind() == Kind::Symlink).then(|| self.lower.read_link(&at.folder, &at.name));
            Some(Restored {
                mode: stat.mode,
                owner: (stat.uid, stat.gid),
                origin: Some(path.into()),
                target: target.transpose().ok()?.map(Box::from),
                version: None,
                is_touched: false,
            })
        };
        let Some(entry) = tree.get(path) else { return of_host(&tree.shown_at(path)?) };
        let Entry::Present { mode, owner, own, origin, target, version } = entry else {
            return None;
        };
        let hosts =
            origin.as_deref().and_then(of_host).filter(|it| it.kind() == Kind::of_mode(*mode));
        if Kind::of_mode(*mode) == Some(Kind::File) && version.is_none() && hosts.is_none() {
            return None;
        }
        Some(Restored {
            mode: hosts.as_ref().filter(|_| !own.contains(Own::MODE)).map_or(*mode, |it| it.mode),
            owner: hosts
                .as_ref()
                .filter(|_| !own.contains(Own::OWNER))
                .map_or(*owner, |it| it.owner),
            origin: hosts.filter(|it| it.target == *target).and_then(|it| it.origin),
            target: target.clone(),
            version: version.map(|version| self.locate(version)),
            is_touched: false,
        })
    }

    /// The paths at which two trees with the same last checkpoint differ, in the order of a walk.
    pub fn compare(&self, old: &Tree, new: &Tree) -> Vec<Difference> {
        let mut pending: Vec<Key> =
            old.over.keys().chain(new.over.keys()).map(|&it| it.into()).collect();
        pending.sort_unstable_by(|one, other| tree_order(other, one));
        let (mut seen, mut differences) = (FxHashSet::default(), Vec::new());
        // Nothing lies below these, which spares asking the host.
        let mut absent: [FxHashSet<Key>; 2] = Default::default();
        while let Some(path) = pending.pop() {
            if !seen.insert(path.clone()) {
                continue;
            }
            let [old, new] = [(old, 0), (new, 1)].map(|(tree, side)| {
                let file = (!absent[side].contains(split(&path).0))
                    .then(|| self.resolve(tree, &path))
                    .flatten();
                absent[side].extend(file.is_none().then(|| path.clone()));
                file
            });
            let [shown, showing] = [&old, &new]
                .map(|file| file.as_ref().filter(|it| is_folder(it.mode))?.origin.as_ref());
            for folder in [shown, showing].into_iter().flatten().filter(|_| shown != showing) {
                let entries = self.lower.list(&self.lower.folder_at(folder)).unwrap_or_default();
                let paths = entries.iter().map(|entry| join(&path, &entry.name));
                pending.extend(paths.filter(|path| path.len() <= LONGEST_PATH).map(Key::from));
            }
            let (content_changed, access_changed) = match (&old, &new) {
                (Some(old), Some(new)) => {
                    (!self.has_same_data(old, new), (old.mode, old.owner) != (new.mode, new.owner))
                }
                _ => (old.is_some() || new.is_some(), false),
            };
            if content_changed || access_changed {
                differences.push(Difference { path, old, new, content_changed });
            }
        }
        differences.sort_unstable_by(|one, other| tree_order(&one.path, &other.path));
        differences
    }

    /// What cannot be read counts as different.
    fn has_same_data(&self, one: &Restored, other: &Restored) -> bool {
        let are_equal = || -> Option<bool> {
            let (one, other) = (self.open(one).ok()?, self.open(other).ok()?);
            let size = host::stat(&one).ok()?.size;
            Some(
                size == host::stat(&other).ok()?.size
                    && sparse::are_equal(&one, &other, size).ok()?,
            )
        };
        (one.kind(), &one.target) == (other.kind(), &other.target)
            && (one.kind() != Some(Kind::File)
                || (one.version, &one.origin) == (other.version, &other.origin)
                || are_equal() == Some(true))
    }
}

/// The names below `roots` of the host's files that have several, by inode number.
pub fn names_by_inode(lower: &Lower, roots: &[Vec<u8>]) -> FxHashMap<u64, Vec<Vec<u8>>> {
    let (mut all, mut folders) = (FxHashMap::<_, Vec<_>>::default(), roots.to_vec());
    while let Some(folder) = folders.pop().map(|path| lower.folder_at(&path)) {
        for entry in lower.list(&folder).unwrap_or_default() {
            let path = join(&folder.path, &entry.name);
            match lower.stat(&folder, &entry.name) {
                _ if path.len() > LONGEST_PATH => {}
                Ok(Some(stat)) if stat.kind() == Kind::Directory => folders.push(path),
                Ok(Some(stat)) if stat.nlink > 1 => all.entry(stat.ino).or_default().push(path),
                _ => {}
            }
        }
    }
    all
}

/// Whether the node is no more than the host's file at `host_path`.
fn is_as_shown(node: &SavedNode, host_path: &[u8]) -> bool {
    node.origin.as_deref() == Some(host_path) && !node.owns(Own::CONTENT | Own::MODE | Own::OWNER)
}
