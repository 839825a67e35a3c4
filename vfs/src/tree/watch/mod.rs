//! inotify.
//!
//! Events have three sources. The tree's own calls report what they did. Writes, which the
//! sentry never sees, are reported by a real inotify watch on the content folder. The host's
//! changes are reported by real watches on the origins of watched nodes. The real events are
//! read by one thread, and also ahead of each of the tree's calls, which keeps them in order.
//!
//! Nothing here runs until a guest makes its first watcher. The hub's lock comes after a node's
//! `copying` and before its state, and is never taken under the edit lock.

mod hub;
mod queue;
mod real;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::Waker;

use nix::errno::Errno;
use nix::sys::inotify::AddWatchFlags as Mask;

pub(super) use self::hub::{Hub, Watches};
use self::queue::Queue;
use super::permission::READ;
use super::{Node, Vfs};
use crate::{Caller, Result};

const EXCLUDE_UNLINKED: Mask = Mask::from_bits_retain(libc::IN_EXCL_UNLINK);
const ADD_TO_MASK: Mask = Mask::from_bits_retain(libc::IN_MASK_ADD);
const ONLY_CREATE: Mask = Mask::from_bits_retain(libc::IN_MASK_CREATE);

/// A guest's inotify instance. It ends when this is dropped.
pub struct Watcher {
    vfs: Arc<Vfs>,
    hub: Arc<Hub>,
    id: u64,
}

impl Vfs {
    /// `inotify_init`. The descriptor is the guest's: a pipe that holds the oldest events.
    pub fn watcher(self: &Arc<Self>, nonblocking: bool) -> Result<(Watcher, OwnedFd)> {
        let hub = {
            let _one_at_a_time = self.hub_start.lock();
            match self.hub.get() {
                Some(hub) => Arc::clone(hub),
                None => Hub::start(self).map(|hub| Arc::clone(self.hub.get_or_init(|| hub)))?,
            }
        };
        let (id, descriptor) = hub.lock().add_instance(nonblocking)?;
        Ok((Watcher { vfs: Arc::clone(self), hub, id }, descriptor))
    }

    /// Whether a watcher hears when a stored file that was only read is closed.
    pub fn reports_readers_closing(&self) -> bool {
        let mut reports = false;
        self.notify(|watches| reports = watches.content_events.contains(Mask::IN_CLOSE_NOWRITE));
        reports
    }

    /// Delivers the real events so far, while names still are what they were.
    pub(super) fn deliver_real_events(&self) {
        self.notify(|watches| watches.read_real_events(self));
    }

    /// Reports an event to the watchers of a node and of its folder.
    pub(super) fn report(&self, node: &Node, event: Mask) {
        self.notify(|watches| {
            watches.read_real_events(self);
            watches.happened(node, event);
        });
    }

    /// Runs `report` if anything is being watched.
    pub(super) fn notify(&self, report: impl FnOnce(&mut Watches)) {
        if let Some(hub) = self.hub.get().filter(|hub| hub.has_watches()) {
            report(&mut hub.lock());
        }
    }
}

impl Watcher {
    /// `inotify_add_watch`, on a node that the caller has looked up.
    pub fn add(&self, caller: &Caller, node: &Node, mask: u32) -> Result<i32> {
        let mask = Mask::from_bits_retain(mask);
        if mask.is_empty() || mask.contains(ADD_TO_MASK | ONLY_CREATE) {
            return Err(Errno::EINVAL);
        }
        if mask.contains(Mask::IN_ONLYDIR) && !node.is_folder() {
            return Err(Errno::ENOTDIR);
        }
        self.vfs.check_access(caller.credentials, node, &self.vfs.access_stat(node)?, READ)?;
        let mut watches = self.hub.lock();
        // What happened before the watch is not its to report.
        watches.read_real_events(&self.vfs);
        watches.add(&self.vfs, self.id, node, mask)
    }

    /// `read`: as many whole events as fit in `room` bytes. If there are none, it gives none, and
    /// the next one wakes `thread`.
    pub fn read(&self, room: usize, thread: i32, waker: Waker) -> Result<Vec<u8>> {
        self.with_queue(|queue| {
            let events = queue.take(room)?;
            if events.is_empty() {
                queue.readers.insert(thread, waker);
            }
            Ok(events)
        })
    }

    /// `FIONREAD`.
    pub fn queued_bytes(&self) -> Result<usize> {
        self.with_queue(|queue| queue.size())
    }

    fn with_queue<T>(&self, work: impl FnOnce(&mut Queue) -> Result<T>) -> Result<T> {
        let mut watches = self.hub.lock();
        watches.read_real_events(&self.vfs);
        work(watches.queue(self.id)?)
    }

    /// `inotify_rm_watch`.
    pub fn remove(&self, wd: i32) -> Result<()> {
        let mut watches = self.hub.lock();
        watches.read_real_events(&self.vfs);
        watches.remove(self.id, wd)
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.hub.lock().remove_instance(self.id);
    }
}
