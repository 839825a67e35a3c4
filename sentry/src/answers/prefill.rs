//! Fills in a folder's answers ahead of a task that asks about each of its files once, as
//! `git status` does.

use nix::unistd::AccessFlags;
use parking_lot::Mutex;
use vfs::{Kind, Node, Serial, Vfs};

use super::publisher::Publisher;
use super::shortcut::StubSymbols;
use crate::task::PendingCall;

/// Entries that are filled in for each trip that the task has made for the folder.
const ENTRIES_PER_TRIP: u64 = 8;
/// So many are filled in at the first trip, if the task used the last ones.
const ENTRIES_ON_TRUST: u64 = 512;
const MAX_ENTRIES: u64 = 4096;
/// A folder's size overstates its entries by up to so many.
const SIZE_SLACK: u64 = 200;

#[derive(Default)]
struct History {
    folder: Serial,
    trips: u64,
    /// The count of hits that shows that the last filling was of use.
    hits_wanted: Option<u64>,
}

/// The caller has made a trip for the status of a file of this `kind` in `folder`. `publish` publishes a node's.
pub fn prefill(
    to: &Publisher,
    vfs: &Vfs,
    stub: &StubSymbols,
    call: &PendingCall,
    (folder, kind): (&Node, Kind),
    publish: impl Fn(&Node),
) {
    // `find` asks only about subfolders, so they and the other entries are filled in apart.
    let wants_folders = kind == Kind::Directory;
    let mut histories = call.task.locals.get::<Mutex<[History; 2]>>().lock();
    let history = &mut histories[usize::from(wants_folders)];
    if std::mem::replace(&mut history.folder, folder.serial()) != folder.serial() {
        history.trips = 0;
    }
    history.trips += 1;
    let allowance = match history.trips {
        1 => {
            let is_used = |&wanted: &u64| stub.hits(call.task).is_some_and(|hits| hits >= wanted);
            history.hits_wanted = history.hits_wanted.filter(is_used);
            history.hits_wanted.map_or(0, |_| ENTRIES_ON_TRUST)
        }
        trips if trips > 2 && trips.is_power_of_two() => trips * ENTRIES_PER_TRIP,
        _ => 0,
    };
    let allowance = allowance.min(MAX_ENTRIES);
    if allowance == 0 || vfs.entries_at_most(folder) > 2 * allowance + SIZE_SLACK {
        return;
    }
    // One who may only search the folder must not find its names in the table.
    let caller = call.caller();
    let listing =
        vfs.access(&caller, folder, AccessFlags::R_OK).and_then(|()| vfs.list(&caller, folder));
    let Ok(listing) = listing else { return };
    // Without the dots.
    let entries = listing.iter().skip(2).filter(|it| (it.kind == Kind::Directory) == wants_folders);
    let count = entries.clone().count() as u64;
    if count > allowance {
        return;
    }
    for entry in entries {
        vfs.publish_entry(to, caller.credentials, folder, entry).inspect(&publish);
    }
    let unasked = count.saturating_sub(history.trips);
    history.hits_wanted = stub.hits(call.task).map(|hits| hits.saturating_add(unasked / 2));
    history.folder = 0;
}
