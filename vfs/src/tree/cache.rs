//! Finding one name in one folder, and remembering what the host said.
//!
//! Hits and misses are both kept for [`FRESH_FOR`]. The number kept is bounded, apart from
//! nodes that are in use.

use std::sync::Arc;

use nix::errno::Errno;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::Vfs;
use super::access;
use super::create::FIRST_NEW_INO;
use super::list::Listing;
use super::node::{Cached, Folder, Name, Node, Place, State, WeakNode, remove_name};
use super::permission::SEARCH;
use crate::host::{self, NAME_MAX, if_present};
use crate::lower::{FRESH_FOR, HostFolder, Origin};
use crate::ring::Ring;
use crate::store::record::{Attributes, Own};
use crate::view::compiled::Appearance;
use crate::{Credentials, FileId, Kind, Result, Stat, Time};

/// The most names of the host that are remembered.
const CACHED_NAMES: usize = 32 * 1024;
/// The most folder listings that are remembered.
const CACHED_LISTINGS: usize = 256;
/// And of small ones, so that a tree whose files were all asked about is not then listed again.
const CACHED_SMALL_LISTINGS: usize = 8192;

/// Tells host files apart. The time of birth guards against a reused inode number.
type LinkKey = (FileId, Option<Time>);

pub(super) struct Caches {
    names: Ring<(WeakNode, Name)>,
    pub listings: Ring<Arc<Listing>>,
    pub small_listings: Ring<Arc<Listing>>,
    /// The one node of each host file that has several names.
    linked: Mutex<FxHashMap<LinkKey, WeakNode>>,
}

impl Caches {
    pub fn new() -> Caches {
        let listings = |count| Ring::without_stale(count, |it| Arc::weak_count(it) == 0);
        Caches {
            // A folder shares the name while it has it cached, and points to its current listing.
            names: Ring::without_stale(CACHED_NAMES, |(_, name)| Arc::strong_count(name) == 1),
            listings: listings(CACHED_LISTINGS),
            small_listings: listings(CACHED_SMALL_LISTINGS),
            linked: Mutex::default(),
        }
    }

    /// Returns the node that all names of `node`'s host file share.
    pub fn share(&self, node: Node) -> Node {
        let key = link_key(node.read().stat());
        let mut linked = self.linked.lock();
        if let Some(known) = linked.get(&key).and_then(WeakNode::upgrade) {
            return known;
        }
        if linked.len() == linked.capacity() {
            linked.retain(|_, node| node.is_alive());
            let room = linked.len();
            linked.reserve(room);
        }
        linked.insert(key, node.downgrade());
        node
    }

    pub fn take_folders(&self) -> Vec<Node> {
        self.names.take_all().iter().filter_map(|(folder, _)| folder.upgrade()).collect()
    }
}

fn link_key(stat: &Stat) -> LinkKey {
    (stat.id(), stat.btime)
}

pub(super) fn has_other_names(stat: &Stat) -> bool {
    stat.nlink > 1 && stat.kind() != Kind::Directory
}

/// Forgets a cached name, unless that would let a node in use get a twin.
fn evict((folder, name): &(WeakNode, Name)) -> bool {
    let Some(folder) = folder.upgrade() else { return true };
    let cached = |state: &State| state.folder().ok()?.cache.get(name)?.node.clone();
    let known = cached(&folder.read());
    let is_shared = known.is_some_and(|node| has_other_names(node.read().stat()));
    let mut state = folder.write();
    let Ok(Folder { cache, .. }) = state.folder_mut() else { return true };
    let node = cache.get(name).and_then(|cached| cached.node.as_ref());
    if !is_shared && node.is_some_and(|node| node.holders() > 1) {
        return false;
    }
    remove_name(cache, name);
    true
}

/// What a name stands for.
pub(super) struct Found {
    pub node: Option<Node>,
    /// Whether the host gave the answer, because the overlay has no entry.
    pub from_host: bool,
    /// Whether there is no node because the view leaves the name out.
    pub is_withheld: bool,
}

impl Vfs {
    /// Looks up `name` in a folder of the tree, which `credentials` must be allowed to search.
    pub(super) fn find(
        &self,
        credentials: &Credentials,
        folder: &Node,
        name: &[u8],
        now: i64,
    ) -> Result<Found> {
        let mut state = folder.read();
        if state.stale_origin(now).is_some() {
            drop(state);
            self.refresh(folder, now)?;
            state = folder.read();
        }
        if !access::is_plainly_allowed(credentials, &state, SEARCH) && state.folder.is_some() {
            let stat = *state.stat();
            drop(state);
            self.check_access(credentials, folder, &stat, SEARCH)?;
            state = folder.read();
        }
        let names = state.folder()?;
        if name.len() > NAME_MAX {
            return Err(Errno::ENAMETOOLONG);
        }
        if let Some(node) = names.mounted(name) {
            return Ok(Found { node: Some(node.clone()), from_host: false, is_withheld: false });
        }
        if let Some(entry) = names.entries.get(name) {
            return Ok(Found { node: entry.node.clone(), from_host: false, is_withheld: false });
        }
        let Some(lower) = names.lower.as_ref().filter(|_| !state.unlinked) else {
            return Ok(Found { node: None, from_host: false, is_withheld: false });
        };
        let known = match names.cache.get(name) {
            Some(cached) if now < cached.expires => {
                return Ok(Found {
                    node: cached.node.clone(),
                    from_host: true,
                    is_withheld: cached.is_withheld,
                });
            }
            expired => expired.and_then(|cached| cached.node.clone()),
        };
        let lower = Arc::clone(lower);
        drop(state);
        self.ask_host(folder, lower, name.into(), known, now)
    }

    fn ask_host(
        &self,
        folder: &Node,
        lower: Arc<HostFolder>,
        name: Name,
        known: Option<Node>,
        now: i64,
    ) -> Result<Found> {
        let mut expires = now + FRESH_FOR;
        let mut node = None;
        let stat = self.lower.stat(&lower, &name)?;
        let is_withheld =
            stat.is_none() && self.lower.appearance(&lower, &name) == Appearance::Absent;
        if is_withheld && known.is_none() {
            // The host was not asked, and remembering each random name in /tmp would fill the cache.
            let entry = folder.read().folder()?.entries.get(&name).map(|entry| entry.node.clone());
            let is_absent = entry.is_none();
            return Ok(Found {
                node: entry.flatten(),
                from_host: is_absent,
                is_withheld: is_absent,
            });
        }
        if let Some(stat) = stat {
            let origin = Origin { folder: lower, name: Arc::clone(&name) };
            node = match known.clone().filter(|known| known.follow(&stat, expires)) {
                None => self.mirror(&origin, stat, expires)?,
                same => same,
            };
            if has_other_names(&stat) {
                node = node.map(|node| self.caches.share(node));
                node.iter().for_each(|shared| _ = shared.follow(&stat, expires));
                // Any of its names may go, so each lookup ties it to one that is there.
                expires = 0;
            }
            let place = Place { folder: folder.clone(), name: Arc::clone(&name) };
            node.iter().for_each(|node| node.seen_at(&origin, &place));
        }

        let mut state = folder.write();
        state.withdraw_name(&name);
        let names = state.folder_mut()?;
        if let Some(entry) = names.entries.get(&name) {
            return Ok(Found { node: entry.node.clone(), from_host: false, is_withheld: false });
        }
        let is_new = !names.cache.contains_key(&name);
        let cached = names.cache.entry(Arc::clone(&name)).or_insert(Cached {
            node: None,
            is_withheld,
            expires,
        });
        if cached.node.is_some() && cached.node != known {
            // Another thread was quicker, and its node may be in use already.
            node.clone_from(&cached.node);
        }
        *cached = Cached { node: node.clone(), is_withheld, expires };
        drop(state);

        if let Some(replaced) = known.filter(|known| Some(known) != node.as_ref()) {
            replaced.write().remove_place(folder, &name);
        }
        if is_new {
            self.caches.names.admit((folder.downgrade(), name), evict);
        }
        Ok(Found { node, from_host: true, is_withheld })
    }

    /// The node for a host file, or `None` if that has gone meanwhile.
    fn mirror(&self, origin: &Origin, stat: Stat, expires: i64) -> Result<Option<Node>> {
        let mut state = State { expires, ..State::default() };
        state.attributes = Attributes { stat, ..Attributes::default() };
        match stat.kind() {
            Kind::Directory => state.folder = Some(Folder::over(Some(self.lower.enter(origin)))),
            Kind::Symlink => match self.lower.read_link(&origin.folder, &origin.name) {
                Ok(target) => state.target = Some(target.into()),
                Err(Errno::ENOENT | Errno::EINVAL) => return Ok(None),
                Err(error) => return Err(error),
            },
            _ => {}
        }
        Ok(Some(Node::new(state)))
    }

    /// Brings a node's status up to date with its origin, if that is due.
    pub(super) fn refresh(&self, node: &Node, now: i64) -> Result<()> {
        let Some(origin) = node.read().stale_origin(now).cloned() else { return Ok(()) };
        let expires = now + FRESH_FOR;
        let stat = self.lower.stat(&origin.folder, &origin.name)?;
        let is_followed = stat.is_some_and(|stat| node.follow(&stat, expires));
        let mut state = node.write();
        state.expires = expires;
        let is_copy = state.is_stored() || (state.recorded && !is_followed);
        if is_copy
            && stat.is_none_or(|stat| link_key(&stat) != link_key(state.stat()))
            && !state.attributes.own.contains(Own::LINKS)
        {
            // The host is free to give the inode number to another file now.
            state.attributes.stat.ino = FIRST_NEW_INO + state.number;
        }
        Ok(())
    }

    /// Makes the next lookup of a clean node's name ask the host.
    pub(super) fn distrust(&self, node: &Node) {
        let Some(Place { folder, name }) = node.place() else { return };
        let mut state = folder.write();
        state.withdraw_name(&name);
        let Ok(folder) = state.folder_mut() else { return };
        folder.lower.iter().for_each(|lower| self.lower.distrust(lower));
        folder.cache.entry(name).and_modify(|cached| cached.expires = 0);
    }

    /// The node that has taken a clean node's name on the host.
    pub(super) fn successor(&self, node: &Node) -> Result<Node> {
        let Place { folder, name } = node.place().ok_or(Errno::ENOENT)?;
        let root = Credentials { uid: 0, gid: 0, groups: Arc::new([]) };
        let found = if_present(self.find(&root, &folder, &name, host::ticks()))?;
        found.filter(|found| found.from_host).and_then(|found| found.node).ok_or(Errno::ENOENT)
    }
}

impl Node {
    /// Notes the host's name by which a node has just been found.
    fn seen_at(&self, origin: &Origin, place: &Place) {
        let mut state = self.write();
        if state.stat().nlink == 0 && state.origin.is_some() {
            // The guest has removed it since the host was asked.
            return;
        }
        if !state.recorded {
            (state.origin, state.unlinked) = (Some(origin.clone()), true);
        }
        if state.unlinked {
            state.add_place(place.clone());
        }
    }

    /// Takes in its origin's present status. Returns false if that is another file's.
    pub(super) fn follow(&self, host: &Stat, expires: i64) -> bool {
        let mut state = self.write();
        let (mine, recorded) = (state.stat(), state.recorded);
        let is_same_file = link_key(mine) == link_key(host);
        let is_same = match self.kind() {
            kind if kind != host.kind() => false,
            // Folders, and files that the guest has moved or changed, go by their path.
            Kind::Directory => true,
            Kind::File if recorded && !has_other_names(mine) => true,
            // Without a time of birth, only this shows that the target may be another.
            Kind::Symlink => is_same_file && mine.mtime == host.mtime,
            _ => is_same_file,
        };
        if is_same && !state.is_stored() {
            state.attributes.follow_origin(&Stat { nlink: host.nlink.max(1), ..*host }, recorded);
            state.expires = expires;
        }
        is_same
    }
}
