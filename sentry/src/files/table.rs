//! The files that the guest may have open, by the real file's device and inode.
//!
//! An entry keeps its node alive, a deleted one too. Closing is not seen, so entries are swept:
//! one that no descriptor has shown for two sweeps in a row is dropped. The sweep's lock is taken
//! before the table's.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use nix::unistd::{Pid, getpid};
use parking_lot::{Mutex, RwLock};
use rustc_hash::{FxHashMap, FxHashSet};
use vfs::{FileId, Pool, Stat};

use super::outside::Inherited;
use super::token::Blank;
use super::{Descriptor, OpenFile, id_of, is_shortage, open_host_file};
use crate::call::Fd;
use crate::features::Features;
use crate::sandbox::Sandbox;
use crate::tasks::{Task, Tasks};

/// One sweep can miss a descriptor that passes to another process.
pub const SWEEPS_TO_FORGET: u8 = 2;
/// How often a sweep reads the descriptors of a process that keeps changing them.
const MOST_READINGS: usize = 6;
/// The fewest new entries that call for a sweep at once.
const CROWD: usize = 256;
/// How long a descriptor may travel through a socket and still be known when it arrives.
const TRAVEL_TIME: Duration = Duration::from_secs(600);

pub struct OpenFiles {
    entries: RwLock<FxHashMap<FileId, Entry>>,
    /// Entries added since the last sweep, and how many of them call for the next.
    added: AtomicUsize,
    crowd: AtomicUsize,
    sweeping: Mutex<()>,
    pub(super) inherited: Mutex<FxHashMap<FileId, Inherited>>,
    /// The modes that the guest gave to its pipes, sockets and memory files.
    pub(super) modes: Mutex<FxHashMap<FileId, u32>>,
    pub(super) real_user: u32,
    own_descriptors: OwnedFd,
    blanks: Pool<Blank>,
    /// The sentry itself, if it may ask `kcmp`.
    comparer: Option<Pid>,
}

struct Entry {
    file: Arc<OpenFile>,
    misses: u8,
    travelling_until: Option<Instant>,
}

impl OpenFiles {
    pub fn new(features: &Features) -> Result<Self> {
        Ok(Self {
            entries: RwLock::default(),
            added: AtomicUsize::new(0),
            crowd: AtomicUsize::new(CROWD),
            sweeping: Mutex::new(()),
            inherited: Mutex::default(),
            modes: Mutex::default(),
            real_user: nix::unistd::geteuid().as_raw(),
            own_descriptors: open_host_file("/proc/self/fd", OFlag::O_PATH | OFlag::O_DIRECTORY)?,
            blanks: Pool::default(),
            comparer: features.kcmp.then(getpid),
        })
    }

    pub fn get(&self, id: FileId) -> Option<Arc<OpenFile>> {
        self.entries.read().get(&id).map(|entry| entry.file.clone())
    }

    pub fn identify(&self, task: &Task, fd: Fd) -> Result<Descriptor> {
        if let Some(known) = self.recognise(task, fd) {
            return Ok(known);
        }
        let real = task.stat_descriptor(fd)?;
        let descriptor = Descriptor { fd, real, file: self.get(id_of(&real)) };
        *task.last_token(fd) = descriptor.token().map(|_| descriptor.id());
        Ok(descriptor)
    }

    /// A number mostly stands for the same folder as last time, which is quicker to confirm.
    fn recognise(&self, task: &Task, fd: Fd) -> Option<Descriptor> {
        let (sentry, id) = (self.comparer?, (*task.last_token(fd))?);
        let file = self.get(id)?;
        let OpenFile::Token(token) = &*file else { return None };
        let real = token.is_held_as(sentry, task, fd).then_some(token.real)?;
        Some(Descriptor { fd, real, file: Some(file) })
    }

    pub(super) fn take_blank(&self, sandbox: &Sandbox) -> Result<Blank> {
        if self.blanks.is_low() {
            sandbox.housekeeping.wake();
        }
        self.blanks.take().map_or_else(|| Blank::new(self), Ok)
    }

    pub fn make_blanks(&self) {
        self.blanks.refill(|| Blank::new(self).ok());
    }

    /// Notes what the real file `id` stands for. Hold the result until the guest has its descriptor.
    pub fn register(&self, sandbox: &Sandbox, id: FileId, file: OpenFile) -> Arc<OpenFile> {
        let mut entries = self.entries.write();
        if let Some(known) = entries.get_mut(&id).filter(|known| known.file.node() == file.node()) {
            known.misses = 0;
            return known.file.clone();
        }
        let file = Arc::new(file);
        let replaced =
            entries.insert(id, Entry { file: file.clone(), misses: 0, travelling_until: None });
        drop(entries);
        drop(replaced);
        let (added, crowd) = (self.added.fetch_add(1, Relaxed), self.crowd.load(Relaxed));
        if added == crowd {
            sandbox.housekeeping.wake();
        } else if added > 4 * crowd {
            self.sweep(&sandbox.tasks);
        }
        file
    }

    /// The guest is sending a descriptor of this file, which no sweep can see until it arrives.
    pub fn note_sent(&self, id: FileId) {
        if let Some(entry) = self.entries.write().get_mut(&id) {
            entry.travelling_until = Some(Instant::now() + TRAVEL_TIME);
        }
    }

    /// A new open file of what the sentry holds as `file`.
    pub fn reopen(&self, file: impl AsFd, flags: OFlag) -> Result<OwnedFd> {
        let (name, flags) = (file.as_fd().as_raw_fd().to_string(), flags | OFlag::O_NOCTTY);
        openat(&self.own_descriptors, &*name, flags | OFlag::O_CLOEXEC, Mode::empty())
    }

    pub fn is_crowded(&self) -> bool {
        self.added.load(Relaxed) >= self.crowd.load(Relaxed)
    }

    pub fn sweep(&self, tasks: &Tasks) {
        let _one_at_a_time = self.sweeping.lock();
        self.added.store(0, Relaxed);
        let older_modes: FxHashSet<_> = self.modes.lock().keys().copied().collect();
        let mut open = FxHashSet::default();
        let count_held = |leader: &Arc<Task>| {
            read_until_steady(&mut open, || {
                let mut reading = Vec::new();
                scan_process(tasks, leader, |_, fd, real| reading.push((fd, real.map(id_of))))?;
                Ok(reading)
            })
        };
        let Ok(count) = tasks.leaders().iter().map(count_held).sum() else { return };
        self.crowd.store(CROWD.max(count), Relaxed);
        self.modes.lock().retain(|id, _| open.contains(id) || !older_modes.contains(id));
        let now = Instant::now();
        let is_closed = |id: &FileId, entry: &mut Entry| {
            let travelling = entry.travelling_until.is_some_and(|until| until > now);
            let in_use = travelling || open.contains(id) || Arc::strong_count(&entry.file) > 1;
            entry.misses = if in_use { 0 } else { entry.misses + 1 };
            entry.misses >= SWEEPS_TO_FORGET
        };
        // Dropping a node may remove its content, so that happens outside the lock.
        let closed: Vec<_> = self.entries.write().extract_if(is_closed).collect();
        drop(closed);
    }
}

/// Visits every descriptor of every process. It fails if the sentry itself is out of something.
pub fn scan(tasks: &Tasks, mut visit: impl FnMut(&Arc<Task>, Fd, &Stat)) -> Result<()> {
    tasks.leaders().iter().try_for_each(|leader| {
        scan_process(tasks, leader, |task, fd, real| _ = real.inspect(|real| visit(task, fd, real)))
    })
}

/// `visit` gets no status for a descriptor that was listed and then closed.
fn scan_process(
    tasks: &Tasks,
    leader: &Arc<Task>,
    mut visit: impl FnMut(&Arc<Task>, Fd, Option<&Stat>),
) -> Result<()> {
    let mut scan_task = |task: &Arc<Task>| {
        let mut found = false;
        for fd in unless_gone(task.descriptors())?.unwrap_or_default() {
            let real = unless_gone(task.stat_descriptor(fd))?;
            found |= real.is_some();
            visit(task, fd, real.as_ref());
        }
        Ok::<_, Errno>(found)
    };
    // A first thread that has exited shows nothing, while the others go on.
    if !scan_task(leader)? {
        for thread in tasks.threads_of(leader.tid).iter().filter(|task| !task.is_leader()) {
            if scan_task(thread)? {
                break;
            }
        }
    }
    Ok(())
}

/// Adds to `open` the files that a process holds, and counts its descriptors. One that it moves
/// meanwhile can escape a reading, so this goes on until two are whole and agree.
fn read_until_steady(
    open: &mut FxHashSet<FileId>,
    mut read: impl FnMut() -> Result<Vec<(Fd, Option<FileId>)>>,
) -> Result<usize> {
    let mut last = None;
    for _ in 0..MOST_READINGS {
        let reading = read()?;
        open.extend(reading.iter().filter_map(|(_, id)| *id));
        if last.as_ref() == Some(&reading) && reading.iter().all(|(_, id)| id.is_some()) {
            break;
        }
        last = Some(reading);
    }
    Ok(last.map_or(0, |reading| reading.len()))
}

fn unless_gone<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(errno) if is_shortage(errno) => Err(errno),
        other => Ok(other.ok()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The files found, and the number of readings made.
    fn found(readings: &[&[(i32, Option<u64>)]]) -> (Vec<u64>, usize) {
        let (mut open, mut made) = (FxHashSet::default(), 0);
        let read = || {
            let reading = readings[made.min(readings.len() - 1)].iter();
            made += 1;
            Ok(reading.map(|&(fd, ino)| (Fd(fd), ino.map(|ino| FileId { dev: 0, ino }))).collect())
        };
        read_until_steady(&mut open, read).unwrap();
        let mut files: Vec<u64> = open.iter().map(|id| id.ino).collect();
        files.sort_unstable();
        (files, made)
    }

    #[test]
    fn a_descriptor_that_moves_during_a_reading_is_found_by_another() {
        assert_eq!(found(&[&[(3, Some(1))]]), (vec![1], 2));
        assert_eq!(found(&[&[(3, None)], &[(3, None)], &[(4, Some(1))]]), (vec![1], 4));
        assert_eq!(found(&[&[(3, Some(2))], &[(4, Some(1))]]), (vec![1, 2], 3));
        assert_eq!(found(&[&[(3, None)]]), (vec![], MOST_READINGS));
    }
}
