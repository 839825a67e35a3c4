//! The guest's file locks. None reaches the kernel, where one on a host file would block the host.
//!
//! A lock ends when its file is closed, which the sentry does not see. So each holder carries a
//! way to check that it is still there, which is used when it stands in someone's way.

use std::sync::{Arc, Weak};
use std::task::Waker;

use nix::Result;
use nix::errno::Errno;
use nix::unistd::Pid;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use vfs::{FileId, Kind, Node};

use super::copy_up;
use super::descriptor::Descriptor;
use super::directories::Directory;
use super::files::Files;
use super::lock_ranges::{Access, Range, Ranges};
use super::tags::{self, Tag};
use crate::abi::Fd;
use crate::host::id_of;
use crate::task::{PendingCall, Process, Task};

/// The most ranges that one owner may hold in one file. The next fails with ENOLCK.
const MAX_RANGES: usize = 10_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    /// `flock`, which never conflicts with the other two.
    Flock,
    /// `fcntl` locks that belong to a process.
    Posix,
    /// `fcntl` locks that belong to an open file.
    Description,
}

#[derive(Clone, Copy)]
pub struct Request {
    pub family: Family,
    pub range: Range,
    /// `None` unlocks.
    pub access: Option<Access>,
}

/// A lock that stands in the way.
pub struct Conflict {
    pub range: Range,
    pub access: Access,
    /// Its owner, if that is a process.
    pub process: Option<Pid>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum FileKey {
    Node(Node),
    Other(FileId),
}

#[derive(Clone)]
enum Owner {
    /// With the descriptor that it last locked through.
    Process(Weak<Process>, Fd),
    Tagged(Tag),
    Directory(Arc<Directory>),
}

struct Holder {
    owner: Owner,
    family: Family,
    ranges: Ranges,
}

#[derive(Default)]
struct FileLocks {
    holders: Vec<Holder>,
    waiters: FxHashMap<Pid, Waker>,
}

pub struct Locks {
    files: &'static Files,
    locked: Mutex<FxHashMap<FileKey, FileLocks>>,
    /// Which process each blocked one waits for.
    waits: Mutex<FxHashMap<Pid, Pid>>,
}

/// Notes that a process waits for another's lock, until it is dropped.
pub struct Wait(&'static Locks, Pid);

impl Drop for Wait {
    fn drop(&mut self) {
        self.0.waits.lock().remove(&self.1);
    }
}

impl FileKey {
    fn of(files: &Files, task: &Task, descriptor: &Descriptor) -> Result<Self> {
        match descriptor.tree_node().filter(|node| node.foreign().is_none()) {
            Some(node) => Ok(Self::Node(node.clone())),
            None => Ok(Self::Other(id_of(&files.stat(task, descriptor)?))),
        }
    }
}

impl Owner {
    fn of(call: &PendingCall, descriptor: &Descriptor, request: Request) -> Result<Self> {
        let process = Self::Process(Arc::downgrade(&call.task.process), descriptor.fd);
        if request.family == Family::Posix {
            return Ok(process);
        } else if let Some(directory) = descriptor.directory() {
            return Ok(Self::Directory(directory.clone()));
        }
        Ok(tags::read(&call.task.descriptor_info(descriptor.fd)?).map_or(process, Self::Tagged))
    }

    fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Process(one, _), Self::Process(other, _)) => one.ptr_eq(other),
            (Self::Tagged(one), Self::Tagged(other)) => one == other,
            (Self::Directory(one), Self::Directory(other)) => Arc::ptr_eq(one, other),
            _ => false,
        }
    }

    /// When in doubt, it is.
    fn is_there(&self, files: &Files, key: &FileKey) -> bool {
        match (self, key) {
            (Self::Process(process, fd), _) => process.upgrade().is_some_and(|process| {
                let has_it = |task: &Arc<Task>| {
                    let held = files.identify(task, *fd);
                    let held = held.and_then(|held| FileKey::of(files, task, &held));
                    Arc::ptr_eq(&task.process, &process) && held.is_ok_and(|held| held == *key)
                };
                files.tasks.get(process.pid).as_ref().is_some_and(has_it)
                    || files.tasks.threads_of(process.pid).iter().take(4).any(has_it)
            }),
            (Self::Tagged(tag), FileKey::Node(node)) => files
                .vfs
                .open_stored_content(node)
                .ok()
                .is_none_or(|probe| tags::is_open(probe, *tag)),
            (Self::Tagged(_), FileKey::Other(_)) => false,
            (Self::Directory(directory), _) => files.directories.is_open(directory),
        }
    }
}

impl Holder {
    fn is(&self, owner: &Owner, family: Family) -> bool {
        self.family == family && self.owner.is(owner)
    }
}

impl FileLocks {
    fn conflict(
        &mut self,
        files: &Files,
        key: &FileKey,
        owner: &Owner,
        request: Request,
    ) -> Option<Conflict> {
        let (access, mut found) = (request.access?, None);
        self.holders.retain(|holder| {
            let related = (holder.family == Family::Flock) == (request.family == Family::Flock);
            let rival = found.is_none() && related && !holder.is(owner, request.family);
            let Some((range, access)) =
                rival.then(|| holder.ranges.conflict(request.range, access)).flatten()
            else {
                return true;
            };
            let process = match (&holder.owner, holder.family) {
                (Owner::Process(process, _), Family::Posix) => {
                    process.upgrade().map(|process| process.pid)
                }
                _ => None,
            };
            found =
                holder.owner.is_there(files, key).then_some(Conflict { range, access, process });
            found.is_some()
        });
        found
    }

    fn apply(&mut self, owner: Owner, request: Request) -> Result<()> {
        let known = self.holders.iter().position(|holder| holder.is(&owner, request.family));
        let held = known.map_or(0, |index| self.holders[index].ranges.len());
        if held >= MAX_RANGES && request.access.is_some() {
            return Err(Errno::ENOLCK);
        }
        let mut ranges =
            known.map(|index| self.holders.swap_remove(index).ranges).unwrap_or_default();
        ranges.set(request.range, request.access);
        if ranges.len() > 0 {
            self.holders.push(Holder { owner, family: request.family, ranges });
        }
        if held > 0 && request.access != Some(Access::Exclusive) {
            self.waiters.drain().for_each(|(_, waiter)| waiter.wake());
        }
        Ok(())
    }
}

impl Locks {
    pub fn new(files: &'static Files) -> Self {
        Self { files, locked: Mutex::default(), waits: Mutex::default() }
    }

    fn with_file<T>(&self, key: &FileKey, act: impl FnOnce(&mut FileLocks) -> T) -> T {
        let mut locked = self.locked.lock();
        let file = locked.entry(key.clone()).or_default();
        let result = act(file);
        if file.holders.is_empty() {
            locked.remove(key);
        }
        result
    }

    /// A lock that belongs to an open file needs a tag, which only stored content can have. Returns
    /// whether the descriptor is ready; if not, it will be when the call arrives again.
    pub fn prepare(
        &self,
        call: &PendingCall,
        descriptor: &Descriptor,
        family: Family,
    ) -> Result<bool> {
        let in_tree = |node: &&Node| node.kind() == Kind::File && node.foreign().is_none();
        let node = descriptor.tree_node().filter(in_tree).filter(|_| family != Family::Posix);
        let Some(node) = node else { return Ok(true) };
        self.files.vfs.copy_up(&call.caller(), node)?;
        copy_up::follow(self.files, call, node);
        Ok(!call.task.is_stale())
    }

    /// The lock that would keep the caller from this one.
    pub fn test(
        &self,
        call: &PendingCall,
        descriptor: &Descriptor,
        request: Request,
    ) -> Result<Option<Conflict>> {
        let key = FileKey::of(self.files, call.task, descriptor)?;
        let owner = Owner::of(call, descriptor, request)?;
        Ok(self.with_file(&key, |file| file.conflict(self.files, &key, &owner, request)))
    }

    /// Takes the lock unless there is a conflict. Then the caller is woken at the next unlock.
    pub fn take(
        &self,
        call: &PendingCall,
        descriptor: &Descriptor,
        request: Request,
    ) -> Result<Option<Conflict>> {
        let key = FileKey::of(self.files, call.task, descriptor)?;
        let owner = Owner::of(call, descriptor, request)?;
        self.with_file(&key, |file| {
            let Some(conflict) = file.conflict(self.files, &key, &owner, request) else {
                return file.apply(owner, request).map(|()| None);
            };
            // Linux gives up the old flock before it waits for the new one.
            if request.family == Family::Flock {
                file.apply(owner, Request { access: None, ..request })?;
            }
            file.waiters.insert(call.task.tid, call.waker());
            Ok(Some(conflict))
        })
    }

    /// EDEADLK if `holder` already waits, through however many others, for `waiter`.
    pub fn note_wait(&'static self, waiter: Pid, holder: Pid) -> Result<Wait> {
        let mut waits = self.waits.lock();
        let chain = std::iter::successors(Some(holder), |pid| waits.get(pid).copied());
        if chain.take(waits.len() + 1).any(|pid| pid == waiter) {
            return Err(Errno::EDEADLK);
        }
        waits.insert(waiter, holder);
        Ok(Wait(self, waiter))
    }

    /// A process that closed a locked file must not seem to hold the lock once it opens it again.
    pub fn before_open(&self, call: &PendingCall, node: &Node) {
        let mut locked = self.locked.lock();
        if locked.is_empty() {
            return;
        }
        let key = FileKey::Node(node.clone());
        let caller = Owner::Process(Arc::downgrade(&call.task.process), Fd::CWD);
        if let Some(file) = locked.get_mut(&key) {
            file.holders.retain(|holder| {
                !holder.owner.is(&caller) || holder.owner.is_there(self.files, &key)
            });
        }
    }

    pub fn drop_abandoned(&self) {
        self.locked.lock().retain(|key, file| {
            file.holders.retain(|holder| holder.owner.is_there(self.files, key));
            !file.holders.is_empty()
        });
    }
}
