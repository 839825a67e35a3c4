//! Listing a folder: the host's entries, overridden by the overlay's and then by mounts.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;

use super::facts::Serial;
use super::node::{Name, new_serial};
use super::{Node, Vfs};
use crate::lower::FRESH_FOR;
use crate::{Caller, DirEntry, Kind, Result, host};

/// Larger listings last only while a reader has them, which bounds the memory that the rest take.
const LARGEST_CACHED: usize = 128 << 10;
const LARGEST_SMALL: usize = 2 << 10;

/// A folder's entries at one time.
#[derive(Debug)]
pub struct Listing {
    /// The number by which facts name it.
    pub serial: Serial,
    entries: Box<[DirEntry]>,
    expires: AtomicI64,
}

impl Listing {
    fn new(entries: Box<[DirEntry]>, expires: i64) -> Arc<Listing> {
        Arc::new(Listing { serial: new_serial(), entries, expires: expires.into() })
    }

    pub(super) fn expires(&self) -> i64 {
        self.expires.load(Relaxed)
    }

    /// About the memory that it takes.
    pub fn bytes(&self) -> usize {
        self.iter().map(|entry| size_of_val(entry) + entry.name.len()).sum()
    }
}

impl Deref for Listing {
    type Target = [DirEntry];

    fn deref(&self) -> &[DirEntry] {
        &self.entries
    }
}

impl Vfs {
    /// A snapshot of a folder's entries, with `.` and `..`. It checks no permission.
    pub fn list(&self, caller: &Caller, folder: &Node) -> Result<Arc<Listing>> {
        if let Some(foreign) = folder.foreign() {
            let listed = foreign.list(caller)?;
            let entries = self.dots(caller, folder)?.into_iter().chain(listed).collect();
            return Ok(Listing::new(entries, 0));
        }
        let now = host::ticks();
        let (version, earlier) = {
            let state = folder.read();
            let names = state.folder()?;
            if state.unlinked {
                return Err(Errno::ENOENT);
            }
            match names.listing.upgrade() {
                Some(known) if now < known.expires() => return Ok(known),
                earlier => (names.version, earlier),
            }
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
        let entries: Box<[_]> = dots.into_iter().chain(from_host).chain(from_overlay).collect();

        // Readers that keep a folder open share one listing for as long as it stays true.
        let expires = now + FRESH_FOR;
        if let Some(earlier) = earlier.filter(|earlier| earlier.entries == entries) {
            earlier.expires.store(expires, Relaxed);
            return Ok(earlier);
        }
        let listing = Listing::new(entries, expires);
        if let Some(names) = folder.write().folder.as_mut().filter(|f| f.version == version) {
            names.listing = Arc::downgrade(&listing);
        }
        match listing.bytes() {
            ..=LARGEST_SMALL => self.caches.small_listings.hold(Arc::clone(&listing)),
            bytes if bytes <= LARGEST_CACHED => self.caches.listings.hold(Arc::clone(&listing)),
            _ => {}
        }
        Ok(listing)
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
