//! The kernel's structures that x86-64 lays out in a way of its own.

use vfs::Stat;
use zerocopy::IntoBytes;

use super::stat::RawStat;

impl From<Stat> for RawStat {
    fn from(stat: Stat) -> Self {
        let Stat { dev, ino, nlink, mode, uid, gid, rdev, size, blocks, .. } = stat;
        let block_size = stat.block_size.into();
        let [atime, mtime, ctime] =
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
            atime,
            mtime,
            ctime,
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
