//! The limit on the overlay's size. A deleted file stays in the store while it is open, and so
//! counts; one that is only mapped is found through the mappings.
//!
//! Growing past the limit kills every process. From then on nothing can be added until files are
//! removed or truncated, so later commands cannot each take a little more.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::unistd::Pid;
use rustc_hash::FxHashMap;

use super::pace::Pace;
use crate::fd::Files;
use crate::host::{self, open_host_file};
use crate::task::{Task, Tasks, mappings};

/// What an empty file costs the host: an inode and a name.
const FILE_OVERHEAD: u64 = 512;

pub struct Disk {
    files: &'static Files,
    tasks: &'static Tasks,
    store: PathBuf,
    limit: u64,
    /// What the last count found, and the filesystem's free space at that time.
    used: u64,
    free: u64,
    pace: Pace,
}

/// Between two samples, one call could otherwise allocate the whole disk. Twice the limit, so that
/// a writer is normally caught by a sample, and the run can say why it ended.
pub fn bound_each_file(init: Pid, limit: u64) -> nix::Result<()> {
    let resource = libc::RLIMIT_FSIZE;
    let bounded =
        host::exchange_limit(init, resource, None)?.map(|old| old.min(limit.saturating_mul(2)));
    host::exchange_limit(init, resource, Some(bounded)).map(drop)
}

pub fn is_bounded_by(task: &Task, limit: u64) -> bool {
    let own = task.while_alive(|tid| host::exchange_limit(tid, libc::RLIMIT_FSIZE, None));
    own.is_ok_and(|[soft, _]| soft == limit.saturating_mul(2))
}

impl Disk {
    pub fn new(files: &'static Files, tasks: &'static Tasks, store: PathBuf, limit: u64) -> Self {
        let mut disk = Self { files, tasks, store, limit, used: 0, free: 0, pace: Pace::default() };
        disk.count();
        files.vfs().set_excess(disk.used.saturating_sub(limit));
        disk
    }

    pub fn is_full(&self) -> bool {
        self.used > self.limit
    }

    pub fn headroom(&self) -> u64 {
        self.limit.saturating_sub(self.used)
    }

    pub fn has_room_now(&mut self) -> bool {
        self.count_closely();
        !self.is_full()
    }

    pub fn is_exceeded_now(&mut self) -> bool {
        self.pace = Pace::default();
        self.is_exceeded()
    }

    /// Whether it has grown past the limit. A full overlay may still record removals.
    pub fn is_exceeded(&mut self) -> bool {
        if self.is_full() {
            return self.files.vfs().has_grown_while_full() && !self.has_room_now();
        }
        let may_have_grown_by = self.free.saturating_sub(self.free_space());
        let headroom = self.headroom();
        if self.pace.is_due(headroom) || may_have_grown_by > headroom {
            self.count();
        }
        self.is_full() && !self.has_room_now()
    }

    /// Deleted files that have been closed must not count.
    fn count_closely(&mut self) {
        self.files.sweep();
        _ = self.files.vfs().flush();
        self.count();
        self.files.vfs().set_excess(self.used.saturating_sub(self.limit));
    }

    fn count(&mut self) {
        self.free = self.free_space();
        let mut pace = Pace::default();
        self.used = pace.run(|| size_of_folder(&self.store) + self.mapped_and_deleted());
        self.pace = pace;
    }

    fn free_space(&self) -> u64 {
        use std::os::fd::AsFd;
        let store = open_host_file(&self.store, nix::fcntl::OFlag::O_PATH);
        let statfs = store.and_then(|store| host::statfs(store.as_fd()));
        statfs.map_or(0, |statfs| statfs.f_bfree * statfs.f_bsize.cast_unsigned())
    }

    /// Their size can no longer be asked, so all that is mapped of each counts.
    fn mapped_and_deleted(&self) -> u64 {
        let (store, mut extents) =
            (self.store.as_os_str().as_encoded_bytes(), FxHashMap::default());
        for maps in self.tasks.leaders().iter().flat_map(|task| task.read_proc("maps")) {
            for mapping in mappings(&maps)
                .filter(|one| one.name.starts_with(store) && one.name.ends_with(b" (deleted)"))
            {
                let extent: &mut u64 = extents.entry(mapping.inode).or_default();
                *extent = (*extent).max(mapping.offset.saturating_add(mapping.end - mapping.start));
            }
        }
        extents.into_values().fold(0, u64::saturating_add).min(u64::MAX / 2)
    }
}

/// The store's names and depth are the sentry's own.
fn size_of_folder(folder: &Path) -> u64 {
    let size = |entry: std::fs::DirEntry| match entry.metadata() {
        // Checkpoints have a bound of their own.
        _ if vfs::store::versions::Version::named(entry.file_name().as_encoded_bytes())
            .is_some() =>
        {
            0
        }
        Ok(found) if found.is_dir() => size_of_folder(&entry.path()),
        Ok(found) => found.blocks() * 512 + FILE_OVERHEAD,
        Err(_) => 0,
    };
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(size).sum()
}
