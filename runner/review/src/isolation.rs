//! Reviewing an overlay whose guest has a frozen copy of the project.
//!
//! There, each path has three versions: the guest's, the host's, and the *start*, which both came
//! from. The start is the frozen file, or what an earlier commit took from the guest. Only a path
//! at which the guest's version is not the start can be a change.

mod create;
mod remainder;

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use vfs::bytes_path::{join, split};
use vfs::lower::HostFolder;
use vfs::store::frozen::FrozenFile;
use vfs::store::record::Identity;
use vfs::store::snapshot::{Base, Snapshot};
use vfs::view::compiled::Appearance;
use vfs::{DirEntry, Kind, Stat};

pub use self::create::{isolate, isolated_folders};
pub use self::remainder::Remainder;
use crate::compare::Difference;
use crate::guest_file::{Data, GuestFile, access_differs, changed_xattrs};
use crate::{ConflictReason, Overlay, files};

/// For each folder, the names in it at or below which a commit has moved the start.
pub type CommittedNames = FxHashMap<Box<[u8]>, BTreeSet<Box<[u8]>>>;

pub fn committed_names(snapshot: &Snapshot) -> CommittedNames {
    let mut all = CommittedNames::default();
    for mut path in snapshot.committed.keys().map(|path| &**path) {
        while let (folder, name @ [_, ..]) = split(path)
            && all.entry(folder.into()).or_default().insert(name.into())
        {
            path = folder;
        }
    }
    all
}

impl Overlay {
    /// Whether the guest has a frozen copy of the host's `path`.
    pub(crate) fn isolates(&self, path: &[u8]) -> bool {
        self.snapshot.frozen.is_in_tree(path)
    }

    /// The frozen file at an isolated `path`.
    fn frozen_at(&self, path: &[u8]) -> Option<&FrozenFile> {
        let (folder, name) = split(path);
        self.snapshot.frozen.get(folder, name).filter(|_| self.isolates(path))
    }

    /// The start at an isolated `path`, unless nothing was there.
    pub(crate) fn start_at(&self, path: &[u8]) -> Option<&FrozenFile> {
        self.snapshot.committed.get(path).map_or_else(|| self.frozen_at(path), Option::as_ref)
    }

    /// The version of the host's file at `path` that the guest's change started from.
    pub(crate) fn base(&self, path: &[u8]) -> Option<Base> {
        if !self.isolates(path) {
            return self.snapshot.bases.get(path).copied();
        }
        let start = self.start_at(path)?;
        Some(Base { identity: Identity::of(&start.stat), saved: start.content })
    }

    /// The status of `name` in a host folder, as the guest's lower layer has it.
    pub(crate) fn lower_stat(&self, folder: &HostFolder, name: &[u8]) -> vfs::Result<Option<Stat>> {
        if !self.snapshot.frozen.has_trees() || !self.isolates(&join(&folder.path, name)) {
            return self.lower.stat(folder, name);
        }
        let frozen = self.snapshot.frozen.get(&folder.path, name).map(|file| file.stat);
        Ok(frozen.filter(|stat| match self.lower.appearance(folder, name) {
            Appearance::Shown => true,
            Appearance::Absent => false,
            Appearance::Passage | Appearance::Private(_) => stat.kind() == Kind::Directory,
        }))
    }

    /// The entries of a host folder, as the guest's lower layer has them.
    pub(crate) fn lower_list(&self, folder: &HostFolder) -> vfs::Result<Vec<DirEntry>> {
        if !self.isolates(&folder.path) {
            return self.lower.list(folder);
        }
        let entries = self.snapshot.frozen.list(&folder.path).filter_map(|(name, _)| {
            let stat = self.lower_stat(folder, name).ok()??;
            Some(DirEntry { name: name.into(), ino: stat.ino, kind: stat.kind() })
        });
        Ok(entries.collect())
    }

    /// Where the guest's lower layer has the bytes of the regular file at `path`.
    pub(crate) fn lower_data(&self, path: &[u8]) -> Data {
        let frozen = self.frozen_at(path).and_then(|file| file.content);
        frozen.map_or_else(|| Data::Host(path.into()), Data::Stored)
    }

    /// The target of the symlink at `path`, as the guest's lower layer has it.
    pub(crate) fn lower_target(&self, path: &[u8]) -> vfs::Result<Box<[u8]>> {
        if let Some(target) = self.frozen_at(path).and_then(|file| file.target.clone()) {
            return Ok(target);
        }
        let at = self.lower.origin_at(path);
        self.lower.read_link(&at.folder, &at.name).map(Box::from)
    }

    /// Whether the guest has at an isolated `path` what was there at the start. For a folder this
    /// says nothing of what it holds.
    pub(crate) fn is_as_at_start(&self, path: &[u8], file: &GuestFile) -> bool {
        let Some(start) = self.start_at(path).filter(|start| start.stat.kind() == file.kind())
        else {
            return false;
        };
        let is_linked_anew = file.kind() != Kind::Directory
            && start.stat.ino != file.stat.ino
            && start.stat.nlink.max(file.stat.nlink) > 1;
        let mut xattrs = self.node(file).into_iter().flat_map(changed_xattrs);
        let has_same_data = |data: &Data| match start.content {
            Some(content) if *data == Data::Stored(content) => true,
            // After a power cut, a copy may be short.
            Some(content) => {
                self.contents.stat(content).is_ok_and(|copy| copy.size == start.stat.size)
                    && self.same_bytes(data, &Data::Stored(content))
            }
            None => *data == Data::Host(path.into()),
        };
        !is_linked_anew
            && !access_differs(&start.stat, &file.stat)
            && start.target == file.target
            && xattrs.all(|(name, value)| start.xattrs.get(name).map(|it| &**it) == value)
            && file.data.as_ref().is_none_or(has_same_data)
    }

    /// Turns the guest's file in `difference` into what a commit writes to the host as it is now.
    /// Returns a conflict that only the file's origin shows.
    pub(crate) fn fit_to_host(&self, difference: &mut Difference) -> Option<ConflictReason> {
        let Difference { path, old, new: Some(new), .. } = difference else { return None };
        let mut conflict = None;
        if let Some((origin, _)) = new.origin.clone()
            && let Some(frozen) = self.frozen_at(&origin)
        {
            let is_moved = *origin != **path;
            // After a commit, whatever the host has there is another file.
            let is_taken = is_moved && self.snapshot.committed.contains_key(&*origin);
            let now = files::stat(&origin).ok().flatten().filter(|_| !is_taken);
            let is_gone = is_moved && !is_taken && now.is_none() && old.is_none();
            if is_gone
                && new.kind() != Kind::Directory
                && matches!(self.guest_file_at(&origin), Ok(None))
            {
                conflict = Some(ConflictReason::Removed);
            }
            follow_origin(new, frozen, now);
            if let Some(now) = now.filter(|_| is_moved) {
                take_access(new, &frozen.stat, &now);
            }
        }
        if let Some((start, old)) = self.start_at(path).zip(old.as_ref()) {
            take_access(new, &start.stat, &old.stat);
        }
        conflict
    }
}

/// Ties a guest's file to its origin, which was `frozen` and is `now` on the host.
fn follow_origin(file: &mut GuestFile, frozen: &FrozenFile, now: Option<Stat>) {
    let is_same = now.is_some_and(|now| Identity::of(&now) == Identity::of(&frozen.stat));
    // A changed symlink has no text to merge, and must not count as carried to its new name.
    let is_fit = |now: &Stat| {
        now.kind() == file.kind() && (is_same || matches!(now.kind(), Kind::File | Kind::Directory))
    };
    let now = now.filter(is_fit);
    file.origin = file.origin.take().zip(now).map(|((path, _), now)| (path, now.id()));
    file.pristine &= is_same;
    if let Some((origin, _)) = &file.origin
        && is_same
        && file.data.is_some()
        && file.data == frozen.content.map(Data::Stored)
    {
        file.data = Some(Data::Host(origin.clone()));
    }
}

/// Where the guest left the mode or the owner as at the `start`, the host's stands.
fn take_access(file: &mut GuestFile, start: &Stat, host: &Stat) {
    if host.kind() != file.kind() {
        return;
    }
    let guests = file.stat;
    if guests.mode == start.mode {
        file.stat.mode = host.mode;
    }
    if (guests.uid, guests.gid) == (start.uid, start.gid) {
        (file.stat.uid, file.stat.gid) = (host.uid, host.gid);
    }
    file.pristine &= file.stat == guests;
}
