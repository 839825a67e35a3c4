//! Copies of host files that the lower layer reads in place of the host's own.
//!
//! A copy keeps the status that its file had, inode number included, so freezing changes nothing
//! that a guest can see. Its data is a content file, which nothing writes again.

use std::collections::BTreeMap;
use std::fs::File;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::contents::Contents;
use super::record::{Number, Record};
use crate::bytes_path::{below, join, names, split};
use crate::host::{self, if_present};
use crate::lower::Lower;
use crate::{Kind, Result, Stat};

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

/// A host file as it was.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FrozenFile {
    /// With real owners.
    pub stat: Stat,
    pub target: Option<Box<[u8]>>,
    /// A regular file's data, unless it could not be read.
    pub content: Option<Number>,
}

/// All that a store has frozen.
#[derive(Clone, Debug, Default)]
pub struct Frozen {
    /// For each folder, its frozen names. One of those that has no file is missing.
    groups: FxHashMap<Box<[u8]>, Names>,
    /// By folder, and then by name.
    files: FxHashMap<Box<[u8]>, BTreeMap<Box<[u8]>, FrozenFile>>,
}

impl Frozen {
    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    /// Each folder that has frozen names, and those names.
    pub fn groups(&self) -> impl Iterator<Item = (&[u8], &Names)> {
        self.groups.iter().map(|(folder, names)| (&**folder, names))
    }

    /// Whether `name` in `folder` is read from here and not from the host.
    pub fn covers(&self, folder: &[u8], name: &[u8]) -> bool {
        !name.is_empty()
            && self.groups().any(|(top, members)| {
                below(folder, top)
                    .is_some_and(|rest| members.contains(names(rest).next().unwrap_or(name)))
            })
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

    /// Passes `log` the records that give this state. A group comes after its files.
    pub fn records(&self, mut log: impl FnMut(&Record)) {
        for (folder, files) in &self.files {
            for (name, file) in files {
                log(&Record::FrozenFile { path: &join(folder, name), file: file.clone() });
            }
        }
        for (folder, names) in self.groups() {
            log(&Record::FrozenGroup { folder, names: names.clone() });
        }
    }

    /// Copies the visible `members` of a host folder into `contents`, less any `skipped` name.
    pub fn copy(
        lower: &Lower,
        contents: &Contents,
        folder: &[u8],
        members: &Names,
        skipped: &Names,
    ) -> Result<Frozen> {
        let mut frozen = Frozen::default();
        frozen.add_group(folder, members.clone());
        let copied = walk(lower, folder, members, skipped, |path, stat| {
            if let Some(file) = if_present(copy_file(lower, contents, path, stat))? {
                frozen.insert(path, file);
            }
            Ok(())
        });
        copied.inspect_err(|_| frozen.remove_content(contents))?;
        Ok(frozen)
    }

    /// Whether the host still has exactly the files that [`Frozen::copy`] found.
    pub fn is_current(&self, lower: &Lower, skipped: &Names) -> bool {
        let mut found = 0;
        let is_same = self.groups().all(|(folder, members)| {
            let compare = |path: &[u8], now: Stat| {
                let version = |stat: &Stat| (stat.ino, stat.size, stat.ctime);
                let (folder, name) = split(path);
                found += 1;
                let then = self.get(folder, name).map(|file| version(&file.stat));
                if then == Some(version(&now)) { Ok(()) } else { Err(Errno::ESTALE) }
            };
            walk(lower, folder, members, skipped, compare).is_ok()
        });
        is_same && found == self.files.values().map(BTreeMap::len).sum::<usize>()
    }

    pub fn remove_content(&self, contents: &Contents) {
        self.content_in_use().for_each(|number| contents.remove(number));
    }
}

fn walk(
    lower: &Lower,
    top: &[u8],
    members: &Names,
    skipped: &Names,
    mut visit: impl FnMut(&[u8], Stat) -> Result<()>,
) -> Result<()> {
    let mut pending = vec![top.to_vec()];
    while let Some(path) = pending.pop() {
        let folder = lower.folder_at(&path);
        lower.distrust(&folder);
        for entry in lower.list(&folder)? {
            if skipped.contains(&entry.name) || (path == top && !members.contains(&entry.name)) {
                continue;
            }
            let Some(stat) = lower.stat(&folder, &entry.name)? else { continue };
            let path = join(&path, &entry.name);
            visit(&path, lower.owners.to_host(stat))?;
            if stat.kind() == Kind::Directory {
                pending.push(path);
            }
        }
    }
    Ok(())
}

fn copy_file(lower: &Lower, contents: &Contents, path: &[u8], stat: Stat) -> Result<FrozenFile> {
    let origin = lower.origin_at(path);
    let mut file = FrozenFile { stat, target: None, content: None };
    match stat.kind() {
        Kind::Symlink => file.target = Some(lower.read_link(&origin.folder, &origin.name)?.into()),
        Kind::File => {
            let (source, stat) = match lower.open(&origin, OFlag::O_NONBLOCK) {
                Err(Errno::EACCES) => return Ok(file),
                opened => opened?,
            };
            let number = contents.new_number();
            (contents.create(number, OFlag::O_WRONLY))
                .and_then(|copy| host::copy_content(&File::from(source), &stat, &copy, stat.size))
                .inspect_err(|_| contents.remove(number))?;
            (file.stat, file.content) = (stat, Some(number));
        }
        _ => {}
    }
    Ok(file)
}
