//! Fills in answers across folders, ahead of a task that asks about a tree's paths in sorted order.
//! `git status` does, and most folders of a project are too small for [`super::prefill`] to pay.

use nix::unistd::AccessFlags;
use parking_lot::Mutex;
use vfs::{At, Caller, DirEntry, Follow, Kind, Node, Resolve, Vfs};

use super::publisher::Publisher;
use super::shortcut::StubSymbols;
use crate::task::PendingCall;

/// So many paths in order make a scan.
const TRIPS_TO_START: u32 = 4;
/// How many entries are filled in at a trip. That doubles while they are used.
const FIRST_WINDOW: u64 = 16;
const MAX_WINDOW: u64 = 128;
/// A folder with more entries ends the reading ahead.
const MAX_ENTRIES: u64 = 1024;
/// Each window that goes unused doubles the trips that start the next, up to so many times.
const MAX_BACKOFF: u32 = 8;

#[derive(Default)]
struct Scan {
    last_path: Vec<u8>,
    trips: u32,
    backoff: u32,
    /// The last window, and the count of hits that shows that it was of use.
    window: Option<(u64, u64)>,
}

impl Scan {
    /// How many entries to fill in at this trip.
    fn next_window(&mut self, path: &[u8], hits: impl Fn() -> u64) -> Option<u64> {
        let is_in_order = *path > *self.last_path;
        path.clone_into(&mut self.last_path);
        self.trips = if is_in_order { self.trips + 1 } else { 0 };
        match self.window.take() {
            Some((last, wanted)) if hits() >= wanted => {
                self.backoff = 0;
                return is_in_order.then_some(MAX_WINDOW.min(2 * last));
            }
            Some(_) => (self.trips, self.backoff) = (0, MAX_BACKOFF.min(self.backoff + 1)),
            None => {}
        }
        (self.trips >= TRIPS_TO_START << self.backoff).then_some(FIRST_WINDOW)
    }
}

/// The caller has made a trip for the status of `node`, which `path` names in `folder`. `publish`
/// publishes a node's. Returns whether anything was filled in.
pub fn read_ahead(
    to: &Publisher,
    vfs: &Vfs,
    stub: &StubSymbols,
    call: &PendingCall,
    (path, folder, node): (&[u8], &Node, &Node),
    publish: &dyn Fn(&Node),
) -> bool {
    let hits = || stub.hits(call.task).unwrap_or(0);
    let mut scan = call.task.locals.get::<Mutex<Scan>>().lock();
    let Some(window) = scan.next_window(path, hits) else { return false };
    let mut walk = Walk { to, vfs, caller: call.caller(), publish, left: window };
    walk.on_from(path, folder.clone(), node);
    let filled = window - walk.left;
    scan.window = Some((window, hits().saturating_add(filled.div_ceil(2).max(1))));
    filled > 0
}

struct Walk<'a> {
    to: &'a Publisher,
    vfs: &'a Vfs,
    caller: Caller<'a>,
    publish: &'a dyn Fn(&Node),
    left: u64,
}

/// A folder sorts as the paths in it do.
fn sort_key(name: &[u8], kind: Kind) -> impl Iterator<Item = &u8> {
    name.iter().chain((kind == Kind::Directory).then_some(&b'/'))
}

impl Walk<'_> {
    /// Each step returns `None` where the walk ends.
    fn on_from(&mut self, path: &[u8], mut folder: Node, node: &Node) -> Option<()> {
        let mut kind = node.kind();
        if kind == Kind::Directory {
            self.fill(node, None)?;
        }
        for name in path.rsplit(|&byte| byte == b'/').filter(|name| !name.is_empty()) {
            self.fill(&folder, Some((name, kind)))?;
            let above = At { start: folder, path: b"..", resolve: Resolve::empty() };
            (folder, kind) =
                (self.vfs.lookup(&self.caller, &above, Follow::No).ok()?, Kind::Directory);
        }
        None
    }

    /// Fills in the entries that sort `after` one, and all below them. The window bounds the depth.
    fn fill(&mut self, folder: &Node, after: Option<(&[u8], Kind)>) -> Option<()> {
        if folder.foreign().is_some() || self.vfs.entries_at_most(folder) > MAX_ENTRIES {
            return None;
        }
        // One who may only search the folder must not find its names in the table.
        self.vfs.access(&self.caller, folder, AccessFlags::R_OK | AccessFlags::X_OK).ok()?;
        let listing = self.vfs.list(&self.caller, folder).ok()?;
        let is_ahead = |entry: &&DirEntry| {
            after.is_none_or(|(name, kind)| {
                sort_key(&entry.name, entry.kind).gt(sort_key(name, kind))
            })
        };
        // Without the dots.
        let mut entries: Vec<_> = listing.iter().skip(2).filter(is_ahead).collect();
        entries.sort_unstable_by(|a, b| sort_key(&a.name, a.kind).cmp(sort_key(&b.name, b.kind)));
        for entry in entries {
            self.left = self.left.checked_sub(1)?;
            let node = self.vfs.publish_entry(self.to, self.caller.credentials, folder, entry);
            if let Some(node) = node.inspect(self.publish).filter(|it| it.kind() == Kind::Directory)
            {
                self.fill(&node, None)?;
            }
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn windows(scan: &mut Scan, paths: impl Iterator<Item = u8>, hits: u64) -> Vec<u64> {
        let mut trip = |path| {
            let window = scan.next_window(&[path], || hits)?;
            scan.window = Some((window, 1));
            Some(window)
        };
        paths.filter_map(&mut trip).collect()
    }

    #[test]
    fn a_window_grows_while_it_is_used_and_comes_ever_more_seldom_while_not() {
        assert_eq!(windows(&mut Scan::default(), 0..8, 1), [16, 32, 64, 128, 128]);
        assert_eq!(windows(&mut Scan::default(), 0..100, 0), [16; 4]);
        assert_eq!(windows(&mut Scan::default(), (0..100).rev(), 1), []);
    }
}
