//! Says what a descriptor is, and keeps track of those that the guest is given.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::sync::{Arc, Weak};

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{OFlag, readlink};
use nix::unistd::{Pid, getpid};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use rustc_hash::FxHashSet;
use vfs::{FileId, Node, Opened, Stat, Vfs};

use super::descriptor::{Descriptor, OpenFile};
use super::directories::{Directories, Directory, RemovedDirectory};
use super::external::{ExternalFile, ExternalFiles};
use super::link_names::LinkNames;
use super::orphans::Orphans;
use super::scan::Scanner;
use super::synthetic::{Body, Synthetic};
use super::table::{Reservation, Sweep, Table};
use super::tags;
use crate::abi::Fd;
use crate::answers::Answers;
use crate::host::{self, Features, Wakeup, id_of, stat_file};
use crate::task::{Locals, PendingCall, Platform, Reply, Task, Tasks};

/// The pseudo-terminals, whose nodes a higher layer owns.
pub trait Terminals: Sync {
    /// The node of the slave that has this real status.
    fn node_of(&self, real: &Stat) -> Option<Node>;
    /// A command inherits `file`, which may be a slave.
    fn adopt_if_terminal(&self, call: &PendingCall, file: BorrowedFd<'_>);
    /// The caller has opened a slave as `fd`. Returns how the call ends.
    fn opened(&self, call: &PendingCall, fd: Fd, flags: OFlag) -> Reply;
}

pub struct Files {
    pub(super) vfs: &'static Vfs,
    pub(super) answers: &'static Answers,
    pub(super) tasks: &'static Tasks,
    pub(super) terminals: &'static dyn Terminals,
    /// The thread that sweeps, and makes files ahead.
    pub(super) housekeeping: &'static Wakeup,
    pub(super) table: Table,
    pub directories: Directories,
    pub link_names: LinkNames,
    pub(super) scanner: Scanner,
    pub(super) orphans: Orphans,
    /// The state of [`super::copy_up`], which is built on this module.
    pub(super) locals: Locals,
    external: ExternalFiles,
    sweeping: Mutex<()>,
    /// The sentry itself, if it may ask `kcmp`.
    kcmp: Option<Pid>,
    may_borrow: bool,
    pub(super) may_lease: bool,
}

/// For each task, the directories that its descriptors last were. Numbers share their places.
#[derive(Default)]
struct LastDirectories(Mutex<[Weak<Directory>; 8]>);

pub(super) fn last_directory(task: &Task, fd: Fd) -> MappedMutexGuard<'_, Weak<Directory>> {
    let number = fd.0.unsigned_abs() as usize;
    let all = task.locals.get::<LastDirectories>().0.lock();
    MutexGuard::map(all, |all| &mut all[number % all.len()])
}

/// What [`Files`] is made with.
pub struct FileParts<'a> {
    pub vfs: &'static Vfs,
    pub answers: &'static Answers,
    pub tasks: &'static Tasks,
    pub terminals: &'static dyn Terminals,
    pub platform: &'static Platform,
    pub housekeeping: &'static Wakeup,
    pub features: &'a Features,
    /// The one memory file that the guest may hold and did not make.
    pub stub: FileId,
    pub removed: RemovedDirectory,
}

impl Files {
    pub fn new(parts: FileParts) -> Self {
        let FileParts { vfs, answers, tasks, terminals, platform, housekeeping, features, .. } =
            parts;
        Self {
            vfs,
            answers,
            tasks,
            terminals,
            housekeeping,
            table: Table::default(),
            external: ExternalFiles::new(parts.stub),
            sweeping: Mutex::new(()),
            directories: Directories::new(parts.removed, answers),
            link_names: LinkNames::default(),
            scanner: Scanner::new(tasks, platform),
            orphans: Orphans::default(),
            locals: Locals::default(),
            kcmp: features.kcmp.then(getpid),
            may_borrow: features.pidfd_getfd,
            may_lease: features.leases,
        }
    }

    /// What the task's descriptor is at this moment. Another thread can swap it the next.
    pub fn identify(&self, task: &Task, fd: Fd) -> Result<Descriptor> {
        if let Some(known) = self.recognise(task, fd) {
            return Ok(known);
        }
        let real = task.stat_descriptor(fd)?;
        if id_of(&real) != id_of(&self.directories.real()) {
            *last_directory(task, fd) = Weak::new();
            return Ok(Descriptor { fd, real, file: self.table.get(id_of(&real)) });
        }
        let tag = tags::read(&task.descriptor_info(fd)?);
        // Without one, another thread has just closed it.
        let directory = tag.and_then(|tag| self.directories.get(tag)).ok_or(Errno::EBADF)?;
        *last_directory(task, fd) = Arc::downgrade(&directory);
        if self.kcmp.is_some() && directory.copy().is_none() {
            self.borrow(task, fd)
                .into_iter()
                .for_each(|it| self.directories.keep_copy(&directory, it));
        }
        self.directories.publish(&directory);
        Ok(Descriptor { fd, real, file: Some(OpenFile::Directory(directory)) })
    }

    /// A number mostly stands for the same directory as last time, which is quicker to confirm.
    fn recognise(&self, task: &Task, fd: Fd) -> Option<Descriptor> {
        let sentry = self.kcmp?;
        let directory = last_directory(task, fd).upgrade()?;
        let real = directory.is_held_as(sentry, task, fd).then(|| self.directories.real())?;
        self.directories.publish(&directory);
        Some(Descriptor { fd, real, file: Some(OpenFile::Directory(directory)) })
    }

    /// A short-lived copy of the task's descriptor, where the host allows `pidfd_getfd`.
    ///
    /// Only ever a faster way: Docker refuses it. Check that the copy is the file expected.
    pub fn borrow(&self, task: &Task, fd: Fd) -> Option<OwnedFd> {
        host::pidfd_getfd(self.may_borrow.then(|| task.pidfd())??, fd.0).ok()
    }

    /// The descriptor's node in the tree, or a synthetic one for a file outside it.
    pub fn node(&'static self, task: &Task, descriptor: &Descriptor) -> Result<Node> {
        if let Some(node) = descriptor.tree_node() {
            return Ok(node.clone());
        }
        let handle = task.descriptor_handle(descriptor.fd)?;
        let real = stat_file(&handle)?;
        if let Some(terminal) = self.terminals.node_of(&real) {
            return Ok(terminal);
        }
        let name = readlink(&*format!("/proc/self/fd/{}", handle.as_raw_fd()))?.into_vec();
        let body = Body::External(ExternalFile::new(&self.external, handle, real));
        Ok(Synthetic::new(name, self.external.as_seen_by(task, real), body).into_node())
    }

    /// What `fstat` says.
    pub fn stat(&self, task: &Task, descriptor: &Descriptor) -> Result<Stat> {
        match (descriptor.tree_node(), &descriptor.file) {
            (Some(node), Some(OpenFile::File(_))) if node.foreign().is_none() => {
                Ok(self.vfs.stat_open(node, &descriptor.real))
            }
            (Some(node), _) => self.vfs.stat(node),
            (None, _) => Ok(self.external.as_seen_by(task, descriptor.real)),
        }
    }

    pub fn is_memory_file(&self, real: &Stat) -> bool {
        self.external.is_memory_file(real)
    }

    /// Gives the caller one of a command's descriptors 0 to 2.
    pub fn inherit(&self, call: &PendingCall, fd: Fd, file: &OwnedFd) -> Result<()> {
        self.external.inherit(file)?;
        self.terminals.adopt_if_terminal(call, file.as_fd());
        call.set_descriptor(fd, file.as_fd(), false)
    }

    /// `fsync` of a regular file outside the tree.
    pub fn sync_external(&self, id: FileId) -> Result<()> {
        self.external.sync(id)
    }

    /// Notes what the real file `id` stands for. Hold the result until the guest has its descriptor.
    pub(super) fn register(&self, id: FileId, file: OpenFile) -> Reservation {
        if let OpenFile::File(node) = &file {
            if node.is_stored() {
                node.note_content_used();
            }
            self.answers.publisher().inspect(|to| self.vfs.publish_file(to, id, node));
        }
        let (reservation, sweep) = self.table.insert(id, file);
        match sweep {
            Sweep::NotYet => {}
            Sweep::Due => self.housekeeping.wake(),
            Sweep::Overdue => self.sweep(),
        }
        reservation
    }

    /// Gives the caller the descriptor `real`, which stands for `file`.
    pub fn add(
        &self,
        call: &PendingCall,
        real: OwnedFd,
        file: OpenFile,
        flags: OFlag,
    ) -> Result<Fd> {
        let _reserved = self.register(id_of(&stat_file(&real)?), file);
        call.add_descriptor(real, flags.contains(OFlag::O_CLOEXEC))
    }

    /// The guest is sending this descriptor, which no sweep can see until it arrives.
    pub fn note_sent(&self, descriptor: &Descriptor) {
        let content = descriptor.tree_node().and_then(Node::content_file);
        self.table.note_sent(descriptor.id(), content == Some(descriptor.id()));
    }

    /// `node` has lost a name. If that was its last, its space returns as soon as it is closed.
    pub fn note_unlinked(&self, call: &PendingCall, node: Node) {
        self.orphans.adopt(self.vfs, &self.table, call, node);
    }

    /// Whether a deleted file is still open, so that a close which no call follows matters.
    pub fn keeps_deleted_content(&self) -> bool {
        self.table.keeps_deleted_content()
    }

    /// Stops every thread of the guest, until the result is dropped.
    pub fn hold_tasks(&self) -> impl Sized {
        self.scanner.hold_all()
    }

    pub fn is_sweep_due(&self) -> bool {
        self.table.is_sweep_due()
    }

    /// Makes something that fails with `full` at its limit, of which closed ones may take a part.
    pub fn sweeping_on<T>(&self, full: Errno, make: impl Fn() -> Result<T>) -> Result<T> {
        make().or_else(|errno| {
            if errno != full {
                return Err(errno);
            }
            self.sweep();
            make()
        })
    }

    /// Forgets the files that the guest has closed.
    pub fn sweep(&self) {
        let _one_at_a_time = self.sweeping.lock();
        self.directories.sweep();
        let with_modes = self.external.with_modes();
        if !self.table.begin_sweep() && with_modes.is_empty() {
            return;
        }
        let (mut open, mut held) = (FxHashSet::default(), 0);
        let scan = self.scanner.scan(|_, descriptors| {
            open.extend(descriptors.iter().map(|(_, real)| id_of(real)));
            held += descriptors.len();
        });
        if scan.map(drop).is_err() {
            return;
        }
        self.external.forget_modes(with_modes.iter().filter(|id| !open.contains(id)));
        for (id, node) in self.table.end_sweep(|id| open.contains(id), held) {
            if let Ok(probe) = self.vfs.open_stored_content(&node) {
                self.table.remove_if(id, || tags::are_all_closed(probe));
            }
        }
        self.link_names.retain(|id, tag, node| {
            let is_open = |tag| {
                let probe = self.vfs.open_content(node, OFlag::O_RDONLY);
                matches!(probe, Ok(Opened::File { fd, .. }) if tags::is_open(&fd, tag))
            };
            self.table.get(id).is_some() && tag.is_none_or(is_open)
        });
    }
}
