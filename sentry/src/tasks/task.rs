//! One thread of the guest, and its process. State lives where Linux keeps it.

use std::any::Any;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use nix::Result;
use nix::errno::Errno;
use nix::unistd::Pid;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard, RwLock};
use vfs::{FileId, Node};

use super::{Identity, Memory};
use crate::call::Fd;
use crate::exec::{Image, PendingExec};
use crate::files::Replacement;
use crate::host::{self, Syscall};
use crate::limits::Admission;
use crate::protocol::CommandId;

pub struct Task {
    pub tid: Pid,
    pub process: Arc<Process>,
    /// Shared with other tasks by CLONE_FS.
    fs: Arc<Mutex<FsState>>,
    identity: Mutex<Arc<Identity>>,
    flow: Mutex<Flow>,
    /// Read-locked around each host call that names `tid`. The tracer clears it before it frees
    /// the id, so no such call reaches a process that reused it.
    alive: RwLock<bool>,
    /// Tasks whose calls on this one were continued in the kernel, and may not have run yet.
    named_by: Mutex<Vec<Weak<Task>>>,
    pub(super) descriptor_folder: OnceLock<OwnedFd>,
    pidfd: OnceLock<Option<OwnedFd>>,
    last_tokens: Mutex<[Option<FileId>; 8]>,
}

pub struct Process {
    pub pid: Pid,
    pub role: Role,
    image: Mutex<Arc<Image>>,
    address_space: AtomicU64,
    /// Recorded and never applied: an unprivileged sentry could not read the process otherwise.
    pub dumpable: AtomicBool,
    /// Likewise. The real limit stays 1, the only value that also keeps a crash from a pipe handler
    /// such as apport, which would write to the host.
    pub core_limit: Mutex<Option<[u64; 2]>>,
    /// Its descriptors of host files that have since been copied up.
    pub replacements: Mutex<Vec<Replacement>>,
}

/// A process's place in the sandbox, which follows from its parent's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Init,
    SessionLeader(CommandId),
    Command(CommandId),
    Descendant,
}

impl Role {
    /// Whether it runs the stub's own code, and not a program of the guest's.
    pub fn is_usruns(self) -> bool {
        matches!(self, Self::Init | Self::SessionLeader(_))
    }
}

#[derive(Clone)]
pub struct FsState {
    pub cwd: Node,
    pub umask: u32,
}

/// What the receiver and the tracer tell each other about a task's current call.
#[derive(Default)]
pub struct Flow {
    /// The number of its last call, if that may sleep, so that a signal may end it with EINTR.
    pub interruptible: Option<i32>,
    /// It is running a call of the sentry's choosing.
    pub diverted: bool,
    /// Its waker was woken since its call arrived.
    pub woken: bool,
    /// Its last call names another task, and was continued in the kernel.
    pub naming: bool,
    /// It must not run on before it has looked at its process's `replacements`.
    pub stale: bool,
    /// While some is left, the tracer looks at the entries and exits of its calls.
    pub watch_budget: u8,
    /// Among those was one by which threads tell each other things.
    pub may_have_handed_on: bool,
    pub progress: Option<(Syscall, Box<dyn Any + Send>)>,
    pub exec: Option<PendingExec>,
    /// The place of the task that it is making.
    pub admission: Option<Admission>,
    /// When the `epoll_wait` that is being restarted should time out.
    pub wait_ends: Option<Instant>,
}

impl Process {
    pub fn new(pid: Pid, role: Role, image: Arc<Image>) -> Arc<Self> {
        let (image, dumpable) = (Mutex::new(image), AtomicBool::new(true));
        let (address_space, replacements) = (new_address_space().into(), Mutex::default());
        let core_limit = Mutex::default();
        Arc::new(Self { pid, role, image, address_space, dumpable, core_limit, replacements })
    }

    /// Equal for processes that share their memory, as after a vfork.
    pub fn address_space(&self) -> u64 {
        self.address_space.load(Ordering::Relaxed)
    }

    pub fn image(&self) -> Arc<Image> {
        self.image.lock().clone()
    }

    pub fn set_image(&self, image: Arc<Image>) {
        *self.image.lock() = image;
        self.address_space.store(new_address_space(), Ordering::Relaxed);
        self.dumpable.store(true, Ordering::Relaxed);
    }
}

fn new_address_space() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Task {
    pub fn first(process: Arc<Process>, fs: FsState, identity: Identity) -> Arc<Self> {
        Self::new(process.pid, process, Arc::new(Mutex::new(fs)), Arc::new(identity))
    }

    fn new(
        tid: Pid,
        process: Arc<Process>,
        fs: Arc<Mutex<FsState>>,
        identity: Arc<Identity>,
    ) -> Arc<Self> {
        Arc::new(Self {
            tid,
            process,
            fs,
            identity: Mutex::new(identity),
            flow: Mutex::default(),
            alive: RwLock::new(true),
            named_by: Mutex::default(),
            descriptor_folder: OnceLock::new(),
            pidfd: OnceLock::new(),
            last_tokens: Mutex::default(),
        })
    }

    /// The task that this one made with `flags`. `role` is the new process's, if it is one.
    pub fn child(&self, tid: Pid, flags: i32, role: Role) -> Arc<Self> {
        let mut process = self.process.clone();
        if flags & libc::CLONE_THREAD == 0 {
            process = Process::new(tid, role, self.process.image());
            let dumpable = self.process.dumpable.load(Ordering::Relaxed);
            process.dumpable.store(dumpable, Ordering::Relaxed);
            *process.core_limit.lock() = *self.process.core_limit.lock();
            if flags & libc::CLONE_VM != 0 {
                process.address_space.store(self.process.address_space(), Ordering::Relaxed);
            }
            let replacements = self.process.replacements.lock().clone();
            *process.replacements.lock() = replacements;
        }
        let fs = match flags & libc::CLONE_FS {
            0 => Arc::new(Mutex::new(self.fs().clone())),
            _ => self.fs.clone(),
        };
        let child = Self::new(tid, process, fs, self.identity());
        child.flow().stale = !child.process.replacements.lock().is_empty();
        child
    }

    /// This thread after its exec, which gave it its process's id.
    pub fn as_leader(&self) -> Arc<Self> {
        Self::new(self.process.pid, self.process.clone(), self.fs.clone(), self.identity())
    }

    pub fn is_leader(&self) -> bool {
        self.tid == self.process.pid
    }

    pub fn memory(&self) -> Memory<'_> {
        Memory(self)
    }

    pub fn fs(&self) -> MutexGuard<'_, FsState> {
        self.fs.lock()
    }

    pub fn flow(&self) -> MutexGuard<'_, Flow> {
        self.flow.lock()
    }

    /// A guess at the token behind `fd`. Numbers share their places.
    pub fn last_token(&self, fd: Fd) -> MappedMutexGuard<'_, Option<FileId>> {
        let number = fd.0.unsigned_abs() as usize;
        MutexGuard::map(self.last_tokens.lock(), |tokens| &mut tokens[number % tokens.len()])
    }

    pub fn identity(&self) -> Arc<Identity> {
        self.identity.lock().clone()
    }

    pub fn set_identity(&self, identity: Identity) {
        *self.identity.lock() = Arc::new(identity);
    }

    /// Runs `act` with the task's id, which stays the task's meanwhile. ESRCH once it is gone.
    pub fn while_alive<T>(&self, act: impl FnOnce(Pid) -> Result<T>) -> Result<T> {
        let alive = self.alive.read_recursive();
        if *alive { act(self.tid) } else { Err(Errno::ESRCH) }
    }

    /// Notes that a call of `caller`'s names this task. Continue it while the guard is held.
    pub fn keep_id_for(&self, caller: &Arc<Self>) -> Option<impl Sized> {
        let alive = Some(self.alive.read_recursive()).filter(|alive| **alive)?;
        caller.flow().naming = true;
        let mut callers = self.named_by.lock();
        callers.retain(|known| known.strong_count() > 0 && known.as_ptr() != Arc::as_ptr(caller));
        callers.push(Arc::downgrade(caller));
        Some(alive)
    }

    /// The tasks that were given to [`Self::keep_id_for`].
    pub fn take_callers(&self) -> Vec<Arc<Self>> {
        std::mem::take(&mut *self.named_by.lock()).iter().filter_map(Weak::upgrade).collect()
    }

    /// Notes that a call has arrived. Returns whether the task's descriptors are stale.
    pub fn begin_call(&self, syscall: Syscall) -> bool {
        let mut flow = self.flow();
        let mut abandoned = None;
        if !flow.diverted {
            (flow.interruptible, flow.woken, flow.naming) = (None, false, false);
            flow.admission = None;
            abandoned = flow.progress.take_if(|(earlier, _)| *earlier != syscall);
        }
        let stale = std::mem::take(&mut flow.stale);
        drop(flow);
        drop(abandoned);
        stale
    }

    /// Notes that this call goes on to where a signal may end it.
    pub fn note_may_sleep(&self, syscall: Syscall) {
        let mut flow = self.flow();
        if !flow.diverted {
            flow.interruptible = Some(syscall.number);
        }
    }

    pub fn is_alive(&self) -> bool {
        *self.alive.read_recursive()
    }

    pub fn mark_dead(&self) {
        *self.alive.write() = false;
    }

    /// A pidfd of the task's process.
    pub fn pidfd(&self) -> Option<BorrowedFd<'_>> {
        let open = || self.while_alive(|_| host::pidfd_open(self.process.pid, 0)).ok();
        self.pidfd.get_or_init(open).as_ref().map(AsFd::as_fd)
    }
}
