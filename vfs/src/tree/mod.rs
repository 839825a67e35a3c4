//! The live tree that the sentry serves file calls from.
//!
//! A call first does its host I/O with no lock held: it walks the path, fills caches and makes
//! content files. If it changes anything it then takes the ledger, checks that what it found
//! still holds, and updates memory and the journal's buffer together. Readers never take the
//! ledger, except to spell out a path.
//!
//! Lock order: a node's `copying`, the journal, the ledger, one node's state, and then leaves.
//! No host call is made under the ledger or a node's state.

mod attributes;
mod cache;
mod copy_up;
mod create;
mod edit;
mod list;
mod load;
mod node;
mod open;
mod permission;
mod remove;
mod walk;
mod xattr;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

pub use node::{Foreign, Node, WriteDenial};
pub use open::Opened;
pub use walk::At;

use self::cache::Caches;
use self::edit::Ledger;
use self::node::WeakNode;
use crate::bytes_path::{as_bytes, below, split};
use crate::lower::Lower;
use crate::store::contents::Contents;
use crate::store::journal::Journal;
use crate::store::record::Number;
use crate::{Caller, Credentials, Follow, NodePath, Resolve, Result};

/// A copy-on-write tree over the visible part of the host. Errors, and their order, are Linux's.
pub struct Vfs {
    root: Node,
    project: Box<[u8]>,
    lower: Lower,
    contents: Arc<Contents>,
    caches: Caches,
    journal: Mutex<Journal>,
    ledger: Mutex<Ledger>,
    /// Set when the journal's buffer should be written before anything is added to it.
    journal_is_due: AtomicBool,
    /// Set when a guest may have seen the latest timestamp, so that the next must differ.
    clock_was_read: AtomicBool,
    /// The stored files that have been opened, and so may be mapped.
    opened: Mutex<FxHashMap<Number, WeakNode>>,
    /// The folders that hold mounts, kept from eviction.
    mount_folders: Mutex<Vec<Node>>,
}

impl Vfs {
    /// The guest's `/`.
    pub fn root(&self) -> Node {
        self.root.clone()
    }

    /// Puts `node` at `path` for this run, over whatever is there. Its folder must exist.
    pub fn mount(&self, path: &[u8], node: Node) -> Result<()> {
        let credentials = Credentials { uid: 0, gid: 0, groups: Arc::new([]) };
        let caller = Caller { credentials: &credentials, pid: 0, tid: 0, before_slow_work: &|| {} };
        let (path, name) = split(path);
        let at = At { start: self.root(), path, resolve: Resolve::empty() };
        let above = self.lookup(&caller, &at, Follow::Yes)?;
        {
            let mut state = above.write();
            let folder = state.folder_mut()?;
            folder.mounts.insert(0, (name.into(), node));
            folder.entries_changed();
        }
        self.mount_folders.lock().push(above);
        Ok(())
    }

    /// Where a node is now. For a file with several names, one of them.
    pub fn path_of(&self, node: &Node) -> NodePath {
        if let Some(foreign) = node.foreign() {
            return NodePath { bytes: foreign.path(), deleted: false };
        }
        let _no_renames = self.ledger.lock();
        let places: Vec<_> = std::iter::successors(node.place(), |at| at.folder.place()).collect();
        let mut bytes = Vec::new();
        for place in places.iter().rev() {
            bytes.push(b'/');
            bytes.extend_from_slice(&place.name);
        }
        if bytes.is_empty() {
            bytes.push(b'/');
        }
        NodePath { bytes, deleted: node.read().unlinked }
    }

    /// The guest's path for a content file or a visible host file that the kernel has named.
    pub fn guest_path_of_host_file(&self, host_path: &[u8]) -> Option<Vec<u8>> {
        let Some(name) = below(host_path, as_bytes(&self.contents.path)) else {
            let visible = self.lower.sight.scope_of(host_path).is_shown();
            return visible.then(|| host_path.to_vec());
        };
        let node = self.opened.lock().get(&Contents::number(name)?)?.upgrade()?;
        Some(self.path_of(&node).bytes)
    }

    /// Writes buffered records to the journal, and removes the content files that they free.
    pub fn flush(&self) -> Result<()> {
        self.write_journal(false)
    }

    /// Makes a node's content and every change so far durable; with no node, all content too.
    pub fn sync(&self, caller: &Caller, node: Option<&Node>) -> Result<()> {
        if node.is_some_and(|node| node.foreign().is_some()) {
            return Err(Errno::EINVAL);
        }
        (caller.before_slow_work)();
        match node {
            None => nix::unistd::syncfs(self.contents.folder())?,
            Some(node) if node.is_stored() => {
                let number = {
                    let mut state = node.write();
                    state.content.iter_mut().for_each(|content| content.durable = true);
                    state.number
                };
                nix::unistd::fsync(self.contents.open_file(number, OFlag::O_RDONLY)?)?;
            }
            Some(_) => {}
        }
        self.write_journal(true)
    }

    fn write_journal(&self, durably: bool) -> Result<()> {
        // Taken first, so that every record that frees one of these files is written below.
        let trash = self.contents.take_trash();
        let written = (|| {
            let mut journal = self.journal.lock();
            let frames = self.ledger.lock().frames.take();
            journal.append(frames)?;
            if durably || trash.was_durable {
                self.contents.sync_names()?;
                journal.sync()?;
            }
            Ok(())
        })();
        self.journal_is_due.store(written.is_err(), Ordering::Relaxed);
        for number in trash.numbers {
            // On a full disk, only removing files can make room for the journal. Losing the
            // record then brings back no deleted file: replay drops those without content.
            if written.is_err() && !matches!(written, Err(Errno::ENOSPC | Errno::EDQUOT)) {
                self.contents.discard(number, trash.was_durable);
                continue;
            }
            self.contents.remove(number);
            self.opened.lock().remove(&number);
        }
        written
    }
}

impl Drop for Vfs {
    fn drop(&mut self) {
        if let Err(error) = self.flush() {
            tracing::error!(%error, "cannot write the overlay's journal");
        }
        // Folders and their children hold each other.
        let mut nodes = self.caches.take_folders();
        nodes.push(self.root());
        while let Some(node) = nodes.pop() {
            let folder = node.write().folder.take();
            nodes.extend(folder.into_iter().flat_map(|mut folder| folder.take_children()));
        }
    }
}
