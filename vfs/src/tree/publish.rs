//! Publishing the tree's facts. [`super::guard::StateGuard`] withdraws them, and for a name,
//! whatever changes it.

use super::cache::has_other_names;
use super::facts::{Fact, Publisher, Subject};
use super::node::{State, new_serial};
use super::permission::{self, READ, SEARCH, WRITE};
use super::{Listing, Node, Vfs, access};
use crate::lower::FRESH_FOR;
use crate::{Credentials, DirEntry, FileId, Kind, host};

/// An entry's share of a host folder's size, on the low side.
const BYTES_PER_ENTRY: u64 = 24;

/// Facts that rest on nothing of the host's expire too, which bounds what a fault could cost.
fn expiry(state: &State, now: i64) -> i64 {
    if state.origin.is_some() { state.expires } else { now + FRESH_FOR }
}

fn rights(is_granted: impl Fn(u32) -> bool) -> u32 {
    [READ, WRITE, SEARCH].into_iter().filter(|&right| is_granted(right)).sum()
}

/// What the name stands for and until when, unless the host must be asked or the view withholds it.
fn known_name<'s>(state: &'s State, name: &[u8], now: i64) -> Option<(Option<&'s Node>, i64)> {
    let folder = state.folder().ok()?;
    let own = folder.mounted(name).map(Some);
    match own.or_else(|| folder.entries.get(name).map(|entry| entry.node.as_ref())) {
        Some(node) => Some((node, now + FRESH_FOR)),
        None if folder.lower.is_none() => Some((None, now + FRESH_FOR)),
        None => {
            let cached = folder.cache.get(name).filter(|it| !it.is_withheld && now < it.expires)?;
            Some((cached.node.as_ref(), cached.expires))
        }
    }
}

pub(super) fn folder(to: &dyn Publisher, who: &Credentials, folder: &Node, now: i64) {
    let subject = Subject::Folder(folder.serial());
    if to.has(subject, now) {
        return;
    }
    let state = folder.read_to_publish(to);
    if state.folder.is_some() && !state.unlinked && access::is_plainly_allowed(who, &state, SEARCH)
    {
        let above = state.places.last().map_or(folder, |place| &place.folder).serial();
        to.publish(subject, Fact::Folder { above }, expiry(&state, now));
    }
}

/// `found` is what a lookup has just made of the name.
pub(super) fn name(to: &dyn Publisher, folder: &Node, name: &[u8], found: Option<&Node>, now: i64) {
    let subject = Subject::Name(folder.serial(), name);
    // A record of a file without a node went when this one was made.
    if found.is_some_and(|node| node.foreign().is_some()) || to.has(subject, now) {
        return;
    }
    let target = found.and_then(|node| node.read().target.clone());
    let target = target.as_deref().unwrap_or_default();
    let fact = found.map_or(Fact::Missing, |it| Fact::Node {
        serial: it.serial(),
        kind: it.kind(),
        target,
    });
    let state = folder.read_to_publish(to);
    if let Some((_, expires)) = known_name(&state, name, now).filter(|known| known.0 == found) {
        to.publish(subject, fact, expires);
    }
}

impl Vfs {
    /// Publishes a node's status. `is_closed` says, given a new descriptor of a content file,
    /// that nothing else has it open or mapped, and so can change it unseen.
    pub fn publish_status(
        &self,
        to: &dyn Publisher,
        who: &Credentials,
        node: &Node,
        is_closed: fn(std::fs::File) -> bool,
    ) {
        let (subject, now) = (Subject::Status(node.serial()), host::ticks());
        if node.foreign().is_some() || to.has(subject, now) || self.refresh(node, now).is_err() {
            return;
        }
        let (is_stored, number, uses, is_known_closed) = {
            let state = node.read();
            (state.is_stored(), state.number, state.uses, state.is_closed())
        };
        if is_stored && !is_known_closed {
            // A watcher would take the close of the probe for the guest's.
            if self.reports_readers_closing()
                || !self.open_stored_content(node).is_ok_and(is_closed)
            {
                return;
            }
            node.write().closed_after = Some(uses);
        }
        let Ok(content) = is_stored.then(|| self.contents.stat(number)).transpose() else { return };

        let state = node.read_to_publish(to);
        if state.unlinked || (state.is_stored(), state.uses) != (is_stored, uses) {
            return;
        }
        let stat = content.map_or(*state.stat(), |content| state.attributes.with_content(&content));
        let rights = rights(|right| access::is_plainly_allowed(who, &state, right));
        to.publish(subject, Fact::Status { stat: &stat, rights }, expiry(&state, now));
    }

    /// Publishes what `name` stands for in a folder of the tree, as a walk through it would.
    pub fn publish_name(&self, to: &dyn Publisher, who: &Credentials, folder: &Node, name: &[u8]) {
        let now = host::ticks();
        if let Some(found) = self.find(who, folder, name, now).ok().filter(|it| !it.is_withheld) {
            self::folder(to, who, folder, now);
            self::name(to, folder, name, found.node.as_ref(), now);
        }
    }

    /// Publishes a name and its status, in a folder that the caller may search. If that takes a
    /// node, the node is returned, and its status is left to the caller.
    pub fn publish_entry(
        &self,
        to: &dyn Publisher,
        who: &Credentials,
        folder: &Node,
        entry: &DirEntry,
    ) -> Option<Node> {
        let now = host::ticks();
        if entry.kind == Kind::File
            && (to.has(Subject::Name(folder.serial(), &entry.name), now)
                || self.publish_host_file(to, who, folder, &entry.name, now).is_some())
        {
            return None;
        }
        let node = self.find(who, folder, &entry.name, now).ok()?.node;
        name(to, folder, &entry.name, node.as_ref(), now);
        node.iter()
            .filter(|it| it.is_folder() && it.foreign().is_none())
            .for_each(|it| self::folder(to, who, it, now));
        node
    }

    /// Making a node costs more than asking the host. A file needs none until something changes or
    /// opens it, and making one withdraws its name.
    fn publish_host_file(
        &self,
        to: &dyn Publisher,
        who: &Credentials,
        folder: &Node,
        name: &[u8],
        now: i64,
    ) -> Option<()> {
        let untouched = |state: &State| {
            let names = state.folder().ok().filter(|_| !state.unlinked)?;
            let is_known = names.entries.contains_key(name) || names.cache.contains_key(name);
            names.lower.clone().filter(|_| !is_known && names.mounted(name).is_none())
        };
        let lower = untouched(&folder.read())?;
        let stat = self.lower.stat(&lower, name).ok()?;
        let stat = stat.filter(|it| it.kind() == Kind::File && !has_other_names(it))?;
        let (serial, expires) = (new_serial(), now + FRESH_FOR);
        let rights = rights(|right| permission::check(who, &stat, right).is_ok());
        to.publish(Subject::Status(serial), Fact::Status { stat: &stat, rights }, expires);
        let state = folder.read_to_publish(to);
        let fact = Fact::Node { serial, kind: Kind::File, target: &[] };
        untouched(&state).map(|_| to.publish(Subject::Name(folder.serial(), name), fact, expires))
    }

    /// Publishes a folder's listing, if that is still its present one.
    pub fn publish_listing(&self, to: &dyn Publisher, folder: &Node, listing: &Listing) {
        let subject = Subject::Listing(folder.serial());
        let state = folder.read_to_publish(to);
        let is_present = state.folder().is_ok_and(|it| std::ptr::eq(it.listing.as_ptr(), listing));
        if is_present && !to.has(subject, host::ticks()) {
            to.publish(subject, Fact::Listing(listing.serial, listing), listing.expires());
        }
    }

    /// Publishes that descriptors of the real file `id` stand for `node`, or withdraws what they
    /// stood for before.
    pub fn publish_file(&self, to: &dyn Publisher, id: FileId, node: &Node) {
        let state = node.read_to_publish(to);
        match state.real_files().into_iter().flatten().find(|(real, _)| *real == id) {
            Some((_, backing)) if node.foreign().is_none() => {
                let fact = Fact::File(state.stat(), backing);
                to.publish(Subject::File(id), fact, host::ticks() + FRESH_FOR);
            }
            _ => to.subscriber().withdraw(Subject::File(id)),
        }
    }

    /// Roughly the most entries that a folder has, without listing it.
    pub fn entries_at_most(&self, folder: &Node) -> u64 {
        let state = folder.read();
        state.folder().map_or(0, |names| {
            let from_host = names.lower.as_ref().map_or(0, |_| state.stat().size / BYTES_PER_ENTRY);
            from_host + names.entries.len() as u64
        })
    }
}
