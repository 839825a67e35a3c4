//! Walking the tree that the guest sees, for those who copy from it.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::Path;

use vfs::bytes_path::as_bytes;
use vfs::store::journal;
use vfs::{Kind, Stat};

use crate::guest_file::GuestFile;
use crate::{Overlay, Result};

/// A file as the guest sees it.
#[derive(Clone, Debug)]
pub struct Seen(GuestFile);

impl Seen {
    /// Its status.
    pub fn stat(&self) -> &Stat {
        &self.0.stat
    }

    /// A symlink's target.
    pub fn target(&self) -> Option<&[u8]> {
        self.0.target.as_deref()
    }
}

impl Overlay {
    /// Whether the journal in `store` is still as it was read.
    pub fn is_current(&self, store: &Path) -> bool {
        let folder = |found: vfs::Result<Stat>| found.map(|it| it.id()).ok();
        let now = vfs::host::open(as_bytes(&self.contents.path), vfs::host::FOLDER_READ);
        folder(now.and_then(vfs::host::stat)) == folder(vfs::host::stat(self.contents.folder()))
            && journal::path_in(store).metadata().is_ok_and(|it| it.len() == self.snapshot.length)
    }

    /// What the guest has at `path`, following no symlink.
    pub fn seen_at(&self, path: &Path) -> Result<Option<Seen>> {
        Ok(self.guest_file_at(as_bytes(path))?.map(Seen))
    }

    /// What the host has at `path`, or had when the project was isolated.
    pub fn hosts_at(&self, path: &Path) -> Result<Option<Seen>> {
        let at = self.lower.origin_at(as_bytes(path));
        // One that the guest has changed under another name is not the host's.
        Ok(self.showing_through(&at.folder, &at.name)?.filter(|it| it.number.is_none()).map(Seen))
    }

    /// What a folder holds, by name.
    pub fn seen_in(&self, Seen(folder): &Seen) -> Result<Vec<(Box<[u8]>, Seen)>> {
        let own = self.node(folder).map(|node| &node.entries);
        let lower = folder.origin_path().map(|path| self.lower.folder_at(path));
        let hosts = lower.iter().flat_map(|lower| self.lower_list(lower).unwrap_or_default());
        let names: BTreeSet<Box<[u8]>> = hosts
            .map(|entry| entry.name)
            .chain(own.into_iter().flat_map(|it| it.keys().cloned()))
            .collect();
        let mut all = Vec::new();
        for name in names {
            let file = match (own.and_then(|entries| entries.get(&name)), &lower) {
                (Some(entry), _) => entry.node.map_or(Ok(None), |it| self.recorded_file(it))?,
                (None, lower) => {
                    lower.as_ref().map_or(Ok(None), |it| self.showing_through(it, &name))?
                }
            };
            all.extend(file.filter(|it| it.kind() != Kind::Socket).map(|file| (name, Seen(file))));
        }
        Ok(all)
    }

    /// A regular file's data.
    pub fn open_seen(&self, Seen(file): &Seen) -> Result<Option<File>> {
        file.data.as_ref().map(|data| self.open_data(data)).transpose()
    }
}
