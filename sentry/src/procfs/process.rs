//! The folder of one process or thread.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::unistd::Pid;
use vfs::{Caller, Node};

use super::descriptors::Descriptors;
use super::{contents, mounts, net, number_named};
use crate::files::{Body, Folder, Special, open_host_file, read_host_file};
use crate::sandbox::Sandbox;
use crate::tasks::{Target, Task};

/// Whose folder it is.
#[derive(Clone)]
pub struct Subject {
    pub sandbox: &'static Sandbox,
    pub target: Target,
    /// Under `task/`, where figures are the thread's and not the whole process's.
    as_thread: bool,
}

enum Source {
    /// The host's own file, which names no host path or user.
    Real,
    Text(fn(&Subject, &Caller) -> Result<Vec<u8>>),
    Link(fn(&Subject, &Task) -> Option<Node>),
    Folder(fn(Subject, Vec<u8>) -> Special),
}

const PUBLIC: bool = false;
const PRIVATE: bool = true;

#[rustfmt::skip]
const ENTRIES: &[(&str, bool, Source)] = &[
    ("auxv", PRIVATE, Source::Text(|subject, _| contents::auxv(subject))),
    ("cgroup", PUBLIC, Source::Real),
    ("cmdline", PUBLIC, Source::Real),
    ("comm", PUBLIC, Source::Real),
    ("coredump_filter", PUBLIC, Source::Real),
    ("cpuset", PUBLIC, Source::Real),
    ("cwd", PRIVATE, Source::Link(|_, task| Some(task.fs().cwd.clone()))),
    ("environ", PRIVATE, Source::Real),
    ("exe", PRIVATE, Source::Link(|_, task| Some(task.process.image().program.as_ref()?.0.clone()))),
    ("fd", PRIVATE, Source::Folder(|subject, path| Special::folder(path, Descriptors::links(subject)))),
    ("fdinfo", PRIVATE, Source::Folder(|subject, path| Special::folder(path, Descriptors::info(subject)))),
    ("gid_map", PUBLIC, Source::Text(contents::identity_map)),
    ("io", PRIVATE, Source::Real),
    ("limits", PUBLIC, Source::Real),
    ("maps", PRIVATE, Source::Text(|subject, _| contents::maps(subject, "maps"))),
    ("mountinfo", PUBLIC, Source::Text(|subject, caller| Ok(mounts::mountinfo(subject.sandbox, caller)))),
    ("mounts", PUBLIC, Source::Text(|_, _| Ok(mounts::mounts()))),
    ("net", PUBLIC, Source::Folder(|subject, path| Special::folder(path, net::Net(subject.sandbox)))),
    ("oom_adj", PUBLIC, Source::Real),
    ("oom_score", PUBLIC, Source::Real),
    ("oom_score_adj", PUBLIC, Source::Real),
    ("personality", PRIVATE, Source::Real),
    ("root", PRIVATE, Source::Link(|subject, _| Some(subject.sandbox.vfs.root()))),
    ("schedstat", PUBLIC, Source::Real),
    ("smaps", PRIVATE, Source::Text(|subject, _| contents::maps(subject, "smaps"))),
    ("smaps_rollup", PRIVATE, Source::Real),
    ("stat", PUBLIC, Source::Real),
    ("statm", PUBLIC, Source::Real),
    ("status", PUBLIC, Source::Text(|subject, _| contents::status(subject))),
    ("task", PUBLIC, Source::Folder(threads)),
    ("uid_map", PUBLIC, Source::Text(contents::identity_map)),
    ("wchan", PUBLIC, Source::Real),
];

pub fn folder(
    sandbox: &'static Sandbox,
    target: Target,
    as_thread: bool,
    path: Vec<u8>,
) -> Special {
    let subject = Subject { sandbox, target, as_thread };
    subject.own(Special::folder(path, subject.clone()))
}

impl Subject {
    pub fn task(&self) -> Result<&Arc<Task>> {
        self.target.live().ok().filter(|task| task.is_alive()).ok_or(Errno::ENOENT)
    }

    /// A zombie's users are no longer known, and Linux gives its folder to root too.
    pub fn own(&self, special: Special) -> Special {
        let Ok(identity) = self.task().map(|task| task.identity()) else { return special };
        special.owned_by(identity.user.effective, identity.group.effective)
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
        let tasks = &self.sandbox.tasks;
        let result = tasks.inspect(&self.target, act).or_else(|errno| match errno {
            Errno::ESRCH => tasks.inspect(&Target::Zombie(self.target.id()), act),
            _ => Err(errno),
        });
        result.map_err(|errno| if errno == Errno::ESRCH { Errno::ENOENT } else { errno })
    }

    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        self.on_host(name, read_host_file)
    }

    fn open(&self, name: &str) -> Result<OwnedFd> {
        self.on_host(name, |path| open_host_file(path, OFlag::O_RDONLY))
    }
}

impl Folder for Subject {
    fn names(&self, _: &Caller) -> Result<Vec<Vec<u8>>> {
        Ok(ENTRIES.iter().map(|(name, ..)| Vec::from(*name)).collect())
    }

    fn child(&self, _: &Caller, name: &[u8], path: Vec<u8>) -> Result<Node> {
        let entry = ENTRIES.iter().find(|entry| entry.0.as_bytes() == name);
        let (name, private, source) =
            entry.filter(|_| !self.as_thread || name != b"task").ok_or(Errno::ENOENT)?;
        let subject = self.clone();
        let special = match source {
            Source::Real => Special::read_only(path, move |_| subject.open(name)),
            Source::Text(make) => Special::text(path, move |call| make(&subject, &call.caller())),
            Source::Folder(make) => make(subject, path),
            Source::Link(target) => {
                let target = move |caller: &Caller| {
                    target(&subject, subject.task_for(caller)?).ok_or(Errno::ENOENT)
                };
                let link =
                    Special::made_up(path, 0o777, Body::Jump(self.sandbox, Box::new(target)));
                return Ok(self.own(link).into_node());
            }
        };
        Ok(self.own(if *private { special.private() } else { special }).into_node())
    }
}

struct Threads(Subject);

fn threads(subject: Subject, path: Vec<u8>) -> Special {
    // Programs count their threads by this folder's links.
    let count =
        subject.task().map_or(1, |task| subject.sandbox.tasks.threads_of(task.process.pid).len());
    let mut folder = Special::folder(path, Threads(subject));
    folder.stat.nlink += count as u64;
    folder
}

impl Folder for Threads {
    fn names(&self, _: &Caller) -> Result<Vec<Vec<u8>>> {
        let mut ids = match self.0.task() {
            Ok(task) => self
                .0
                .sandbox
                .tasks
                .threads_of(task.process.pid)
                .iter()
                .map(|task| task.tid)
                .collect(),
            Err(_) => vec![self.0.target.id()],
        };
        ids.sort_unstable();
        Ok(ids.iter().map(|id| id.to_string().into()).collect())
    }

    fn child(&self, _: &Caller, name: &[u8], path: Vec<u8>) -> Result<Node> {
        let process_of =
            |target: &Target| target.live().map_or(target.id(), |task| task.process.pid);
        let Subject { sandbox, target, .. } = &self.0;
        let thread = number_named(name).and_then(|id| sandbox.tasks.find(Pid::from_raw(id)).ok());
        let thread = thread.filter(|thread| process_of(thread) == process_of(target));
        Ok(folder(sandbox, thread.ok_or(Errno::ENOENT)?, true, path).into_node())
    }
}
