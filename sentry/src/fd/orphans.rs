//! Gives back the space of a deleted file as soon as its tags say that it is closed.
//!
//! A sweep would find the same, but too late for a program that fills and deletes files in a loop.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use vfs::{Node, Vfs, WeakNode};

use super::table::Table;
use super::tags;
use crate::host::stat_file;
use crate::task::PendingCall;

/// Older ones are left to the sweep.
const MAX_WATCHED: usize = 16;
/// Asking about so small a file costs more than its space is worth meanwhile.
const LEFT_TO_THE_SWEEP: u64 = 16 << 10;
/// Less than this may wait for the next flush of the journal.
const FREED_BETWEEN_FLUSHES: u64 = 1 << 20;

#[derive(Default)]
pub struct Orphans {
    /// Deleted files that were still open when they were last asked about.
    watched: Mutex<VecDeque<WeakNode>>,
    freed_bytes: AtomicU64,
}

impl Orphans {
    /// Frees `node` if it is a deleted file that nothing has open, or else watches it.
    pub fn adopt(&self, vfs: &Vfs, table: &Table, call: &PendingCall, node: Node) {
        // A watcher would take the close of the probe for the guest's.
        if !node.is_orphan() || vfs.reports_readers_closing() {
            return;
        }
        if vfs.stat(&node).is_ok_and(|stat| stat.blocks * 512 <= LEFT_TO_THE_SWEEP) {
            return;
        }
        let Ok(probe) = vfs.open_stored_content(&node) else { return };
        let Ok(real) = stat_file(&probe) else { return };
        if !table.remove_if(real.id(), || tags::are_all_closed(&probe)) {
            return self.watch(&node);
        }
        drop((probe, node));
        let bytes = real.blocks * 512;
        if self.freed_bytes.fetch_add(bytes, Relaxed) + bytes >= FREED_BETWEEN_FLUSHES {
            self.freed_bytes.store(0, Relaxed);
            (call.worker.before_slow_work)();
            // Housekeeping flushes too, and reports a failure.
            _ = vfs.flush();
        }
    }

    pub fn watch(&self, node: &Node) {
        let mut watched = self.watched.lock();
        watched.push_front(node.downgrade());
        watched.truncate(MAX_WATCHED);
    }

    /// The guest is about to write a file. Asks about the orphan that has waited longest.
    pub fn check_one(&self, vfs: &Vfs, table: &Table, call: &PendingCall) {
        let oldest = self.watched.lock().pop_back();
        if let Some(node) = oldest.and_then(|node| node.upgrade()) {
            self.adopt(vfs, table, call, node);
        }
    }
}
