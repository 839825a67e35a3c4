//! What the tree says about itself to one who keeps copies of its answers.
//!
//! A fact is published under its node's read lock and withdrawn under the write lock, so no copy
//! outlives the change that makes it wrong. Whatever lock the other side takes is a leaf.

use crate::{DirEntry, FileId, Kind, Stat};

/// Tells a node, or a listing, from every other of this run.
pub type Serial = u64;

/// What a fact is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject<'a> {
    /// A folder, as a step of a walk.
    Folder(Serial),
    /// A name in a folder.
    Name(Serial, &'a [u8]),
    /// A node's status.
    Status(Serial),
    /// A folder's entries.
    Listing(Serial),
    /// A real file, as a descriptor has it.
    File(FileId),
}

/// What holds of a [`Subject`].
#[derive(Clone, Copy, Debug)]
pub enum Fact<'a> {
    /// The caller may search the folder.
    Folder {
        /// What `..` is in it.
        above: Serial,
    },
    /// The name stands for nothing.
    Missing,
    /// The name stands for a node.
    Node {
        /// Which.
        serial: Serial,
        /// Its type.
        kind: Kind,
        /// A symlink's target, and otherwise empty.
        target: &'a [u8],
    },
    /// The node's status.
    Status {
        /// What `stat` says.
        stat: &'a Stat,
        /// The bits of `access` that are granted. Others may be too.
        rights: u32,
    },
    /// The folder's entries, and the serial of that listing.
    Listing(Serial, &'a [DirEntry]),
    /// The status of the node that the real file stands for.
    File(&'a Stat, Backing),
}

/// What a real file is to its node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    /// Its content file, which has the present size and times.
    Content,
    /// The host's file. The status holds while that has the same times.
    Host,
    /// A frozen copy, whose own status says nothing.
    Copy,
}

/// Keeps the copies.
pub trait Subscriber: Sync {
    /// What was published about `subject` no longer holds.
    fn withdraw(&self, subject: Subject);
}

/// Takes facts to a [`Subscriber`]. Times are ticks of `CLOCK_MONOTONIC_COARSE`, in milliseconds.
pub trait Publisher {
    /// Who is told when they end.
    fn subscriber(&self) -> &'static dyn Subscriber;
    /// Whether a fact about `subject` stands at `now`.
    fn has(&self, subject: Subject, now: i64) -> bool;
    /// `fact` holds until it is withdrawn, and at most until `expires`.
    fn publish(&self, subject: Subject, fact: Fact, expires: i64);
}
