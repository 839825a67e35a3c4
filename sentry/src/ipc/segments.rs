//! Shared memory segments. Each is a memory file, and attaching maps it.

use std::os::fd::OwnedFd;

use nix::Result;
use nix::errno::Errno;
use nix::unistd::Pid;
use parking_lot::{Mutex, MutexGuard};

use super::table::{Object, Table};
use crate::host;
use crate::task::{Mapping, Tasks, mappings};

/// The mode bit of a segment that goes when its last attachment does.
const REMOVED: u32 = 0o1000;
const MAPPED_AS: &[u8] = b"/memfd:SYSV (deleted)";

#[derive(Default)]
pub struct Segments(Mutex<Table<Segment>>);

pub struct Segment {
    pub file: OwnedFd,
    inode: u64,
    pub size: u64,
    pub creator: Pid,
    /// Who last attached it, and when.
    pub last_use: (i32, i64),
}

impl Segment {
    pub fn new(size: u64, creator: Pid) -> Result<Self> {
        let length = size
            .checked_next_multiple_of(host::page_size())
            .and_then(|length| i64::try_from(length).ok());
        let file = host::memfd(c"SYSV", 0)?;
        nix::unistd::ftruncate(&file, length.filter(|&length| length > 0).ok_or(Errno::EINVAL)?)?;
        Ok(Self { inode: host::stat_file(&file)?.ino, file, size, creator, last_use: (0, 0) })
    }

    pub fn is_mapped_by(mapping: &Mapping) -> bool {
        mapping.name == MAPPED_AS
    }

    /// Counted from the processes' mappings, so that fork, exec and exit are right by themselves.
    pub fn attachments(&self, tasks: &Tasks) -> u64 {
        let is_start = |mapping: &Mapping| {
            Self::is_mapped_by(mapping) && (mapping.inode, mapping.offset) == (self.inode, 0)
        };
        let all_maps = tasks.leaders().into_iter().flat_map(|task| task.read_proc("maps"));
        all_maps.map(|maps| mappings(&maps).filter(is_start).count() as u64).sum()
    }
}

impl Object<Segment> {
    pub fn mark_removed(&mut self) {
        self.permissions.key = libc::IPC_PRIVATE;
        self.permissions.mode |= REMOVED;
    }
}

impl Segments {
    pub fn lock(&self) -> MutexGuard<'_, Table<Segment>> {
        self.0.lock()
    }

    /// The memory that they take.
    pub fn bytes(&self) -> u64 {
        let table = self.lock();
        table
            .objects
            .values()
            .flat_map(|object| host::stat_file(&object.inner.file))
            .map(|stat| stat.blocks * 512)
            .sum()
    }

    pub fn drop_removed(&self, tasks: &Tasks) {
        let is_needed = |object: &Object<Segment>| {
            object.permissions.mode & REMOVED == 0 || object.inner.attachments(tasks) > 0
        };
        self.lock().objects.retain(|_, object| is_needed(object));
    }
}
