//! Who watches what, and handing each event to them.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::inotify::{AddWatchFlags as Mask, InitFlags, Inotify, WatchDescriptor};
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;

use super::queue::Queue;
use super::{ADD_TO_MASK, EXCLUDE_UNLINKED, ONLY_CREATE};
use crate::Result;
use crate::tree::node::{Place, WeakNode};
use crate::tree::{Node, Vfs};

const MAX_INSTANCES: usize = 256;
const MAX_WATCHED_NODES: usize = 512 * 1024;

pub struct Hub {
    watches: Mutex<Watches>,
    signals: Arc<Signals>,
}

/// What is used without the hub's lock.
pub(super) struct Signals {
    pub inotify: Inotify,
    wake: EventFd,
    has_watches: AtomicBool,
}

struct Instance {
    queue: Queue,
    nodes: FxHashMap<i32, WeakNode>,
    last_wd: i32,
}

struct Subscription {
    instance: u64,
    wd: i32,
    mask: Mask,
}

#[derive(Default)]
pub(super) struct Watched {
    subscriptions: Vec<Subscription>,
    /// The real watch on its origin.
    pub real: Option<WatchDescriptor>,
}

pub struct Watches {
    pub(super) signals: Arc<Signals>,
    instances: FxHashMap<u64, Instance>,
    pub(super) nodes: FxHashMap<Node, Watched>,
    pub(super) origins: FxHashMap<WatchDescriptor, Vec<WeakNode>>,
    pub(super) contents: Option<WatchDescriptor>,
    /// What that watch reports.
    pub(super) content_events: Mask,
    last_id: u64,
    last_cookie: u32,
}

impl Hub {
    pub(super) fn start(vfs: &Arc<Vfs>) -> Result<Arc<Hub>> {
        let signals = Arc::new(Signals {
            inotify: Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?,
            wake: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
            has_watches: AtomicBool::new(false),
        });
        let watches = Watches {
            signals: Arc::clone(&signals),
            instances: FxHashMap::default(),
            nodes: FxHashMap::default(),
            origins: FxHashMap::default(),
            contents: None,
            content_events: Mask::empty(),
            last_id: 0,
            last_cookie: 0,
        };
        let hub = Arc::new(Hub { watches: Mutex::new(watches), signals });
        let (vfs, served) = (Arc::downgrade(vfs), Arc::clone(&hub));
        let thread = std::thread::Builder::new().name("inotify".into());
        thread.spawn(move || served.serve(&vfs)).map_err(|_| Errno::ENOMEM)?;
        Ok(hub)
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Watches> {
        self.watches.lock()
    }

    pub(super) fn has_watches(&self) -> bool {
        self.signals.has_watches.load(Ordering::Acquire)
    }

    /// Makes the thread look again at what it waits for, and at whether the tree still exists.
    pub fn wake(&self) {
        self.signals.wake();
    }

    fn serve(&self, vfs: &Weak<Vfs>) {
        loop {
            let pipes = self.lock().backlogged_pipes();
            let wanted = pipes.iter().map(|pipe| PollFd::new(pipe.as_fd(), PollFlags::POLLOUT));
            let own = [self.signals.inotify.as_fd(), self.signals.wake.as_fd()];
            let mut polled: Vec<_> =
                wanted.chain(own.map(|fd| PollFd::new(fd, PollFlags::POLLIN))).collect();
            // An error is an interruption or a lack of memory, and the next round tries again.
            _ = poll(&mut polled, PollTimeout::NONE);
            _ = self.signals.wake.read();
            let Some(vfs) = vfs.upgrade() else { return };
            let mut watches = self.lock();
            watches.instances.values_mut().for_each(|instance| instance.queue.send());
            watches.read_real_events(&vfs);
        }
    }
}

impl Signals {
    fn wake(&self) {
        // It fails only if the counter is full, and then the thread is awake already.
        _ = self.wake.write(1);
    }
}

impl Watches {
    fn backlogged_pipes(&self) -> Vec<Arc<OwnedFd>> {
        let queues = self.instances.values().map(|instance| &instance.queue);
        queues.filter(|queue| queue.has_backlog()).map(|queue| Arc::clone(&queue.pipe)).collect()
    }

    pub(super) fn queue(&mut self, id: u64) -> Result<&mut Queue> {
        self.instances.get_mut(&id).map(|instance| &mut instance.queue).ok_or(Errno::EBADF)
    }

    pub(super) fn add_instance(&mut self, nonblocking: bool) -> Result<(u64, OwnedFd)> {
        if self.instances.len() >= MAX_INSTANCES {
            return Err(Errno::EMFILE);
        }
        let (queue, descriptor) = Queue::new(nonblocking)?;
        self.last_id += 1;
        self.instances
            .insert(self.last_id, Instance { queue, nodes: FxHashMap::default(), last_wd: 0 });
        Ok((self.last_id, descriptor))
    }

    pub(super) fn remove_instance(&mut self, id: u64) {
        let Some(instance) = self.instances.remove(&id) else { return };
        for node in instance.nodes.values().filter_map(WeakNode::upgrade) {
            self.unsubscribe(&node, |each| each.instance == id);
        }
        self.signals.wake();
    }

    pub(super) fn add(&mut self, vfs: &Vfs, id: u64, node: &Node, mask: Mask) -> Result<i32> {
        let last_wd = self.instances.get(&id).ok_or(Errno::EBADF)?.last_wd;
        if last_wd == i32::MAX
            || (self.nodes.len() >= MAX_WATCHED_NODES && !self.nodes.contains_key(node))
        {
            return Err(Errno::ENOSPC);
        }
        self.nodes.entry(node.clone()).or_default();
        self.signals.has_watches.store(true, Ordering::Release);
        if let Err(error) = self.watch_for_real(vfs, node, mask) {
            self.unsubscribe(node, |_| false);
            return Err(error);
        }
        let subscriptions = &mut self.nodes.entry(node.clone()).or_default().subscriptions;
        if let Some(known) = subscriptions.iter_mut().find(|each| each.instance == id) {
            if mask.contains(ONLY_CREATE) {
                return Err(Errno::EEXIST);
            }
            known.mask = if mask.contains(ADD_TO_MASK) { known.mask | mask } else { mask };
            return Ok(known.wd);
        }
        let wd = last_wd + 1;
        subscriptions.push(Subscription { instance: id, wd, mask });
        self.instances.entry(id).and_modify(|instance| {
            instance.last_wd = wd;
            instance.nodes.insert(wd, node.downgrade());
        });
        Ok(wd)
    }

    pub(super) fn remove(&mut self, id: u64, wd: i32) -> Result<()> {
        let node = self.instances.get(&id).and_then(|instance| instance.nodes.get(&wd)?.upgrade());
        self.unsubscribe(&node.ok_or(Errno::EINVAL)?, |each| each.instance == id);
        Ok(())
    }

    fn unsubscribe(&mut self, node: &Node, ends: impl Fn(&Subscription) -> bool) {
        let Some(watched) = self.nodes.get_mut(node) else { return };
        for ended in watched.subscriptions.extract_if(.., |each| ends(each)) {
            if let Some(instance) = self.instances.get_mut(&ended.instance) {
                instance.nodes.remove(&ended.wd);
                instance.push(&self.signals, ended.wd, Mask::IN_IGNORED, 0, b"");
            }
        }
        if watched.subscriptions.is_empty() {
            let real = self.nodes.remove(node).and_then(|watched| watched.real);
            self.release_real_watches(real);
            self.signals.has_watches.store(!self.nodes.is_empty(), Ordering::Release);
        }
    }

    /// Sends an event to the watchers of `node`. With a name, it is about that entry of it.
    pub(super) fn send(
        &mut self,
        node: &Node,
        event: Mask,
        cookie: u32,
        name: &[u8],
        unlinked: bool,
    ) {
        let Some(watched) = self.nodes.get(node) else { return };
        let wants = |each: &Subscription| {
            each.mask.intersects(event & Mask::IN_ALL_EVENTS)
                && !(unlinked && each.mask.contains(EXCLUDE_UNLINKED))
        };
        for each in watched.subscriptions.iter().filter(|each| wants(each)) {
            if let Some(instance) = self.instances.get_mut(&each.instance) {
                instance.push(&self.signals, each.wd, event, cookie, name);
            }
        }
        self.unsubscribe(node, |each| wants(each) && each.mask.contains(Mask::IN_ONESHOT));
    }

    pub(super) fn overflowed(&mut self) {
        for instance in self.instances.values_mut() {
            instance.push(&self.signals, -1, Mask::IN_Q_OVERFLOW, 0, b"");
        }
    }

    fn send_to_folder(&mut self, place: &Place, node: &Node, event: Mask, cookie: u32) {
        self.send(&place.folder, event | folder_flag(node), cookie, &place.name, false);
    }

    fn send_to_itself(&mut self, node: &Node, event: Mask) {
        self.send(node, event, 0, b"", false);
    }

    /// Something happened to a file, which its own watchers and its folder's hear of.
    pub fn happened(&mut self, node: &Node, event: Mask) {
        let event = event | folder_flag(node);
        let (place, unlinked) = (node.place(), node.read().unlinked);
        if let Some(place) = place {
            self.send(&place.folder, event, 0, &place.name, unlinked);
        }
        self.send_to_itself(node, event);
    }

    pub(in crate::tree) fn created(&mut self, node: &Node, place: &Place) {
        self.send_to_itself(node, Mask::IN_ATTRIB);
        self.send_to_folder(place, node, Mask::IN_CREATE, 0);
    }

    pub(in crate::tree) fn moved(
        &mut self,
        node: &Node,
        from: &Place,
        to: &Place,
        replaced: Option<&Node>,
    ) {
        // The host's cookies have the top bit set.
        self.last_cookie = self.last_cookie % (u32::MAX >> 1) + 1;
        self.send_to_folder(from, node, Mask::IN_MOVED_FROM, self.last_cookie);
        self.send_to_folder(to, node, Mask::IN_MOVED_TO, self.last_cookie);
        replaced
            .iter()
            .for_each(|old| self.send_to_itself(old, Mask::IN_ATTRIB | folder_flag(old)));
        self.send_to_itself(node, Mask::IN_MOVE_SELF);
        replaced.iter().for_each(|old| self.lost_name(old));
    }

    pub(in crate::tree) fn removed(&mut self, node: &Node, place: &Place) {
        if !node.is_folder() {
            self.send_to_itself(node, Mask::IN_ATTRIB);
        }
        self.lost_name(node);
        self.send_to_folder(place, node, Mask::IN_DELETE, 0);
    }

    /// Linux waits for the last close, but the sentry learns of that only much later.
    fn lost_name(&mut self, node: &Node) {
        if node.read().stat().nlink == 0 {
            self.ended(node);
        }
    }

    pub(super) fn ended(&mut self, node: &Node) {
        self.send_to_itself(node, Mask::IN_DELETE_SELF);
        self.unsubscribe(node, |_| true);
    }
}

impl Instance {
    fn push(&mut self, signals: &Signals, wd: i32, event: Mask, cookie: u32, name: &[u8]) {
        let had_backlog = self.queue.has_backlog();
        self.queue.push(wd, event, cookie, name);
        if self.queue.has_backlog() && !had_backlog {
            signals.wake();
        }
    }
}

fn folder_flag(node: &Node) -> Mask {
    if node.is_folder() { Mask::IN_ISDIR } else { Mask::empty() }
}
