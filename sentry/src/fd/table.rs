//! The files that the guest may have open, by the real file's device and inode.
//!
//! An entry keeps its node alive, a deleted one too. Closing is not seen, so entries are swept.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;
use vfs::{FileId, Node};

use super::descriptor::OpenFile;

/// The fewest new entries that call for a sweep at once.
const MIN_SWEEP_THRESHOLD: usize = 1024;
/// The most untagged files that are remembered because they were sent over a socket.
const MAX_SENT: usize = 65_536;

#[derive(Default)]
pub struct Table {
    entries: RwLock<FxHashMap<FileId, Entry>>,
    /// Entries added since the last sweep.
    added: AtomicUsize,
    /// How many descriptors that sweep found.
    held: AtomicUsize,
    /// No descriptor table shows a file while it is in a socket, and nothing says when it arrives.
    sent: Mutex<VecDeque<Reservation>>,
}

struct Entry {
    file: OpenFile,
    reservations: Reservation,
    /// No descriptor of it has been handed out since the sweep began.
    may_be_closed: bool,
    was_sent: bool,
}

/// Keeps an entry while no descriptor table shows it.
#[derive(Clone, Default)]
pub struct Reservation(Arc<()>);

impl Entry {
    fn is_reserved(&self) -> bool {
        Arc::strong_count(&self.reservations.0) > 1
    }
}

/// What a new entry means for sweeping.
pub enum Sweep {
    NotYet,
    Due,
    /// The thread that sweeps does not keep up.
    Overdue,
}

impl Table {
    pub fn get(&self, id: FileId) -> Option<OpenFile> {
        self.entries.read().get(&id).map(|entry| entry.file.clone())
    }

    pub fn insert(&self, id: FileId, file: OpenFile) -> (Reservation, Sweep) {
        let mut entries = self.entries.write();
        if let Some(known) = entries.get_mut(&id).filter(|known| known.file.is_same(&file)) {
            known.may_be_closed = false;
            return (known.reservations.clone(), Sweep::NotYet);
        }
        let reservation = Reservation::default();
        let reservations = reservation.clone();
        let entry = Entry { file, reservations, may_be_closed: false, was_sent: false };
        let replaced = entries.insert(id, entry);
        drop(entries);
        drop(replaced);
        let sweep = match (self.added.fetch_add(1, Relaxed), self.threshold()) {
            (added, threshold) if added == threshold => Sweep::Due,
            (added, threshold) if added > 4 * threshold => Sweep::Overdue,
            _ => Sweep::NotYet,
        };
        (reservation, sweep)
    }

    /// A file that `is_tagged` can be asked about later. Any other is kept.
    pub fn note_sent(&self, id: FileId, is_tagged: bool) {
        let mut entries = self.entries.write();
        let Some(entry) = entries.get_mut(&id) else { return };
        entry.may_be_closed = false;
        if !std::mem::replace(&mut entry.was_sent, true) && !is_tagged {
            let mut sent = self.sent.lock();
            sent.push_front(entry.reservations.clone());
            sent.truncate(MAX_SENT);
        }
    }

    pub fn was_sent(&self, id: FileId) -> bool {
        self.entries.read().get(&id).is_some_and(|entry| entry.was_sent)
    }

    /// A sweep costs time for each descriptor, so it waits for as many new entries.
    fn threshold(&self) -> usize {
        MIN_SWEEP_THRESHOLD.max(self.held.load(Relaxed))
    }

    pub fn is_sweep_due(&self) -> bool {
        self.added.load(Relaxed) >= self.threshold()
    }

    /// Returns whether there is anything to sweep.
    pub fn begin_sweep(&self) -> bool {
        self.added.store(0, Relaxed);
        let mut entries = self.entries.write();
        entries.values_mut().for_each(|entry| entry.may_be_closed = !entry.is_reserved());
        entries.values().any(|entry| entry.may_be_closed)
    }

    /// Drops the entries that none of the guest's `held` descriptors stands for. Those of stored
    /// files that were sent stay, and are returned.
    pub fn end_sweep(&self, is_open: impl Fn(&FileId) -> bool, held: usize) -> Vec<(FileId, Node)> {
        self.held.store(held, Relaxed);
        let mut perhaps_in_flight = Vec::new();
        let is_closed = |id: &FileId, entry: &mut Entry| match &entry.file {
            _ if !entry.may_be_closed || is_open(id) => false,
            OpenFile::File(node) if entry.was_sent && node.content_file() == Some(*id) => {
                perhaps_in_flight.push((*id, node.clone()));
                false
            }
            _ => true,
        };
        // Dropping a node may remove its content, so that happens outside the lock.
        let closed: Vec<_> = self.entries.write().extract_if(is_closed).collect();
        drop(closed);
        perhaps_in_flight
    }

    /// Drops one entry if `is_closed`. That is asked under the lock, and a file is tagged before
    /// it is inserted, so no open can come between. Returns whether the entry is gone.
    pub fn remove_if(&self, id: FileId, is_closed: impl FnOnce() -> bool) -> bool {
        let mut entries = self.entries.write();
        if entries.contains_key(&id) && !is_closed() {
            return false;
        }
        let removed = entries.remove(&id);
        drop(entries);
        drop(removed);
        true
    }

    /// Whether any entry keeps the content of a deleted file.
    pub fn keeps_deleted_content(&self) -> bool {
        self.entries.read().values().filter_map(|entry| entry.file.node()).any(Node::is_orphan)
    }
}
