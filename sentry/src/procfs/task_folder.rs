//! Whose folder of `/proc` something is in, and what its files are made from.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use netstack::Network;
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use vfs::{Caller, Vfs};

use crate::fd::{Files, Synthetic};
use crate::host::{open_host_file, read_host_file};
use crate::task::{Target, Task, Tasks};

/// All that `/proc` reads of the sandbox.
pub struct Sources {
    pub vfs: &'static Vfs,
    pub tasks: &'static Tasks,
    pub files: &'static Files,
    pub network: &'static Network,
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

    pub fn open(&self, name: &str) -> Result<OwnedFd> {
        self.on_host(name, |path| open_host_file(path, OFlag::O_RDONLY))
    }
}
