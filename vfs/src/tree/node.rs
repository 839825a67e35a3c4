//! The tree's nodes.
//!
//! A node is *clean* while it only mirrors a host file: it lives in its folder's cache and may be
//! evicted. Its first change makes it *recorded*, along with the folders above it: it then has a
//! number in the journal and lives in its folder's entries. A node holds its folder, so whatever
//! is held keeps its whole path alive.

use std::any::Any;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use nix::errno::Errno;
use parking_lot::{Mutex, MutexGuard, RwLock, RwLockReadGuard};
use rustc_hash::FxHashMap;

use super::budget::Charge;
use super::facts::{Backing, Publisher, Serial, Subscriber};
use super::guard::StateGuard;
use super::list::Listing;
use crate::lower::{HostFolder, Origin};
use crate::store::contents::Contents;
use crate::store::record::{Attributes, Number, Own, Xattrs};
use crate::{Caller, DirEntry, FileId, Kind, Result, Stat};

pub(super) type Name = Arc<[u8]>;

/// A file that the sentry provides, such as those in `/proc` and `/dev`.
pub trait Foreign: Any + Send + Sync {
    /// Its type.
    fn kind(&self) -> Kind;

    /// Its status, against which permissions are checked.
    fn stat(&self) -> Result<Stat>;

    /// Its absolute path. A folder's `..` is the parent of this path.
    fn path(&self) -> Vec<u8>;

    /// Finds a name in a folder.
    fn lookup(&self, _caller: &Caller, _name: &[u8]) -> Result<Node> {
        Err(Errno::ENOTDIR)
    }

    /// Lists a folder, without `.` and `..`.
    fn list(&self, _caller: &Caller) -> Result<Vec<DirEntry>> {
        Err(Errno::ENOTDIR)
    }

    /// A symlink's target.
    fn read_link(&self, _caller: &Caller) -> Result<Vec<u8>> {
        Err(Errno::EINVAL)
    }

    /// For a magic link, the node at which a walk goes on.
    fn jump(&self, _caller: &Caller) -> Result<Option<Node>> {
        Ok(None)
    }
}

/// A file of any type, equal to another only if it is the same file. It stays usable for as long
/// as it is held, also after its last name is gone.
#[derive(Clone)]
pub struct Node(Arc<Inode>);

/// A [`Node`] that may have gone.
#[derive(Clone, Default)]
pub struct WeakNode(Weak<Inode>);

pub(super) struct Inode {
    serial: Serial,
    kind: Kind,
    foreign: Option<Arc<dyn Foreign>>,
    /// Set once a fact about it may have been published.
    subscriber: OnceLock<&'static dyn Subscriber>,
    write_denials: AtomicU32,
    mark: AtomicU64,
    /// Held while the node gets its content file.
    copying: Mutex<()>,
    state: RwLock<State>,
}

#[derive(Default)]
pub(super) struct State {
    pub attributes: Attributes,
    pub origin: Option<Origin>,
    /// The tick at which the origin must be asked again.
    pub expires: i64,
    /// Zero until the node needs one.
    pub number: Number,
    pub recorded: bool,
    /// The names that it is known by. The last one stays when it is removed, as `unlinked` says.
    pub places: Vec<Place>,
    pub unlinked: bool,
    /// Made by `O_TMPFILE`, and allowed to get a name.
    pub linkable: bool,
    pub target: Option<Name>,
    pub content: Option<Content>,
    /// Counts the times that its content file was opened or changed.
    pub uses: u32,
    /// The count of uses at which nothing had the content file open.
    pub closed_after: Option<u32>,
    /// It was copied up in this run, and the guest may still have the host's file open.
    pub may_have_host_readers: bool,
    /// The frozen copy that readers were given in place of its origin.
    pub frozen_copy: Option<Box<FileId>>,
    pub xattrs: Xattrs,
    pub folder: Option<Box<Folder>>,
    pub charge: Option<Charge>,
}

#[derive(Clone)]
pub(super) struct Place {
    pub folder: Node,
    pub name: Name,
}

/// A node's file in the store.
pub(super) struct Content {
    pub store: Arc<Contents>,
    /// Known once the file has been opened.
    pub id: Option<FileId>,
    /// Whether the guest may count on it surviving a power cut.
    pub durable: bool,
    /// Whether it has been used in this run.
    pub used: bool,
}

impl Content {
    pub fn new(store: &Arc<Contents>) -> Content {
        Content { store: Arc::clone(store), id: None, durable: false, used: false }
    }
}

#[derive(Default)]
pub(super) struct Folder {
    /// The host folder that shows through where there is no entry.
    pub lower: Option<Arc<HostFolder>>,
    pub entries: FxHashMap<Name, Entry>,
    /// The host's recent answers.
    pub cache: FxHashMap<Name, Cached>,
    /// What the sentry has mounted here, which comes before all else.
    pub mounts: Vec<(Name, Node)>,
    pub listing: Weak<Listing>,
    /// Counts changes to the entries.
    pub version: u64,
    /// The tick until which the host's folder is taken to have no default ACL.
    pub no_default_acl_until: i64,
}

/// A name that the overlay decides.
pub(super) struct Entry {
    /// `None` if the name was removed.
    pub node: Option<Node>,
    pub cover: Cover,
    pub _charge: Charge,
}

/// What the host had under an entry's name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Cover {
    Nothing,
    /// A file whose text has not been saved as a merge base.
    Unsaved,
    Saved,
}

pub(super) struct Cached {
    /// `None` if the host has no such name.
    pub node: Option<Node>,
    /// The view leaves the name out, so the host was not asked.
    pub is_withheld: bool,
    pub expires: i64,
}

/// While this lives, opening its node for writing fails with ETXTBSY.
pub struct WriteDenial(Node);

impl Node {
    /// Wraps one of the sentry's files.
    pub fn new_foreign(foreign: Arc<dyn Foreign>) -> Node {
        Node::assemble(foreign.kind(), Some(foreign), State::default())
    }

    pub(super) fn new(state: State) -> Node {
        Node::assemble(state.attributes.stat.kind(), None, state)
    }

    fn assemble(kind: Kind, foreign: Option<Arc<dyn Foreign>>, state: State) -> Node {
        let (subscriber, write_denials, mark, copying) = Default::default();
        Node(Arc::new(Inode {
            serial: new_serial(),
            kind,
            foreign,
            subscriber,
            write_denials,
            mark,
            copying,
            state: RwLock::new(state),
        }))
    }

    /// The number by which facts name it.
    pub fn serial(&self) -> Serial {
        self.0.serial
    }

    /// Its content file has been opened, and tagged if it stays so; or it has been changed.
    pub fn note_content_used(&self) {
        let mut state = self.write();
        state.uses = state.uses.wrapping_add(1);
    }

    /// Its type.
    pub fn kind(&self) -> Kind {
        self.0.kind
    }

    /// The sentry's file, if it is one.
    pub fn foreign(&self) -> Option<&dyn Foreign> {
        self.0.foreign.as_deref()
    }

    /// The host file that it came from, or that file's frozen copy, also after a copy-up.
    pub fn host_file(&self) -> Option<FileId> {
        let state = self.read();
        let copy = state.frozen_copy.as_deref().copied();
        copy.or_else(|| state.origin.as_ref().map(|_| state.attributes.stat.id()))
    }

    /// Whether its content is in the overlay.
    pub fn is_stored(&self) -> bool {
        self.read().is_stored()
    }

    /// Its content file, once that has been opened.
    pub fn content_file(&self) -> Option<FileId> {
        self.read().content.as_ref()?.id
    }

    /// Whether it has no name, and has content that goes when the node does.
    pub fn is_orphan(&self) -> bool {
        let state = self.read();
        state.is_stored() && state.stat().nlink == 0
    }

    /// True from its copy-up until [`Node::note_readers_moved`].
    pub fn may_have_host_readers(&self) -> bool {
        self.read().may_have_host_readers
    }

    /// Whoever had the host's file open has been dealt with.
    pub fn note_readers_moved(&self) {
        self.write().may_have_host_readers = false;
    }

    /// A reference that does not keep it alive.
    pub fn downgrade(&self) -> WeakNode {
        WeakNode(Arc::downgrade(&self.0))
    }

    /// A number that is the sentry's to keep, at first 0. It lasts as long as the node is cached.
    pub fn mark(&self) -> u64 {
        self.0.mark.load(Ordering::Relaxed)
    }

    /// Sets what [`Node::mark`] returns.
    pub fn set_mark(&self, mark: u64) {
        self.0.mark.store(mark, Ordering::Relaxed);
    }

    /// Marks the file as a running program.
    pub fn deny_write(&self) -> WriteDenial {
        self.0.write_denials.fetch_add(1, Ordering::AcqRel);
        WriteDenial(self.clone())
    }

    pub(super) fn check_not_running(&self) -> Result<()> {
        match self.0.write_denials.load(Ordering::Acquire) {
            0 => Ok(()),
            _ => Err(Errno::ETXTBSY),
        }
    }

    pub(super) fn is_folder(&self) -> bool {
        self.kind() == Kind::Directory
    }

    pub(super) fn read(&self) -> RwLockReadGuard<'_, State> {
        self.0.state.read()
    }

    /// As [`Self::read`]. From now on, `to`'s subscriber hears of changes.
    pub(super) fn read_to_publish(&self, to: &dyn Publisher) -> RwLockReadGuard<'_, State> {
        self.0.subscriber.get_or_init(|| to.subscriber());
        self.read()
    }

    pub(super) fn write(&self) -> StateGuard<'_> {
        let state = self.0.state.write();
        StateGuard::new(self.serial(), state, self.0.subscriber.get().copied())
    }

    pub(super) fn lock_copying(&self) -> MutexGuard<'_, ()> {
        self.0.copying.lock()
    }

    pub(super) fn place(&self) -> Option<Place> {
        self.read().places.last().cloned()
    }

    pub(super) fn holders(&self) -> usize {
        Arc::strong_count(&self.0)
    }
}

pub(super) fn new_serial() -> Serial {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl WeakNode {
    /// The node, if anything still holds it.
    pub fn upgrade(&self) -> Option<Node> {
        self.0.upgrade().map(Node)
    }

    pub(super) fn is_alive(&self) -> bool {
        self.0.strong_count() > 0
    }
}

impl State {
    pub fn stat(&self) -> &Stat {
        &self.attributes.stat
    }

    pub fn is_stored(&self) -> bool {
        self.attributes.own.contains(Own::CONTENT)
    }

    /// Whether its content file is known to be neither open nor mapped.
    pub fn is_closed(&self) -> bool {
        self.closed_after == Some(self.uses)
    }

    /// The real files that a new descriptor of it may be.
    pub fn real_files(&self) -> [Option<(FileId, Backing)>; 2] {
        if self.is_stored() {
            let content = self.content.as_ref().and_then(|content| content.id);
            return [content.map(|id| (id, Backing::Content)), None];
        }
        let copy = self.frozen_copy.as_deref().map(|&id| (id, Backing::Copy));
        [copy, self.origin.as_ref().map(|_| (self.stat().id(), Backing::Host))]
    }

    /// The origin, if the status that came from it is too old to use.
    pub fn stale_origin(&self, now: i64) -> Option<&Origin> {
        self.origin.as_ref().filter(|_| now >= self.expires)
    }

    pub fn folder(&self) -> Result<&Folder> {
        self.folder.as_deref().ok_or(Errno::ENOTDIR)
    }

    pub fn folder_mut(&mut self) -> Result<&mut Folder> {
        self.folder.as_deref_mut().ok_or(Errno::ENOTDIR)
    }

    pub fn add_place(&mut self, place: Place) {
        if std::mem::take(&mut self.unlinked) {
            self.places.clear();
        }
        self.places.reserve_exact(usize::from(self.places.is_empty()));
        self.places.push(place);
    }

    pub fn remove_place(&mut self, folder: &Node, name: &[u8]) {
        match self.places.iter().rposition(|at| at.folder == *folder && *at.name == *name) {
            Some(_) if self.places.len() == 1 => self.unlinked = true,
            Some(index) => drop(self.places.remove(index)),
            None => {}
        }
    }
}

/// Removes a name, and gives back the memory of a map that has become mostly empty.
pub(super) fn remove_name<T>(map: &mut FxHashMap<Name, T>, name: &[u8]) {
    map.remove(name);
    if map.capacity() > 4 * map.len() + 8 {
        map.shrink_to(2 * map.len());
    }
}

impl Folder {
    pub fn over(lower: Option<Arc<HostFolder>>) -> Box<Folder> {
        Box::new(Folder { lower, ..Folder::default() })
    }

    pub fn mounted(&self, name: &[u8]) -> Option<&Node> {
        self.mounts.iter().find(|(at, _)| **at == *name).map(|(_, node)| node)
    }

    pub fn entries_changed(&mut self) {
        self.version += 1;
        self.listing = Weak::new();
    }

    /// Empties the folder, and returns the nodes that it held.
    pub fn take_children(&mut self) -> impl Iterator<Item = Node> + use<> {
        let entries = std::mem::take(&mut self.entries).into_values().map(|entry| entry.node);
        let cached = std::mem::take(&mut self.cache).into_values().map(|cached| cached.node);
        entries.chain(cached).flatten()
    }
}

impl Drop for Inode {
    fn drop(&mut self) {
        let state = self.state.get_mut();
        if let Some(content) = &state.content
            && (self.kind == Kind::Fifo || state.stat().nlink == 0)
        {
            content.store.discard(state.number, content.durable);
        }
        // A guest chooses how deep the chain of folders is, so it is released in a loop.
        let mut above = std::mem::take(&mut state.places);
        while let Some(place) = above.pop() {
            if let Some(mut folder) = Arc::into_inner(place.folder.0) {
                above.append(&mut folder.state.get_mut().places);
            }
        }
    }
}

impl Drop for WriteDenial {
    fn drop(&mut self) {
        self.0.0.write_denials.fetch_sub(1, Ordering::AcqRel);
    }
}

impl PartialEq for Node {
    fn eq(&self, other: &Node) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Node {}

impl Hash for Node {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        Arc::as_ptr(&self.0).hash(hasher);
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        write!(to, "{:?}@{:p}", self.kind(), Arc::as_ptr(&self.0))
    }
}

impl fmt::Debug for WriteDenial {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        to.debug_tuple("WriteDenial").field(&self.0).finish()
    }
}
