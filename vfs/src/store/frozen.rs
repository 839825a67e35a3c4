//! Copies of host files that the lower layer reads in place of the host's own.
//!
//! A copy keeps the status that its file had, inode number included, so freezing changes nothing
//! that a guest can see. Its data is a content file, which nothing writes again.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::contents::Contents;
use super::record::{Number, Record};
use crate::bytes_path::{below, join, names, split};
use crate::{Kind, Stat};

/// Names in a folder. One that starts or ends with `*` stands for any with that end or start.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Names(pub Vec<String>);

impl Names {
    /// The set of these names and patterns.
    pub fn of(names: &[&str]) -> Names {
        Names(names.iter().map(|&name| name.to_owned()).collect())
    }

    /// Whether `name` is one of them.
    pub fn contains(&self, name: &[u8]) -> bool {
        self.0.iter().any(|known| match known.as_bytes() {
            [start @ .., b'*'] => name.starts_with(start),
            [b'*', end @ ..] => name.ends_with(end),
            known => name == known,
        })
    }
}

/// Files that must agree with each other. They follow the host until the guest changes one, and
/// are then frozen together.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Group {
    /// A host folder holds such a group if it has all of these names.
    pub markers: Vec<String>,
    /// The group's names in that folder, each with all that is below it.
    pub members: Names,
    /// The files that a writer on the host makes while it works. They are never copied.
    pub locks: Names,
}

impl Group {
    /// What is no longer read from the host once the group is frozen. The host's locks guard files
    /// that the guest does not share any more.
    pub fn frozen_names(&self) -> Names {
        Names([&self.members.0[..], &self.locks.0].concat())
    }
}

/// A host file as it was.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FrozenFile {
    /// With real owners.
    pub stat: Stat,
    pub target: Option<Box<[u8]>>,
    /// A regular file's data, unless it could not be read.
    pub content: Option<Number>,
    /// Its `user.*` attributes and ACLs.
    pub xattrs: BTreeMap<Box<[u8]>, Box<[u8]>>,
}

impl FrozenFile {
    pub fn of(stat: Stat) -> FrozenFile {
        FrozenFile { stat, target: None, content: None, xattrs: BTreeMap::new() }
    }

    /// Whether it is of a known type, and has a target just if it is a symlink.
    pub fn is_valid(&self) -> bool {
        let kind = Kind::of_mode(self.stat.mode);
        kind.is_some_and(|kind| self.target.is_some() == (kind == Kind::Symlink))
    }
}

type FrozenFolder = BTreeMap<Box<[u8]>, FrozenFile>;

/// All that a store has frozen.
#[derive(Clone, Debug, Default)]
pub struct Frozen {
    /// For each folder, its frozen names. One of those that has no file is missing.
    groups: FxHashMap<Box<[u8]>, Names>,
    /// The folders that are frozen whole, as `--isolate` has it.
    trees: Vec<Box<[u8]>>,
    /// By folder, and then by name.
    files: FxHashMap<Box<[u8]>, FrozenFolder>,
}

impl Frozen {
    pub fn is_empty(&self) -> bool {
        self.groups.is_empty() && self.trees.is_empty()
    }

    pub fn has_trees(&self) -> bool {
        !self.trees.is_empty()
    }

    pub fn trees(&self) -> impl Iterator<Item = &[u8]> {
        self.trees.iter().map(|top| &**top)
    }

    /// Whether `path` is at or below a folder that is frozen whole.
    pub fn is_in_tree(&self, path: &[u8]) -> bool {
        self.trees().any(|top| below(path, top).is_some())
    }

    /// Each folder that has frozen names, and those names.
    pub fn groups(&self) -> impl Iterator<Item = (&[u8], &Names)> {
        self.groups.iter().map(|(folder, names)| (&**folder, names))
    }

    /// Whether `name` in `folder` is read from here and not from the host.
    pub fn covers(&self, folder: &[u8], name: &[u8]) -> bool {
        let is_in_group = |(top, members): (&[u8], &Names)| {
            below(folder, top)
                .is_some_and(|rest| members.contains(names(rest).next().unwrap_or(name)))
        };
        !name.is_empty()
            && (self.is_in_tree(folder)
                || self.trees().any(|top| split(top) == (folder, name))
                || self.groups().any(is_in_group))
    }

    pub fn get(&self, folder: &[u8], name: &[u8]) -> Option<&FrozenFile> {
        self.files.get(folder)?.get(name)
    }

    pub fn list(&self, folder: &[u8]) -> impl Iterator<Item = (&[u8], &FrozenFile)> {
        self.files.get(folder).into_iter().flatten().map(|(name, file)| (&**name, file))
    }

    pub fn insert(&mut self, path: &[u8], file: FrozenFile) {
        let (folder, name) = split(path);
        self.files.entry(folder.into()).or_default().insert(name.into(), file);
    }

    /// Makes `names` in `folder` frozen, as the files that have been inserted there.
    pub fn add_group(&mut self, folder: &[u8], names: Names) {
        self.groups.insert(folder.into(), names);
    }

    /// Makes the folder `top` frozen whole, as the files that have been inserted at and below it.
    pub fn add_tree(&mut self, top: &[u8]) {
        self.trees.push(top.into());
    }

    /// The host path of a file whose data is `content`.
    pub fn path_of(&self, content: Number) -> Option<Vec<u8>> {
        self.files.iter().find_map(|(folder, files)| {
            let (name, _) = files.iter().find(|(_, file)| file.content == Some(content))?;
            Some(join(folder, name))
        })
    }

    /// Lets the group in `folder` follow the host again.
    pub fn thaw(&mut self, folder: &[u8]) {
        let Some(members) = self.groups.remove(folder) else { return };
        self.files.retain(|at, files| match below(at, folder).map(|rest| names(rest).next()) {
            None => true,
            Some(Some(first)) => !members.contains(first),
            Some(None) => {
                files.retain(|name, _| !members.contains(name));
                true
            }
        });
    }

    pub fn extend(&mut self, other: Frozen) {
        self.groups.extend(other.groups);
        self.trees.extend(other.trees);
        for (folder, files) in other.files {
            self.files.entry(folder).or_default().extend(files);
        }
    }

    pub fn content_in_use(&self) -> impl Iterator<Item = Number> {
        self.files.values().flatten().filter_map(|(_, file)| file.content)
    }

    /// Makes each file whose content is lost unreadable.
    pub fn drop_content(&mut self, is_lost: impl Fn(Number) -> bool) {
        for file in self.files.values_mut().flat_map(BTreeMap::values_mut) {
            file.content.take_if(|number| is_lost(*number));
        }
    }

    /// Passes `log` the records that give this state. A group or a tree comes after its files.
    pub fn records(&self, mut log: impl FnMut(&Record)) {
        for (folder, files) in &self.files {
            for (name, file) in files {
                log(&Record::FrozenFile { path: &join(folder, name), file: file.clone() });
            }
        }
        for (folder, names) in self.groups() {
            log(&Record::FrozenGroup { folder, names: names.clone() });
        }
        self.trees().for_each(|top| log(&Record::FrozenTree { top }));
    }

    pub fn remove_content(&self, contents: &Contents) {
        self.content_in_use().for_each(|number| contents.remove(number));
    }
}
