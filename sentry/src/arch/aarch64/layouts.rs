//! The kernel's structures that differ between architectures, in their generic layout.

use vfs::Stat;
use zerocopy::IntoBytes;

use super::stat::RawStat;

impl From<Stat> for RawStat {
    fn from(stat: Stat) -> Self {
        let Stat { dev, ino, mode, uid, gid, rdev, size, block_size, blocks, .. } = stat;
        let nlink = stat.nlink.try_into().unwrap_or(u32::MAX);
        let [atime, mtime, ctime] =
            [stat.atime, stat.mtime, stat.ctime].map(|time| [time.seconds, time.nanos.into()]);
        let rest = Self { atime, mtime, ctime, ..Self::default() };
        Self { dev, ino, mode, nlink, uid, gid, rdev, size, block_size, blocks, ..rest }
    }
}

/// What follows the permissions in a `struct semid64_ds`.
pub fn semid_tail(last_operation: i64, last_change: i64, count: i64) -> [i64; 5] {
    [last_operation, last_change, count, 0, 0]
}

/// `struct epoll_event`, whose data is aligned.
pub fn epoll_event(events: u32, data: u64) -> Vec<u8> {
    [events.into(), data].as_bytes().to_vec()
}
