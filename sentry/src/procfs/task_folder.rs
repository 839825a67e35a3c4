//! Whose folder of `/proc` something is in, and what its files are made from.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use netstack::Network;
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use vfs::{Caller, Vfs};

use crate::fd::{Files, Synthetic};
use crate::host::{open_host_file, read_host_file, rights};
use crate::protocol::{Broker, TaskFile, Wanted};
use crate::task::{PendingCall, Role, Target, Task, Tasks};

/// All that `/proc` reads of the sandbox.
pub struct Sources {
    pub vfs: &'static Vfs,
    pub tasks: &'static Tasks,
    pub files: &'static Files,
    pub network: &'static Network,
    pub broker: &'static Broker,
    /// How the host's `maps` names the stub, which the guest's leaves nameless.
    pub stub_mapping: &'static [u8],
}

/// The folder of one process or thread.
#[derive(Clone)]
pub struct TaskFolder {
    pub sources: &'static Sources,
    pub target: Target,
    /// Under `task/`, where figures are the thread's and not the whole process's.
    pub as_thread: bool,
}

impl TaskFolder {
    pub fn task(&self) -> Result<&Arc<Task>> {
        self.target.live().ok().filter(|task| task.is_alive()).ok_or(Errno::ENOENT)
    }

    pub fn is_init(&self) -> bool {
        self.target.live().is_ok_and(|task| task.process.role == Role::Init)
    }

    /// A zombie's users are no longer known, and Linux gives its folder to root too.
    pub fn own(&self, synthetic: Synthetic) -> Synthetic {
        let Ok(identity) = self.task().map(|task| task.identity()) else { return synthetic };
        synthetic.owned_by(identity.user.effective, identity.group.effective)
    }

    /// Only its own user may follow a process's links.
    pub fn task_for(&self, caller: &Caller) -> Result<&Arc<Task>> {
        let (task, uid) = (self.task()?, caller.credentials.uid);
        let own = task.process.pid.as_raw() == caller.pid || task.identity().user.effective == uid;
        if own || uid == 0 { Ok(task) } else { Err(Errno::EACCES) }
    }

    fn on_host<T>(&self, name: &str, act: impl Fn(&str) -> Result<T>) -> Result<T> {
        let act = |id| match self.as_thread {
            true => act(&format!("/proc/{id}/task/{id}/{name}")),
            false => act(&format!("/proc/{id}/{name}")),
        };
        // It may have become a zombie since its folder was looked up.
        let tasks = self.sources.tasks;
        let result = tasks.inspect(&self.target, act).or_else(|errno| match errno {
            Errno::ESRCH => tasks.inspect(&Target::Zombie(self.target.id()), act),
            _ => Err(errno),
        });
        result.map_err(|errno| if errno == Errno::ESRCH { Errno::ENOENT } else { errno })
    }

    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        self.on_host(name, read_host_file)
    }

    /// The kernel decides what a write may do: only a process itself can name its threads, and
    /// none can be spared more than it was at the start.
    pub fn open_writable(
        &self,
        call: &PendingCall,
        file: TaskFile,
        flags: OFlag,
    ) -> Result<OwnedFd> {
        let (reads, writes) = rights(flags);
        if !writes {
            return self.open(file.name());
        }
        let task = self.task()?;
        if task.process.role.is_internal() {
            return Err(Errno::EACCES);
        }
        (call.worker.before_slow_work)();
        let wanted = Wanted::OfTask { tid: task.tid.as_raw(), file, also_read: reads };
        let opened = self.sources.broker.open(wanted).ok_or(Errno::EACCES);
        // While it lives, its id has been no other task's.
        self.task().and(opened)
    }

    pub fn open(&self, name: &str) -> Result<OwnedFd> {
        self.on_host(name, |path| open_host_file(path, OFlag::O_RDONLY))
    }
}
