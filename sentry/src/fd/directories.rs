//! The guest's open directories.
//!
//! Each is a real open file of one empty directory that the sentry made and removed, so the kernel
//! itself gives EISDIR, keeps the flags and the position, and knows the last close. A [`Tag`] tells
//! them apart. The guest's shortcut cannot read tags, so up to 64 also have a *label*: a number of
//! their own as the signal that `F_SETSIG` sets.
//!
//! Lock order: a directory's `listing`, the state, a directory's `label` or `copy`.

use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use nix::unistd::{Pid, Whence, lseek};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use vfs::{Listing, Node, Serial, Stat};

use super::tags::{self, Tag};
use crate::abi::Fd;
use crate::answers::Answers;
use crate::answers::layout::LISTING_END;
use crate::host::{self, open_host_file, stat_file};
use crate::task::{Fields, Task};

/// The most that a sandbox may have open. The next fails with ENFILE.
const MAX_OPEN: usize = 65_536;
/// The sentry keeps its own descriptor of so many, to read and set their positions quickly.
const MAX_COPIES: usize = 32;
/// The fewest new directories, or bytes in new listings, that call for a sweep.
const MIN_SWEEP_THRESHOLD: usize = 256;
const LISTED_BETWEEN_SWEEPS: usize = 8 << 20;
/// Each open directory makes a sweep dearer, and puts it off by so many bytes.
const LISTED_PER_SURVIVOR: usize = 16 << 10;
/// The highest signal.
pub const LAST_LABEL: u8 = 64;
/// The flags that `F_GETFL` shows.
const STATUS_FLAGS: OFlag =
    OFlag::O_DIRECTORY.union(OFlag::O_NONBLOCK).union(OFlag::O_NOFOLLOW).union(OFlag::O_NOATIME);

/// The directory that every descriptor of a directory really is.
pub struct RemovedDirectory {
    file: OwnedFd,
    real: Stat,
}

impl RemovedDirectory {
    /// Makes it in the first of `parents` that has room and keeps a removed directory usable, as
    /// NFS does not.
    pub fn new(parents: &[&Path]) -> Result<Self> {
        let mut made = parents.iter().map(|parent| Self::inside(parent));
        let first = made.next().unwrap_or(Err(Errno::ENOENT));
        first.or_else(|errno| made.find(Result::is_ok).unwrap_or(Err(errno)))
    }

    fn inside(parent: &Path) -> Result<Self> {
        let now = vfs::Time::now();
        let path = parent.join(format!(".usrun-{}-{}", Pid::this(), now.nanos));
        nix::unistd::mkdir(&path, Mode::S_IRWXU)?;
        let file = open_host_file(&path, OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW);
        nix::unistd::unlinkat(nix::fcntl::AT_FDCWD, &path, nix::unistd::UnlinkatFlags::RemoveDir)?;
        let file = file?;
        let removed = Self { real: stat_file(&file)?, file };
        let (trial, tag) = removed.open(OFlag::empty())?;
        let far = LISTING_END.cast_signed() * 4;
        let works = lseek(&trial, far, Whence::SeekSet)? == far
            && nix::unistd::read(&trial, &mut [0]) == Err(Errno::EISDIR)
            && tags::is_open(&removed.file, tag);
        works.then_some(removed).ok_or(Errno::EOPNOTSUPP)
    }

    fn open(&self, flags: OFlag) -> Result<(OwnedFd, Tag)> {
        let file = openat(&self.file, ".", flags & STATUS_FLAGS | OFlag::O_CLOEXEC, Mode::empty())?;
        tags::mark(&file, OFlag::O_RDONLY).map(|tag| (file, tag))
    }
}

impl AsFd for RemovedDirectory {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// One open file of a directory.
pub struct Directory {
    pub node: Node,
    pub(super) tag: Tag,
    /// Taken anew at position 0, so that changes during a listing skip and repeat nothing.
    pub listing: Mutex<Option<Arc<Listing>>>,
    /// While the sentry has this, the kernel cannot say that the guest has closed it.
    copy: Mutex<Option<Arc<OwnedFd>>>,
    /// With the serial of its listing.
    label: Mutex<Option<(u8, Option<Serial>)>>,
    /// What the guest has set by `F_SETSIG`.
    pub signal: AtomicU8,
}

impl Directory {
    /// The sentry's own descriptor of it, if it still has one.
    pub fn copy(&self) -> Option<Arc<OwnedFd>> {
        self.copy.lock().clone()
    }

    /// Whether the task's `fd` is this directory. False also if the host will not say.
    pub(super) fn is_held_as(&self, sentry: Pid, task: &Task, fd: Fd) -> bool {
        self.copy().is_some_and(|own| {
            let own = (sentry, own.as_raw_fd());
            task.while_alive(|tid| host::same_description(own, (tid, fd.0))) == Ok(true)
        })
    }
}

pub struct Directories {
    removed: RemovedDirectory,
    answers: &'static Answers,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    open: FxHashMap<Tag, Arc<Directory>>,
    /// Those that have a copy, the oldest first.
    recent: VecDeque<Arc<Directory>>,
    /// How many the last sweep left.
    survivors: usize,
    /// Bytes listed since then.
    listed: usize,
    /// A bit for each label that a directory has, and for each signal that another file may have.
    labels: u64,
    retired: u64,
}

fn bit_of(label: u8) -> u64 {
    1 << (label - 1)
}

impl State {
    fn take_label(&mut self, file: &OwnedFd) -> Option<u8> {
        let label = (1..=LAST_LABEL).find(|&it| (self.labels | self.retired) & bit_of(it) == 0)?;
        host::set_io_signal(file.as_fd(), label).ok()?;
        self.labels |= bit_of(label);
        Some(label)
    }
}

impl Directories {
    pub(super) fn new(removed: RemovedDirectory, answers: &'static Answers) -> Self {
        Self { removed, answers, state: Mutex::default() }
    }

    /// The kernel's view of any of them.
    pub(super) fn real(&self) -> Stat {
        self.removed.real
    }

    pub(super) fn get(&self, tag: Tag) -> Option<Arc<Directory>> {
        self.state.lock().open.get(&tag).cloned()
    }

    /// Returns the descriptor for the guest too.
    pub(super) fn open(&self, node: Node, flags: OFlag) -> Result<(Arc<Directory>, Arc<OwnedFd>)> {
        self.make_room()?;
        let (file, tag) = self.removed.open(flags)?;
        let file = Arc::new(file);
        let copy = Mutex::new(Some(file.clone()));
        let (listing, signal) = Default::default();
        let mut state = self.state.lock();
        let label = self.answers.publisher().and_then(|_| state.take_label(&file));
        let label = Mutex::new(label.map(|label| (label, None)));
        let directory = Arc::new(Directory { node, tag, listing, copy, label, signal });
        state.open.insert(tag, directory.clone());
        state.recent.push_back(directory.clone());
        Ok((directory, file))
    }

    /// Takes `file` as the directory's copy, if that is what it is. One that is in use keeps one so.
    pub(super) fn keep_copy(&self, directory: &Arc<Directory>, file: OwnedFd) {
        let info = host::read_host_file(&format!("/proc/self/fdinfo/{}", file.as_raw_fd()));
        let is_same = stat_file(&file).is_ok_and(|real| real.id() == self.removed.real.id())
            && info.is_ok_and(|info| tags::read(&Fields(info)) == Some(directory.tag));
        if is_same && self.make_room().is_ok() {
            let mut state = self.state.lock();
            *directory.copy.lock() = Some(file.into());
            state.recent.push_back(directory.clone());
        }
    }

    /// Lets the shortcut know the directory by its label.
    pub(super) fn publish(&self, directory: &Directory) {
        if let Some(to) = self.answers.publisher()
            && let Some((label, listing)) = *directory.label.lock()
        {
            to.directory(label, &directory.node, listing);
        }
    }

    /// A file that is no directory is getting this signal, which thus labels none from now on.
    pub fn retire_label(&self, signal: u8) {
        let mut state = self.state.lock();
        let bit = if signal == 0 { 0 } else { bit_of(signal) };
        if state.retired & bit != bit {
            state.retired |= bit;
            for directory in state.open.values() {
                let mut label = directory.label.lock();
                label
                    .take_if(|it| it.0 == signal)
                    .inspect(|_| self.answers.withdraw_directory(signal));
            }
        }
    }

    fn make_room(&self) -> Result<()> {
        let mut state = self.state.lock();
        let threshold = MAX_OPEN.min(2 * state.survivors + MIN_SWEEP_THRESHOLD);
        let is_due = state.open.len() >= threshold;
        let oldest = if state.recent.len() < MAX_COPIES { None } else { state.recent.pop_front() };
        drop(state);
        oldest.inspect(|oldest| _ = self.is_open(oldest));
        if is_due && self.sweep() >= MAX_OPEN { Err(Errno::ENFILE) } else { Ok(()) }
    }

    /// Asks the kernel whether the guest still has it, and forgets it if not.
    pub(super) fn is_open(&self, directory: &Directory) -> bool {
        let copy = directory.copy.lock().take();
        drop(copy);
        let is_open = tags::is_open(&self.removed, directory.tag);
        if !is_open {
            let mut state = self.state.lock();
            if let Some((label, _)) = directory.label.lock().take() {
                self.answers.withdraw_directory(label);
                state.labels &= !bit_of(label);
            }
            let closed = state.open.remove(&directory.tag);
            drop(state);
            drop(closed);
        }
        is_open
    }

    /// A directory has taken a listing. Closed ones must not keep theirs long.
    pub(super) fn note_listed(&self, directory: &Directory, listing: &Listing) {
        if let Some((label, serial)) = &mut *directory.label.lock()
            && serial.replace(listing.serial) != Some(listing.serial)
        {
            self.answers.withdraw_directory(*label);
        }
        let bytes = listing.bytes();
        let mut state = self.state.lock();
        state.listed += bytes;
        if state.listed >= LISTED_BETWEEN_SWEEPS.max(state.survivors * LISTED_PER_SURVIVOR) {
            drop(state);
            self.sweep();
        }
    }

    /// Forgets those that are closed, and counts the rest.
    pub(super) fn sweep(&self) -> usize {
        let all: Vec<_> = {
            let mut state = self.state.lock();
            state.listed = 0;
            state.recent.clear();
            state.open.values().cloned().collect()
        };
        let survivors = all.into_iter().filter(|directory| self.is_open(directory)).count();
        self.state.lock().survivors = survivors;
        survivors
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fd::Synthetic;

    #[test]
    fn a_directory_ends_with_its_last_descriptor() {
        let scratch = tempfile::tempdir().unwrap();
        let parents = [&*scratch.path().join("missing"), scratch.path()];
        let root = Synthetic::link("/", "").into_node();
        let answers = Box::leak(Box::new(Answers::new(None, Box::leak(Box::default()), root)));
        let directories = Directories::new(RemovedDirectory::new(&parents).unwrap(), answers);
        assert_eq!(scratch.path().read_dir().unwrap().count(), 0);

        let open = || directories.open(Synthetic::link("/x", "").into_node(), OFlag::empty());
        let (first, file) = open().unwrap();
        let duplicate = file.try_clone().unwrap();
        drop(file);
        (0..10 * MAX_COPIES).for_each(|_| drop(open().unwrap()));
        assert!(directories.state.lock().open.len() <= MAX_COPIES + 1);
        assert_eq!(directories.sweep(), 1);
        drop(duplicate);
        assert!(!directories.is_open(&first) && directories.get(first.tag).is_none());
    }
}
