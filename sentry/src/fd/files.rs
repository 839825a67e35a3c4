//! Says what a descriptor is, and keeps track of those that the guest is given.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;

use nix::Result;
use nix::fcntl::{OFlag, readlink};
use nix::unistd::{Pid, getpid};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use vfs::{FileId, Node, Pool, Stat, Vfs};

use super::descriptor::{Descriptor, OpenFile};
use super::external::{ExternalFile, ExternalFiles};
use super::scan;
use super::synthetic::{Body, Synthetic};
use super::table::{Sweep, Table};
use super::token::TokenFile;
use crate::abi::Fd;
use crate::host::{self, Features, Wakeup, id_of, stat_file};
use crate::task::{PendingCall, Reply, Task, Tasks};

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
    pub(super) tasks: &'static Tasks,
    pub(super) terminals: &'static dyn Terminals,
    /// The thread that sweeps, and makes files ahead.
    pub(super) housekeeping: &'static Wakeup,
    pub(super) table: Table,
    external: ExternalFiles,
    sweeping: Mutex<()>,
    spare_tokens: Pool<TokenFile>,
    /// The sentry itself, if it may ask `kcmp`.
    pub(super) kcmp: Option<Pid>,
    may_borrow: bool,
}

/// For each task, a guess at the tokens behind its descriptors. Numbers share their places.
#[derive(Default)]
struct LastTokens(Mutex<[Option<FileId>; 8]>);

fn last_token(task: &Task, fd: Fd) -> MappedMutexGuard<'_, Option<FileId>> {
    let number = fd.0.unsigned_abs() as usize;
    let tokens = task.locals.get::<LastTokens>().0.lock();
    MutexGuard::map(tokens, |tokens| &mut tokens[number % tokens.len()])
}

impl Files {
    /// `stub` is the one memory file that the guest may hold and did not make.
    pub fn new(
        vfs: &'static Vfs,
        tasks: &'static Tasks,
        terminals: &'static dyn Terminals,
        housekeeping: &'static Wakeup,
        features: &Features,
        stub: FileId,
    ) -> Self {
        Self {
            vfs,
            tasks,
            terminals,
            housekeeping,
            table: Table::default(),
            external: ExternalFiles::new(stub),
            sweeping: Mutex::new(()),
            spare_tokens: Pool::default(),
            kcmp: features.kcmp.then(getpid),
            may_borrow: features.pidfd_getfd,
        }
    }

    /// What the task's descriptor is at this moment. Another thread can swap it the next.
    pub fn identify(&self, task: &Task, fd: Fd) -> Result<Descriptor> {
        if let Some(known) = self.recognise(task, fd) {
            return Ok(known);
        }
        let real = task.stat_descriptor(fd)?;
        let descriptor = Descriptor { fd, real, file: self.table.get(id_of(&real)) };
        *last_token(task, fd) = descriptor.token().map(|_| descriptor.id());
        Ok(descriptor)
    }

    /// A number mostly stands for the same folder as last time, which is quicker to confirm.
    fn recognise(&self, task: &Task, fd: Fd) -> Option<Descriptor> {
        let (sentry, id) = (self.kcmp?, (*last_token(task, fd))?);
        let file = self.table.get(id)?;
        let OpenFile::Token(token) = &*file else { return None };
        let real = token.is_held_as(sentry, task, fd).then_some(token.real)?;
        Some(Descriptor { fd, real, file: Some(file) })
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
        match (descriptor.tree_node(), descriptor.token()) {
            (Some(node), None) if node.foreign().is_none() => {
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

    pub(super) fn take_token_file(&self) -> Result<TokenFile> {
        if self.spare_tokens.is_low() {
            self.housekeeping.wake();
        }
        self.spare_tokens.take().map_or_else(TokenFile::new, Ok)
    }

    pub fn make_spare_tokens(&self) {
        self.spare_tokens.refill(|| TokenFile::new().ok());
    }

    /// Notes what the real file `id` stands for. Hold the result until the guest has its descriptor.
    pub(super) fn register(&self, id: FileId, file: OpenFile) -> Arc<OpenFile> {
        let (file, sweep) = self.table.insert(id, file);
        match sweep {
            Sweep::NotYet => {}
            Sweep::Due => self.housekeeping.wake(),
            Sweep::Overdue => self.sweep(),
        }
        file
    }

    /// Gives the caller the descriptor `real`, which stands for `file`.
    pub fn add(
        &self,
        call: &PendingCall,
        real: OwnedFd,
        file: OpenFile,
        flags: OFlag,
    ) -> Result<Fd> {
        let _entry = self.register(id_of(&stat_file(&real)?), file);
        call.add_descriptor(real, flags.contains(OFlag::O_CLOEXEC))
    }

    /// The guest is sending a descriptor of this file, which no sweep can see until it arrives.
    pub fn note_in_flight(&self, id: FileId) {
        self.table.note_in_flight(id);
    }

    pub fn is_sweep_due(&self) -> bool {
        self.table.is_sweep_due()
    }

    /// Forgets the files that the guest has closed.
    pub fn sweep(&self) {
        let _one_at_a_time = self.sweeping.lock();
        self.table.begin_sweep();
        let with_modes = self.external.with_modes();
        let Ok((open, held)) = scan::open_files(self.tasks) else { return };
        self.external.forget_modes(with_modes.iter().filter(|id| !open.contains(id)));
        self.table.end_sweep(&open, held);
    }
}
