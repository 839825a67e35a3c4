//! Withdraws a node's facts when its state changes, so that no code that changes one can forget to.

use std::ops::{Deref, DerefMut};

use parking_lot::RwLockWriteGuard;

use super::acl;
use super::facts::{Backing, Serial, Subject, Subscriber};
use super::node::State;
use crate::store::record::Attributes;
use crate::{FileId, Stat};

/// A node's write lock. Before it is released, it withdraws the facts that no longer hold.
pub(super) struct StateGuard<'a> {
    serial: Serial,
    state: RwLockWriteGuard<'a, State>,
    published: Option<(&'static dyn Subscriber, Grounds)>,
}

/// All that the facts about a node rest on, but for its names.
struct Grounds {
    attributes: Attributes,
    has_acl: bool,
    is_unlinked: bool,
    above: Option<Serial>,
    expires: i64,
    uses: u32,
    entries_version: Option<u64>,
    real_files: [Option<(FileId, Backing)>; 2],
}

impl Grounds {
    fn of(state: &State) -> Grounds {
        Grounds {
            attributes: state.attributes,
            has_acl: state.xattrs.contains_key(acl::ACCESS),
            is_unlinked: state.unlinked,
            above: state.places.last().map(|place| place.folder.serial()),
            expires: state.expires,
            uses: state.uses,
            entries_version: state.folder.as_ref().map(|folder| folder.version),
            real_files: state.real_files(),
        }
    }

    /// What decides whether a walk passes through a folder, and where its `..` leads.
    fn passage(&self) -> impl PartialEq {
        let Stat { mode, uid, gid, .. } = self.attributes.stat;
        (mode, uid, gid, self.has_acl, self.is_unlinked, self.above)
    }
}

impl<'a> StateGuard<'a> {
    /// `subscriber` is who may have facts about the node.
    pub fn new(
        serial: Serial,
        state: RwLockWriteGuard<'a, State>,
        subscriber: Option<&'static dyn Subscriber>,
    ) -> Self {
        let published = subscriber.map(|to| (to, Grounds::of(&state)));
        StateGuard { serial, state, published }
    }

    /// The name may stand for something else when this lock is released.
    pub fn withdraw_name(&self, name: &[u8]) {
        self.published.iter().for_each(|(to, _)| to.withdraw(Subject::Name(self.serial, name)));
    }
}

impl Drop for StateGuard<'_> {
    fn drop(&mut self) {
        let Some((to, old)) = &self.published else { return };
        let new = Grounds::of(&self.state);
        let is_moved = new.expires < old.expires || new.passage() != old.passage();
        if is_moved && old.entries_version.is_some() {
            to.withdraw(Subject::Folder(self.serial));
        }
        if new.entries_version != old.entries_version {
            to.withdraw(Subject::Listing(self.serial));
        }
        let is_changed = is_moved || new.attributes != old.attributes;
        if is_changed || new.uses != old.uses {
            to.withdraw(Subject::Status(self.serial));
        }
        if is_changed && old.entries_version.is_none() {
            old.real_files.iter().flatten().for_each(|&(id, _)| to.withdraw(Subject::File(id)));
        }
    }
}

impl Deref for StateGuard<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for StateGuard<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}
