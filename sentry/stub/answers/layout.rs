//! The table of answers, as the sentry writes it and the stub reads it. Both compile this file.
//!
//! It is an array of words: a header, a hash index, and records one after the other. A record never
//! changes. It is withdrawn by clearing its place in the index, and its space is used again only in
//! a new epoch. So a reader that finds the same epoch before and after has read whole records.

#[cfg(not(usrun_stub))]
use zerocopy::{Immutable, IntoBytes};

use crate::arch::{ANSWERED, RawStat};

/// In a call's sixth argument, it has the filter pass `fstat`, `F_GETSIG` and `F_GETFL`. It is no
/// secret, since they are harmless: it only keeps a program from getting the kernel's answer by accident.
pub const MARK: u64 = 0x7573_7275_6e2d_7261;

// The header's words.

/// Odd while the table may be read.
pub const EPOCH: usize = 0;
/// The serial of the root folder.
pub const ROOT: usize = 1;
/// Where `clock_gettime` is in the vDSO, or 0.
pub const CLOCK: usize = 2;

/// The first word of the index. Each place in it has a key's tag in its upper half, and the first
/// word of the record in its lower half.
pub const INDEX: usize = 8;
/// The places that one key may have. They fill a cache line.
pub const WAYS: usize = 8;
const SETS: usize = 4096;
pub const RECORDS: usize = INDEX + SETS * WAYS;
pub const RECORDS_END: usize = 512 << 10;
/// The most bytes in a record's name or value.
pub const MAX_LENGTH: usize = (64 << 10) - 1;
/// With room for a reader that finds any lengths in a record that is being overwritten.
pub const TABLE_WORDS: usize = RECORDS_END + 2 * (MAX_LENGTH + 1) / 8 + 512;

// A record's words. Its name follows them, and from the next whole word its value.

pub const OWNER: usize = 0;
/// In milliseconds of `CLOCK_MONOTONIC_COARSE`.
pub const EXPIRES: usize = 1;
/// Those of the name, in the lower half, and of the value.
pub const LENGTHS: usize = 2;
pub const NAME: usize = 3;

/// The kinds of record, each with what its number is and what its value holds.
#[derive(Clone, Copy)]
pub enum Kind {
    /// A folder that may be searched: the serial of its `..`.
    Folder = 1,
    /// A folder, with a name in it: a node's serial or 0, its `S_IFMT` bits, a symlink's target.
    Name,
    /// A node: a [`Status`].
    Status,
    /// A folder: its listing's serial, and what `getdents64` gives.
    Listing,
    /// A real file's inode, with its device as the name: a [`Status`].
    File,
    /// What `F_GETSIG` says of an open directory: the serials of its folder and its listing.
    Directory,
    /// A thread's id: the number of the state that it shares by `CLONE_FS`.
    Thread,
    /// That number: the serial of the working folder.
    WorkingFolder,
}

/// A directory's position after its last entry. The shortcut claims a listing by adding this. If
/// another thread was first, that changes nothing: a position other than 0 counts modulo this.
pub const LISTING_END: u64 = ANSWERED;

#[derive(Clone, Copy)]
pub struct Key<'a> {
    pub owner: u64,
    pub name: &'a [u8],
}

impl<'a> Key<'a> {
    pub fn new(kind: Kind, number: u64, name: &'a [u8]) -> Self {
        // An inode number may fill the word. Its name has NUL bytes, and so is no other key's.
        Self { owner: number ^ (kind as u64) << 56, name }
    }

    /// The first of its places in the index, and its tag, which is never 0.
    pub fn place(self) -> (usize, u64) {
        const SCATTER: u64 = 0x9e37_79b9_7f4a_7c15;
        let mix =
            |hash: u64, &byte: &u8| (hash.rotate_left(5) ^ u64::from(byte)).wrapping_mul(SCATTER);
        let hash = self.name.iter().fold(self.owner.wrapping_mul(SCATTER), mix);
        let hash = (hash ^ hash >> 32).wrapping_mul(SCATTER);
        (INDEX + (hash >> 48) as usize % SETS * WAYS, hash >> 16 & 0xffff_ffff | 1)
    }
}

/// What a real file is to its node, in a [`Kind::File`] record.
pub const BACKS_CONTENT: u32 = 1;
pub const BACKS_HOST: u32 = 2;
pub const BACKS_COPY: u32 = 3;

#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(not(usrun_stub), derive(IntoBytes, Immutable))]
pub struct Status {
    pub stat: RawStat,
    pub birth: [i64; 2],
    pub has_birth: u32,
    /// The rights that `access` grants, or one of the `BACKS_` values.
    pub detail: u32,
}

/// `struct statx`, up to the fields that are always zero.
#[repr(C)]
#[cfg_attr(not(usrun_stub), derive(IntoBytes, Immutable))]
pub struct StatxHead {
    mask: u32,
    block_size: u32,
    attributes: u64,
    nlink: u32,
    uid: u32,
    gid: u32,
    mode: u32,
    ino: u64,
    size: u64,
    blocks: u64,
    attributes_mask: u64,
    times: [[i64; 2]; 4],
    devices: [[u32; 2]; 2],
}

pub const STATX_SIZE: usize = 256;

impl Status {
    #[expect(clippy::cast_possible_truncation, reason = "these fields are narrower in statx")]
    #[allow(clippy::unnecessary_cast, reason = "on arm64 they are as narrow in stat")]
    pub fn statx(&self) -> StatxHead {
        const BASIC_STATS: u32 = 0x7ff;
        const BIRTH: u32 = 0x800;
        let stat = &self.stat;
        let halves = |device: u64| {
            let (high, low) = ((device >> 32) as u32, device as u32);
            [high & !0xfff | low >> 8 & 0xfff, (device >> 12) as u32 & !0xff | low & 0xff]
        };
        StatxHead {
            mask: BASIC_STATS | if self.has_birth == 0 { 0 } else { BIRTH },
            block_size: stat.block_size as u32,
            attributes: 0,
            nlink: stat.nlink as u32,
            uid: stat.uid,
            gid: stat.gid,
            mode: stat.mode,
            ino: stat.ino,
            size: stat.size,
            blocks: stat.blocks,
            attributes_mask: 0,
            times: [stat.atime, self.birth, stat.ctime, stat.mtime],
            devices: [halves(stat.rdev), halves(stat.dev)],
        }
    }
}
