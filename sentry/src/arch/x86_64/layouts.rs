//! The kernel's structures that x86-64 lays out in a way of its own.

use vfs::Stat;
use zerocopy::{Immutable, IntoBytes};

/// `struct stat`.
#[repr(C)]
#[derive(IntoBytes, Immutable)]
pub struct RawStat {
    dev: u64,
    ino: u64,
    nlink: u64,
    mode: u32,
    uid: u32,
    gid: u32,
    padding: u32,
    rdev: u64,
    size: u64,
    block_size: u64,
    blocks: u64,
    times: [[i64; 2]; 3],
    unused: [u64; 3],
}

impl From<Stat> for RawStat {
    fn from(stat: Stat) -> Self {
        let Stat { dev, ino, nlink, mode, uid, gid, rdev, size, blocks, .. } = stat;
        let block_size = stat.block_size.into();
        let times =
            [stat.atime, stat.mtime, stat.ctime].map(|time| [time.seconds, time.nanos.into()]);
        Self {
            dev,
            ino,
            nlink,
            mode,
            uid,
            gid,
            padding: 0,
            rdev,
            size,
            block_size,
            blocks,
            times,
            unused: [0; 3],
        }
    }
}

/// What follows the permissions in a `struct semid64_ds`. Each time is followed by padding.
pub fn semid_tail(last_operation: i64, last_change: i64, count: i64) -> [i64; 7] {
    [last_operation, 0, last_change, 0, count, 0, 0]
}

/// `struct epoll_event`, which has no padding here.
pub fn epoll_event(events: u32, data: u64) -> Vec<u8> {
    [events.as_bytes(), data.as_bytes()].concat()
}
