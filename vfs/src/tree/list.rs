//! Listing a folder: the host's entries, overridden by the overlay's and then by mounts.

use std::sync::Arc;

use nix::errno::Errno;

use super::node::Name;
use super::{Node, Vfs};
use crate::lower::FRESH_FOR;
use crate::{Caller, DirEntry, Kind, Result, host};

/// Longer listings are not cached, which bounds the memory that listings take.
const LONGEST_CACHED: usize = 4096;

pub(super) struct Listing {
    entries: Arc<[DirEntry]>,
    expires: i64,
}

impl Vfs {
    /// A snapshot of a folder's entries, with `.` and `..`. It checks no permission.
    pub fn list(&self, caller: &Caller, folder: &Node) -> Result<Arc<[DirEntry]>> {
        if let Some(foreign) = folder.foreign() {
            let listed = foreign.list(caller)?;
            return Ok(self.dots(caller, folder)?.into_iter().chain(listed).collect());
        }
        let now = host::ticks();
        let version = {
            let state = folder.read();
            let names = state.folder()?;
            if state.unlinked {
                return Err(Errno::ENOENT);
            }
            if let Some(listing) = names.listing.upgrade().filter(|known| now < known.expires) {
                return Ok(Arc::clone(&listing.entries));
            }
            names.version
        };

        let mut from_host = self.host_entries(folder)?;
        let from_overlay: Vec<(Name, Node)> = {
            let state = folder.read();
            let names = state.folder()?;
            let is_free = |name: &[u8]| names.mounted(name).is_none();
            from_host
                .retain(|host| is_free(&host.name) && !names.entries.contains_key(&*host.name));
            let entries = names.entries.iter().filter(|(name, _)| is_free(name));
            entries
                .filter_map(|(name, entry)| Some((Arc::clone(name), entry.node.clone()?)))
                .chain(names.mounts.iter().cloned())
                .collect()
        };
        let from_overlay = from_overlay.iter().map(|(name, node)| self.entry(name, node));
        let dots = self.dots(caller, folder)?;
        let entries: Arc<[_]> = dots.into_iter().chain(from_host).chain(from_overlay).collect();

        if entries.len() <= LONGEST_CACHED {
            let listing = Listing { entries: Arc::clone(&entries), expires: now + FRESH_FOR };
            let listing = Arc::new(listing);
            if let Some(names) = folder.write().folder.as_mut().filter(|f| f.version == version) {
                names.listing = Arc::downgrade(&listing);
            }
            self.caches.listings.hold(listing);
        }
        Ok(entries)
    }

    /// What the host has in the folder that `node` came from, if it is one and did.
    pub(super) fn host_entries(&self, node: &Node) -> Result<Vec<DirEntry>> {
        let lower = node.read().folder.as_ref().and_then(|folder| folder.lower.clone());
        lower.map_or_else(|| Ok(Vec::new()), |lower| self.lower.list(&lower))
    }

    fn dots(&self, caller: &Caller, folder: &Node) -> Result<[DirEntry; 2]> {
        if folder.kind() != Kind::Directory {
            return Err(Errno::ENOTDIR);
        }
        Ok([self.entry(b".", folder), self.entry(b"..", &self.folder_above(caller, folder)?)])
    }

    fn entry(&self, name: &[u8], node: &Node) -> DirEntry {
        // Readers skip an entry whose number is zero.
        let ino = self.access_stat(node).map_or(1, |stat| stat.ino.max(1));
        DirEntry { name: name.into(), ino, kind: node.kind() }
    }
}
