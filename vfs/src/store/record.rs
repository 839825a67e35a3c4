//! What the journal says. These types are the stored format: changing one needs a new version.
//!
//! A record states a result, never an operation, so replay needs none of the live tree's logic
//! and a compacted journal is made of the same records.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::frames::Format;
use super::frozen::{FrozenFile, Names};
use super::older::HostView;
use crate::{Kind, Stat, Time, View};

pub const JOURNAL_FORMAT: Format = Format { magic: *b"usrunjnl", version: 3 };

/// The largest text file that is saved as a merge base.
pub const MAX_MERGE_SIZE: u64 = 1 << 20;

/// Names a node in the journal, and its content file if it has one.
pub type Number = u64;
pub const ROOT: Number = 1;

/// A node's changes to extended attributes. `None` removes one that the host file has.
pub type Xattrs = BTreeMap<Box<[u8]>, Option<Box<[u8]>>>;

#[derive(Debug, Serialize, Deserialize)]
pub enum Record<'a> {
    /// Version 1's [`Record::View`].
    HostView(Box<HostView>),
    /// Introduces a node. `origin` is its path on the host, and `target` a symlink's.
    Node {
        node: Number,
        origin: Option<&'a [u8]>,
        target: Option<&'a [u8]>,
        attributes: Attributes,
    },
    Attributes {
        node: Number,
        attributes: Attributes,
    },
    Xattr {
        node: Number,
        name: &'a [u8],
        value: Option<&'a [u8]>,
    },
    /// The node has lost its last name.
    Forget {
        node: Number,
    },
    /// What a name stands for. `covers` says that the host had a file there. With no node and
    /// nothing covered, the name is the host's again.
    Entry {
        folder: Number,
        name: &'a [u8],
        node: Option<Number>,
        covers: bool,
    },
    /// The version of a host file that the guest's change started from.
    Base {
        path: &'a [u8],
        identity: Identity,
    },
    /// A content file holds that version's text.
    Saved {
        path: &'a [u8],
        identity: Identity,
        content: Number,
    },
    /// The view of the latest run.
    View(Cow<'a, View>),
    /// A host file as it was when it was frozen.
    FrozenFile {
        path: &'a [u8],
        file: FrozenFile,
    },
    /// These names in a host folder are frozen.
    FrozenGroup {
        folder: &'a [u8],
        names: Names,
    },
    /// What the runner has noted about a path. It means nothing to the live tree.
    Note {
        path: &'a [u8],
        note: &'a [u8],
    },
    /// This host folder is frozen, with all below it.
    FrozenTree {
        top: &'a [u8],
    },
    /// What the guest had at a path in a frozen tree when that was last committed. It means
    /// nothing to the live tree.
    Committed {
        path: &'a [u8],
        file: Option<FrozenFile>,
    },
    /// A commit has removed the host's file, so no change starts from it.
    NoBase {
        path: &'a [u8],
    },
}

bitflags::bitflags! {
    /// What a node has of its own, rather than from its origin on the host.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
    pub struct Own: u8 {
        /// Its content file holds its data, size and times.
        const CONTENT = 1;
        const MODE = 1 << 1;
        const OWNER = 1 << 2;
        const ATIME = 1 << 3;
        const MTIME = 1 << 4;
        /// Its link count: the host file has other names, which also lead to this node.
        const LINKS = 1 << 5;
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    /// In the journal, owners are real ones even under `--root`.
    pub stat: Stat,
    pub own: Own,
    /// How many subfolders a folder has gained.
    pub subfolders: i64,
}

impl Attributes {
    /// Takes from the origin's present status all that the guest has not changed.
    pub fn follow_origin(&mut self, host: &Stat, recorded: bool) {
        let (mine, own) = (self.stat, self.own);
        let stat = &mut self.stat;
        *stat = Stat { btime: host.btime.or(mine.btime), ..*host };
        if mine.nlink == 0 || (recorded && mine.kind() != Kind::Directory) {
            stat.nlink = mine.nlink;
        } else if host.nlink >= 2 && mine.kind() == Kind::Directory {
            stat.nlink = host.nlink.saturating_add_signed(self.subfolders).max(2);
        }
        if recorded || mine.nlink == 0 {
            stat.ctime = host.ctime.max(mine.ctime);
        }
        if own.contains(Own::MODE) {
            stat.mode = mine.mode;
        }
        if own.contains(Own::OWNER) {
            (stat.uid, stat.gid) = (mine.uid, mine.gid);
        }
        if own.contains(Own::ATIME) {
            stat.atime = mine.atime;
        }
        // A folder's time must move when either side changes its entries.
        let host_is_later = mine.kind() == Kind::Directory && host.mtime > mine.ctime;
        if own.contains(Own::MTIME) && !host_is_later {
            stat.mtime = mine.mtime;
        }
    }

    /// The status of a stored file whose content file has the status `content`.
    pub fn with_content(&self, content: &Stat) -> Stat {
        let Stat { size, blocks, block_size, atime, mtime, ctime, .. } = *content;
        let ctime = ctime.max(self.stat.ctime);
        Stat { size, blocks, block_size, atime, mtime, ctime, ..self.stat }
    }
}

/// Enough of a host file's status to tell later whether it has changed. The device is left out
/// because its number may differ after a reboot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub mode: u32,
    pub ino: u64,
    pub size: u64,
    pub mtime: Time,
    pub ctime: Time,
}

impl Identity {
    pub fn of(stat: &Stat) -> Identity {
        let Stat { mode, ino, size, mtime, ctime, .. } = *stat;
        Identity { mode, ino, size, mtime, ctime }
    }

    /// The identity to record now. A folder's has the present time as its ctime: what the host
    /// writes in it later is the host's change, also where a file has no base of its own.
    pub fn as_base(self) -> Identity {
        let is_folder = Kind::of_mode(self.mode) == Some(Kind::Directory);
        Identity { ctime: if is_folder { Time::now() } else { self.ctime }, ..self }
    }
}
