//! Publishes what the guest's shortcut needs to know of descriptors, and of the files behind them.

use std::sync::{Arc, Weak};

use nix::Result;
use nix::unistd::{Whence, lseek};
use parking_lot::{Mutex, MutexGuard};
use vfs::{Caller, Listing, Node};

use super::descriptor::{Descriptor, OpenFile};
use super::directories::Directory;
use super::files::Files;
use super::tags;
use crate::answers::Publisher;
use crate::task::{PendingCall, Task};

/// A larger folder is listed only when the guest asks.
const MAX_LISTED_AHEAD: u64 = 4096;

/// Set while a task lists the directories that it opens, to the last that was listed ahead for it.
#[derive(Default)]
struct ListsAhead(Mutex<Option<Weak<Directory>>>);

fn lists_ahead(task: &Task) -> MutexGuard<'_, Option<Weak<Directory>>> {
    task.locals.get::<ListsAhead>().0.lock()
}

/// The task has made a trip for a listing.
pub fn expect_listings(task: &Task) {
    *lists_ahead(task) = Some(Weak::new());
}

impl Files {
    pub fn publish_status(&self, to: &Publisher, who: &Caller, node: &Node) {
        self.vfs.publish_status(to, who.credentials, node, tags::are_all_closed);
    }

    /// Publishes what `fstat` says of a descriptor.
    pub fn publish_descriptor(&self, to: &Publisher, who: &Caller, descriptor: &Descriptor) {
        match &descriptor.file {
            Some(OpenFile::File(node)) => self.vfs.publish_file(to, descriptor.id(), node),
            Some(OpenFile::Directory(directory)) => self.publish_status(to, who, &directory.node),
            _ => {}
        }
    }

    /// A new listing for the directory. The caller holds its `listing`, and puts it there.
    pub fn list(&self, call: &PendingCall, directory: &Directory) -> Result<Arc<Listing>> {
        let listing = self.vfs.list(&call.caller(), &directory.node)?;
        self.directories.note_listed(directory, &listing);
        self.directories.publish(directory);
        Ok(listing)
    }

    /// The caller is about to be given `directory`. If it has been listing those that it opens, it
    /// will find this one's status and entries without a trip.
    pub(super) fn publish_directory(&self, call: &PendingCall, directory: &Arc<Directory>) {
        let Some(to) = self.answers.publisher() else { return };
        let is_unread = |last: &mut Weak<Directory>| {
            let copy = last.upgrade().and_then(|last| last.copy());
            copy.is_some_and(|copy| lseek(copy, 0, Whence::SeekCur) == Ok(0))
        };
        let mut last = lists_ahead(call.task);
        last.take_if(is_unread);
        if last.is_some() && self.vfs.entries_at_most(&directory.node) <= MAX_LISTED_AHEAD {
            *last = Some(Arc::downgrade(directory));
            let mut listing = directory.listing.lock();
            *listing = self.list(call, directory).ok();
            listing.iter().for_each(|it| self.vfs.publish_listing(&to, &directory.node, it));
        }
        self.directories.publish(directory);
        self.publish_status(&to, &call.caller(), &directory.node);
    }
}
