//! The table of the sandbox's tasks, which says what an id that the guest names stands for.

use std::sync::Arc;

use nix::Result;
use nix::errno::Errno;
use nix::unistd::Pid;
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;

use super::inspect::TaskStat;
use super::thread::Task;

#[derive(Default)]
pub struct Tasks {
    live: RwLock<FxHashMap<Pid, Arc<Task>>>,
    /// Ended processes that may still be zombies, with their real uids.
    exited: Mutex<FxHashMap<Pid, u32>>,
}

/// What an id that the guest names stands for.
#[derive(Clone)]
pub enum Target {
    Live(Arc<Task>),
    /// Ended, and not yet waited for by its parent in the sandbox.
    Zombie(Pid),
}

impl Target {
    pub fn id(&self) -> Pid {
        match self {
            Self::Live(task) => task.tid,
            Self::Zombie(pid) => *pid,
        }
    }

    pub fn live(&self) -> Result<&Arc<Task>> {
        match self {
            Self::Live(task) => Ok(task),
            Self::Zombie(_) => Err(Errno::ESRCH),
        }
    }
}

impl Tasks {
    pub fn get(&self, tid: Pid) -> Option<Arc<Task>> {
        self.live.read().get(&tid).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Task>> {
        self.live.read().values().cloned().collect()
    }

    /// The first task of each process.
    pub fn leaders(&self) -> Vec<Arc<Task>> {
        self.live.read().values().filter(|task| task.is_leader()).cloned().collect()
    }

    pub fn threads_of(&self, pid: Pid) -> Vec<Arc<Task>> {
        self.live.read().values().filter(|task| task.process.pid == pid).cloned().collect()
    }

    /// The sandbox's task or zombie with this id. Any other, the host's included, is ESRCH.
    pub fn find(&self, id: Pid) -> Result<Target> {
        match self.get(id) {
            Some(task) => Ok(Target::Live(task)),
            None if self.is_zombie(id) => Ok(Target::Zombie(id)),
            None => Err(Errno::ESRCH),
        }
    }

    /// The real uid of a task, also for a while after it has ended.
    pub fn user_of(&self, id: Pid) -> Option<u32> {
        let live = self.get(id).map(|task| task.identity().user.real);
        live.or_else(|| self.exited.lock().get(&id).copied())
    }

    /// Makes a host call that names `target`, and returns its result only if the id was not reused.
    ///
    /// A zombie's id is checked afterwards, so on one `act` must only read.
    pub fn inspect<T>(&self, target: &Target, act: impl FnOnce(Pid) -> Result<T>) -> Result<T> {
        match target {
            Target::Live(task) => task.while_alive(act),
            Target::Zombie(pid) => act(*pid)
                .and_then(|value| self.is_zombie(*pid).then_some(value).ok_or(Errno::ESRCH)),
        }
    }

    /// Forgets the ended processes that have been waited for, and returns the others.
    pub fn forget_reaped(&self) -> Vec<Pid> {
        let exited: Vec<_> = self.exited.lock().keys().copied().collect();
        let (zombies, gone): (Vec<_>, Vec<_>) =
            exited.into_iter().partition(|&pid| self.is_zombie(pid));
        gone.iter().for_each(|pid| _ = self.exited.lock().remove(pid));
        zombies
    }

    /// Every process, zombies included.
    pub fn processes(&self) -> Vec<Target> {
        let zombies = self.forget_reaped();
        let live = self.leaders().into_iter().map(Target::Live);
        let mut all: Vec<_> = live.chain(zombies.into_iter().map(Target::Zombie)).collect();
        all.sort_unstable_by_key(Target::id);
        all.dedup_by_key(|target| target.id());
        all
    }

    /// A bound on the number of tasks and zombies, which [`Self::processes`] brings down.
    pub fn at_most(&self) -> usize {
        let live = self.live.read().len();
        live + self.exited.lock().len()
    }

    /// The processes of a process group.
    pub fn group(&self, group: Pid) -> Vec<Target> {
        let group_of = |target: &Target| self.inspect(target, |id| nix::unistd::getpgid(Some(id)));
        self.processes().into_iter().filter(|target| group_of(target) == Ok(group)).collect()
    }

    fn is_zombie(&self, pid: Pid) -> bool {
        let ours = |stat: TaskStat| stat.state() == b'Z' && self.get(stat.parent()).is_some();
        pid.as_raw() > 0 && TaskStat::read(pid).is_ok_and(ours)
    }

    pub fn insert(&self, task: Arc<Task>) {
        self.live.write().insert(task.tid, task);
    }

    /// Forgets a task, once no host call that names it is under way.
    pub fn remove(&self, task: &Task) {
        if task.is_leader() {
            self.exited.lock().insert(task.tid, task.identity().user.real);
        }
        self.live.write().remove(&task.tid);
        task.mark_dead();
    }
}
