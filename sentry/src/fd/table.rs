//! The files that the guest may have open, by the real file's device and inode.
//!
//! An entry keeps its node alive, a deleted one too. Closing is not seen, so entries are swept:
//! one that no descriptor has shown for two sweeps in a row is dropped.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::RwLock;
use rustc_hash::{FxHashMap, FxHashSet};
use vfs::FileId;

use super::descriptor::OpenFile;

/// One sweep can miss a descriptor that passes to another process.
pub const SWEEPS_TO_FORGET: u8 = 2;
/// The fewest new entries that call for a sweep at once.
const MIN_SWEEP_THRESHOLD: usize = 256;
/// How long a descriptor may be in flight on a socket and still be known when it arrives.
const IN_FLIGHT_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Table {
    entries: RwLock<FxHashMap<FileId, Entry>>,
    /// Entries added since the last sweep.
    added: AtomicUsize,
    /// How many descriptors that sweep found.
    held: AtomicUsize,
}

struct Entry {
    file: Arc<OpenFile>,
    misses: u8,
    in_flight_until: Option<Instant>,
}

/// What a new entry means for sweeping.
pub enum Sweep {
    NotYet,
    Due,
    /// The thread that sweeps does not keep up.
    Overdue,
}

impl Table {
    pub fn get(&self, id: FileId) -> Option<Arc<OpenFile>> {
        self.entries.read().get(&id).map(|entry| entry.file.clone())
    }

    pub fn insert(&self, id: FileId, file: OpenFile) -> (Arc<OpenFile>, Sweep) {
        let mut entries = self.entries.write();
        if let Some(known) = entries.get_mut(&id).filter(|known| known.file.node() == file.node()) {
            known.misses = 0;
            return (known.file.clone(), Sweep::NotYet);
        }
        let file = Arc::new(file);
        let replaced =
            entries.insert(id, Entry { file: file.clone(), misses: 0, in_flight_until: None });
        drop(entries);
        drop(replaced);
        let sweep = match (self.added.fetch_add(1, Relaxed), self.threshold()) {
            (added, threshold) if added == threshold => Sweep::Due,
            (added, threshold) if added > 4 * threshold => Sweep::Overdue,
            _ => Sweep::NotYet,
        };
        (file, sweep)
    }

    pub fn note_in_flight(&self, id: FileId) {
        if let Some(entry) = self.entries.write().get_mut(&id) {
            entry.in_flight_until = Some(Instant::now() + IN_FLIGHT_TIMEOUT);
        }
    }

    /// A sweep costs time for each descriptor, so it waits for as many new entries.
    fn threshold(&self) -> usize {
        MIN_SWEEP_THRESHOLD.max(self.held.load(Relaxed))
    }

    pub fn is_sweep_due(&self) -> bool {
        self.added.load(Relaxed) >= self.threshold()
    }

    pub fn begin_sweep(&self) {
        self.added.store(0, Relaxed);
    }

    /// `open` is what the guest's `held` descriptors stand for.
    pub fn end_sweep(&self, open: &FxHashSet<FileId>, held: usize) {
        self.held.store(held, Relaxed);
        let now = Instant::now();
        let is_closed = |id: &FileId, entry: &mut Entry| {
            let in_flight = entry.in_flight_until.is_some_and(|until| until > now);
            let in_use = in_flight || open.contains(id) || Arc::strong_count(&entry.file) > 1;
            entry.misses = if in_use { 0 } else { entry.misses + 1 };
            entry.misses >= SWEEPS_TO_FORGET
        };
        // Dropping a node may remove its content, so that happens outside the lock.
        let closed: Vec<_> = self.entries.write().extract_if(is_closed).collect();
        drop(closed);
    }
}
