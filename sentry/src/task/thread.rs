//! One thread of the guest, and its process. State lives where Linux keeps it.

use std::any::Any;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use nix::Result;
use nix::errno::Errno;
use nix::unistd::Pid;
use parking_lot::{Mutex, MutexGuard, RwLock};
use vfs::{Dentry, Node, WriteDenial};

use super::call_state::{CallState, Displaced, Progress};
use super::identity::Identity;
use super::locals::Locals;
use crate::abi::Syscall;
use crate::host;
use crate::platform::InjectedCall;
use crate::protocol::CommandId;

pub struct Task {
    pub tid: Pid,
    pub process: Arc<Process>,
    /// Equal for tasks that share their descriptors, by CLONE_FILES.
    pub descriptor_table: u64,
    /// Shared with other tasks by CLONE_FS.
    fs: Arc<Mutex<FsState>>,
    identity: Mutex<Arc<Identity>>,
    pub(super) call: Mutex<CurrentCall>,
    /// Read-locked around each host call that names `tid`. The tracer clears it before it frees
    /// the id, so no such call reaches a process that reused it.
    alive: RwLock<bool>,
    /// Tasks whose calls on this one were continued in the kernel, and may not have run yet.
    named_by: Mutex<Vec<Weak<Task>>>,
    pub(super) descriptor_folder: OnceLock<OwnedFd>,
    pidfd: OnceLock<Option<OwnedFd>>,
    pub locals: Locals,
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
    pub locals: Locals,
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
    pub fn is_internal(self) -> bool {
        matches!(self, Self::Init | Self::SessionLeader(_))
    }
}

#[derive(Clone)]
pub struct FsState {
    pub cwd: Node,
    pub umask: u32,
}

/// What a process is running. A fork shares its parent's.
#[derive(Default)]
pub struct Image {
    /// What `/proc/PID/exe` names, kept from being written.
    pub program: Option<(Dentry, Arc<WriteDenial>)>,
    /// The address of a syscall instruction in the stub.
    pub call_site: Option<u64>,
    /// Where the kernel put the argument count, with the auxiliary vector beyond.
    pub stack: u64,
    /// Where the stub tries to map a page for the program's trampolines.
    pub low_page: Option<u64>,
}

/// A task's call, and what is set from outside it.
#[derive(Default)]
pub(super) struct CurrentCall {
    pub state: CallState,
    /// Its waker was woken since its call arrived.
    pub is_woken: bool,
    /// It must not run on before its descriptors and mappings of copied-up files are replaced.
    pub is_stale: bool,
    /// The next step of that.
    pub refresh_call: Option<InjectedCall<Task>>,
}

impl Process {
    pub fn new(pid: Pid, role: Role, image: Arc<Image>) -> Arc<Self> {
        let (image, dumpable) = (Mutex::new(image), AtomicBool::new(true));
        let (address_space, locals) = (new_serial().into(), Locals::default());
        let core_limit = Mutex::default();
        Arc::new(Self { pid, role, image, address_space, dumpable, core_limit, locals })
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
        self.address_space.store(new_serial(), Ordering::Relaxed);
        self.dumpable.store(true, Ordering::Relaxed);
    }
}

fn new_serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Task {
    pub fn first(process: Arc<Process>, fs: FsState, identity: Identity) -> Arc<Self> {
        Self::new(process.pid, process, new_serial(), Arc::new(Mutex::new(fs)), Arc::new(identity))
    }

    fn new(
        tid: Pid,
        process: Arc<Process>,
        descriptor_table: u64,
        fs: Arc<Mutex<FsState>>,
        identity: Arc<Identity>,
    ) -> Arc<Self> {
        Arc::new(Self {
            tid,
            process,
            descriptor_table,
            fs,
            identity: Mutex::new(identity),
            call: Mutex::default(),
            alive: RwLock::new(true),
            named_by: Mutex::default(),
            descriptor_folder: OnceLock::new(),
            pidfd: OnceLock::new(),
            locals: Locals::default(),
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
        }
        let fs = match flags & libc::CLONE_FS {
            0 => Arc::new(Mutex::new(self.fs().clone())),
            _ => self.fs.clone(),
        };
        let table =
            if flags & libc::CLONE_FILES == 0 { new_serial() } else { self.descriptor_table };
        Self::new(tid, process, table, fs, self.identity())
    }

    /// This thread after its exec, which gave it its process's id.
    pub fn as_leader(&self) -> Arc<Self> {
        Self::new(
            self.process.pid,
            self.process.clone(),
            new_serial(),
            self.fs.clone(),
            self.identity(),
        )
    }

    pub fn is_leader(&self) -> bool {
        self.tid == self.process.pid
    }

    pub fn fs(&self) -> MutexGuard<'_, FsState> {
        self.fs.lock()
    }

    /// Equal for live tasks that share their [`FsState`].
    pub fn fs_group(&self) -> u64 {
        Arc::as_ptr(&self.fs).addr() as u64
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
        caller.change_call(|state| state.set_naming_task(true));
        let mut callers = self.named_by.lock();
        callers.retain(|known| known.strong_count() > 0 && known.as_ptr() != Arc::as_ptr(caller));
        callers.push(Arc::downgrade(caller));
        Some(alive)
    }

    /// The tasks that were given to [`Self::keep_id_for`].
    pub fn take_callers(&self) -> Vec<Arc<Self>> {
        std::mem::take(&mut *self.named_by.lock()).iter().filter_map(Weak::upgrade).collect()
    }

    /// Changes the call's state, and drops what that displaces outside the lock.
    pub(super) fn change_call(&self, change: impl FnOnce(&mut CallState) -> Displaced) {
        let displaced = change(&mut self.call.lock().state);
        drop(displaced);
    }

    /// Notes that a call has arrived. Returns whether the task's descriptors are stale.
    pub fn begin_call(&self, syscall: Syscall) -> bool {
        let mut call = self.call.lock();
        let displaced = (!call.state.is_injected()).then(|| {
            call.is_woken = false;
            call.state.begin(syscall)
        });
        let is_stale = call.is_stale;
        drop(call);
        drop(displaced);
        is_stale
    }

    /// Whether it is running a call of the sentry's choosing.
    pub fn is_injected(&self) -> bool {
        self.call.lock().state.is_injected()
    }

    /// The number of its last call, if a signal may end that with EINTR.
    pub fn interruptible_call(&self) -> Option<i32> {
        self.call.lock().state.interruptible()
    }

    /// Keeps `state` for when `call` arrives anew, after parking or an injection.
    ///
    /// It is dropped if a signal handler runs, the task makes another call, or it ends.
    pub fn keep_progress(&self, call: Syscall, state: impl Any + Send) {
        self.change_call(|now| now.keep_progress(Progress(call, Box::new(state))));
    }

    /// What an earlier arrival of the current call kept.
    pub fn take_progress<T: Any>(&self) -> Option<T> {
        let Progress(_, state) =
            self.call.lock().state.take_progress_if(|kept| kept.1.is::<T>())?;
        state.downcast().ok().map(|state| *state)
    }

    pub fn has_progress(&self) -> bool {
        self.call.lock().state.has_progress()
    }

    pub fn drop_progress(&self) {
        let progress = self.call.lock().state.take_progress_if(|_| true);
        drop(progress);
    }

    /// Holds `slot` until the task's fork has ended, one way or the other.
    pub fn begin_fork(&self, slot: impl Send + 'static) {
        self.change_call(|state| state.set_forking(Some(Box::new(slot))));
    }

    /// Whether it may have made a task that is not listed yet.
    pub fn is_forking(&self) -> bool {
        self.call.lock().state.is_forking()
    }

    pub fn end_fork(&self) {
        self.change_call(|state| state.set_forking(None));
    }

    /// Drops all that the call of a task that is gone still holds.
    pub fn abandon_call(&self) {
        self.change_call(std::mem::take);
    }

    /// Whether it must make a served call before it runs on.
    pub fn set_stale(&self, is_stale: bool) {
        self.call.lock().is_stale = is_stale;
    }

    pub fn is_stale(&self) -> bool {
        self.call.lock().is_stale
    }

    /// Has a stale task run `call` once it has the answer to that served call.
    pub fn set_refresh_call(&self, call: InjectedCall<Self>) {
        self.call.lock().refresh_call = Some(call);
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
