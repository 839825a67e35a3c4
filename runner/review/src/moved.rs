//! What becomes of the host's later changes to files that the guest has moved.
//!
//! A moved file goes on following the host's content, so a change travels with it. That settles
//! the conflict at the old name only if the new name reaches the host in the same commit, and
//! the guest has not put a new version under the old one.

use rustc_hash::FxHashSet;

use super::compare::{Difference, position};
use super::guest_file::{Data, GuestFile};
use super::{ConflictReason, Overlay, files};
use vfs::bytes_path::{join, split};
use vfs::store::record::{Number, Own};
use vfs::store::snapshot::{Base, SavedNode};
use vfs::{Kind, Time};

/// The host's path whose present content a guest's file shows.
pub fn followed(file: &GuestFile) -> Option<&[u8]> {
    match &file.data {
        Some(Data::Host(origin)) => Some(origin),
        None if file.number.is_none() || file.kind() == Kind::Directory => file.origin_path(),
        _ => None,
    }
}

/// The differences whose host files live on under a name that `is_taken`.
pub fn carried(differences: &[Difference], is_taken: impl Fn(usize) -> bool) -> FxHashSet<usize> {
    let sources = (0..differences.len()).filter(|&at| is_taken(at)).filter_map(|at| {
        let source = position(differences, followed(differences[at].new.as_ref()?)?)?;
        let is_swap =
            differences[source].new.as_ref().and_then(followed) == Some(&differences[at].path);
        (is_swap || !differences[source].is_superseded).then_some(source)
    });
    sources.collect()
}

/// Finds the host's changes in a folder that the guest has moved, whose files got no bases then.
pub fn weigh_times(
    difference: &mut Difference,
    base: Option<&Base>,
    vacated_at: Option<Time>,
    is_refilled: bool,
) {
    let (Some(time), Some(old)) = (vacated_at, &difference.old) else { return };
    // A rename or a new link moves only the ctime.
    let is_written = old.stat.kind() != Kind::Directory
        && time < old.stat.mtime
        && old.stat.mtime <= old.stat.ctime;
    let is_replaced =
        (difference.new.as_ref()).is_some_and(|new| new.origin_path() != Some(&difference.path));
    difference.lacks_base = difference.content_changed
        && difference.conflict != Some(ConflictReason::Created)
        && match base.map(|base| base.identity) {
            // What happens to its other names moves the ctime too.
            None if old.stat.kind() != Kind::Directory && old.stat.nlink > 1 => is_written,
            None => old.stat.ctime > time,
            // A base that was taken in the moved folder says nothing of what replaced it here.
            Some(then) => is_replaced && is_written && then.mtime > time,
        };
    if difference.lacks_base {
        difference.conflict = Some(ConflictReason::Changed);
        difference.is_superseded = is_written && (is_replaced || is_refilled);
    }
}

impl Overlay {
    /// The origin of the node at `path`, if the guest moved it there and the host has removed it.
    pub(super) fn lost_origin(
        &self,
        folder: &SavedNode,
        number: Number,
        path: &[u8],
    ) -> Option<Box<[u8]>> {
        let node = self.snapshot.nodes.get(&number)?;
        let origin = node.origin.as_deref().filter(|&origin| origin != path)?;
        let came_with_folder =
            folder.origin.as_deref().is_some_and(|above| join(above, split(path).1) == origin);
        let on_host = |path: &[u8]| files::stat(path).ok().flatten();
        let is_only_hidden =
            on_host(&self.lower.locate(origin)).is_some_and(|found| found.kind() == node.kind());
        let host_moved_it_too = on_host(path).is_some_and(|found| match found.kind() {
            // The commit of a fork makes a new folder for the same files.
            Kind::Directory => node.kind() == Kind::Directory,
            _ => found.ino == node.attributes.stat.ino,
        });
        (!came_with_folder && !is_only_hidden && !host_moved_it_too).then(|| origin.into())
    }

    /// Whether a stored file is only an unchanged copy of what the host had at `path`.
    pub(super) fn is_mere_copy(&self, file: &GuestFile, path: &[u8]) -> bool {
        let (Some(node), Some(data), Some(base)) =
            (self.node(file), &file.data, self.snapshot.bases.get(path))
        else {
            return false;
        };
        node.origin.as_deref() == Some(path)
            && !node.owns(Own::MODE | Own::OWNER)
            && node.xattrs.is_empty()
            && file.stat.size == base.identity.size
            && base.saved.map_or(file.stat.mtime == base.identity.mtime, |saved| {
                self.same_bytes(data, &Data::Stored(saved))
            })
    }
}
