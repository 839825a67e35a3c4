//! The live tree that the sentry serves file calls from.
//!
//! A call first does its host I/O with no lock held: it walks the path, fills caches and makes
//! content files. If it changes anything it then takes the edit lock, checks that what it found
//! still holds, and updates memory and the journal's buffer together. Readers never take the
//! edit lock, except to spell out a path.
//!
//! Lock order: `freezing`, a node's `copying`, the journal or the inotify hub, the edit lock, one node's state,
//! and then leaves.
//! No host call is made under the edit lock or a node's state.

mod access;
pub mod acl;
mod attributes;
mod audit;
mod budget;
mod cache;
mod checkpoint;
mod copy_up;
mod create;
mod dentry;
mod edit;
mod facts;
mod freeze;
mod full;
mod guard;
mod list;
mod load;
mod node;
mod open;
mod permission;
mod publish;
mod rebase;
mod remove;
mod restore;
mod walk;
mod watch;
mod xattr;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

pub use self::xattr::shows_through;
pub use audit::Withheld;
pub use checkpoint::Written;
pub use dentry::Dentry;
pub use facts::{Backing, Fact, Publisher, Serial, Subject, Subscriber};
pub use list::Listing;
pub use node::{Foreign, Node, WeakNode, WriteDenial};
pub use open::Opened;
pub use restore::{Restored, Step};
pub use walk::At;
pub use watch::Watcher;

use self::budget::Budget;
use self::cache::Caches;
use self::edit::EditState;
use self::watch::Hub;
use crate::bytes_path::{as_bytes, below, split};
use crate::lower::Lower;
use crate::store::contents::Contents;
use crate::store::frozen::Group;
use crate::store::journal::Journal;
use crate::store::record::Number;
use crate::{Caller, Credentials, Follow, NodePath, Resolve, Result};

/// A copy-on-write tree over the visible part of the host. Errors, and their order, are Linux's.
pub struct Vfs {
    root: Node,
    project: Box<[u8]>,
    persisted: Vec<Vec<u8>>,
    group: Group,
    freezing: Mutex<()>,
    lower: Lower,
    contents: Arc<Contents>,
    caches: Caches,
    budget: Arc<Budget>,
    journal: Mutex<Journal>,
    edits: Mutex<EditState>,
    /// Set when the journal's buffer should be written before anything is added to it.
    journal_is_due: AtomicBool,
    /// The stored and frozen files that this run has used, which the kernel may name by number.
    opened: Mutex<FxHashMap<Number, WeakNode>>,
    /// The folders that hold mounts, kept from eviction.
    mount_folders: Mutex<Vec<Node>>,
    hub: OnceLock<Arc<Hub>>,
    hub_start: Mutex<()>,
    audit_hook: OnceLock<audit::AuditHook>,
}

/// For what the tree does on nobody's behalf.
fn as_root<T>(act: impl FnOnce(&Caller) -> T) -> T {
    let credentials = Credentials { uid: 0, gid: 0, groups: Arc::new([]) };
    act(&Caller { credentials: &credentials, pid: 0, tid: 0, before_slow_work: &|| {} })
}

impl Vfs {
    /// Names the paths whose files are copied to the host while the guest runs.
    pub fn with_persisted(mut self, paths: &[std::ffi::OsString]) -> Vfs {
        self.persisted = paths.iter().map(|path| path.as_encoded_bytes().to_vec()).collect();
        self
    }

    /// Names who opens a shown file that this process may not.
    pub fn set_broker(&self, broker: crate::lower::Broker) {
        _ = self.lower.broker.set(broker);
    }

    /// The guest's `/`.
    pub fn root(&self) -> Node {
        self.root.clone()
    }

    /// Sets the memory that the guest's files may take before adding more gives ENOSPC. The
    /// default is 2 GiB.
    pub fn limit_memory(&self, bytes: usize) {
        self.budget.limit.store(bytes, Ordering::Relaxed);
    }

    fn lookup_as_root(&self, path: &[u8], follow: Follow) -> Result<Node> {
        let at = At { start: self.root(), path, resolve: Resolve::empty() };
        as_root(|caller| self.lookup(caller, &at, follow))
    }

    /// Whether there is nothing at `path`, or only an empty folder.
    pub fn is_vacant(&self, path: &[u8]) -> bool {
        let Ok(node) = self.lookup_as_root(path, Follow::No) else { return true };
        as_root(|caller| self.list(caller, &node)).is_ok_and(|with_dots| with_dots.len() == 2)
    }

    /// Puts `node` at `path` for this run, over whatever is there. Its folder must exist.
    pub fn mount(&self, path: &[u8], node: Node) -> Result<()> {
        let (path, name) = split(path);
        let above = self.lookup_as_root(path, Follow::Yes)?;
        {
            let mut state = above.write();
            state.withdraw_name(name);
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
        let places: Vec<_> = self.without_renames(|| {
            std::iter::successors(node.place(), |at| at.folder.place()).collect()
        });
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

    fn without_renames<T>(&self, look: impl FnOnce() -> T) -> T {
        let _edits = self.edits.lock();
        look()
    }

    /// The guest's path for a content file or a visible host file that the kernel has named.
    pub fn guest_path_of_host_file(&self, host_path: &[u8]) -> Option<Vec<u8>> {
        let Some(name) = below(host_path, as_bytes(&self.contents.path)) else {
            return self.lower.shown_as(host_path);
        };
        let number = Contents::number(name)?;
        let node = self.opened.lock().get(&number).and_then(WeakNode::upgrade);
        node.map(|node| self.path_of(&node).bytes).or_else(|| self.lower.frozen_path_of(number))
    }

    /// The number of a stored file's content, for a caller that is about to use that file.
    fn content_number(&self, node: &Node) -> Number {
        let mut state = node.write();
        if state.content.as_mut().is_some_and(|content| !std::mem::replace(&mut content.used, true))
        {
            self.opened.lock().insert(state.number, node.downgrade());
        }
        state.number
    }

    /// Whether enough files have been created since the last [`Self::make_spares`] to call it.
    pub fn wants_spares(&self) -> bool {
        self.contents.spares.is_low()
    }

    /// Makes content files ahead, for a thread that no call waits for.
    pub fn make_spares(&self) {
        self.contents.make_spares();
    }

    /// Removes those that were not used. Loading the store would, too.
    pub fn remove_spares(&self) {
        self.contents.spares.take_all().into_iter().for_each(|number| self.contents.remove(number));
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
                node.write().content.iter_mut().for_each(|content| content.durable = true);
                let number = self.content_number(node);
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
            let frames = self.edits.lock().frames.take();
            journal.append(frames)?;
            if durably || trash.was_durable {
                self.contents.sync_names()?;
                journal.sync()?;
            }
            journal.compact_if_due(&self.contents);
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
        self.hub.get().inspect(|hub| hub.wake());
        // Folders and their children hold each other.
        let mut nodes = self.caches.take_folders();
        nodes.push(self.root());
        while let Some(node) = nodes.pop() {
            let folder = node.write().folder.take();
            nodes.extend(folder.into_iter().flat_map(|mut folder| folder.take_children()));
        }
    }
}
