//! The entries of a process's or thread's folder.

use nix::Result;
use nix::errno::Errno;
use nix::unistd::Pid;
use vfs::{Caller, Dentry, Node};

use super::descriptors::Descriptors;
use super::task_folder::{Sources, TaskFolder};
use super::{contents, mounts, net};
use crate::fd::{Body, Folder, Synthetic, number_named};
use crate::protocol::TaskFile;
use crate::task::{PendingCall, Target, Task};

enum Content {
    /// The host's own file, which names no host path or user.
    Real,
    /// Likewise, and its owner may write to it.
    Writable(TaskFile),
    Text(fn(&TaskFolder, &Caller) -> Result<Vec<u8>>),
    Link(fn(&TaskFolder, &Task) -> Option<Dentry>),
    Folder(fn(TaskFolder, Vec<u8>) -> Synthetic),
}

const PUBLIC: bool = false;
const PRIVATE: bool = true;

#[rustfmt::skip]
const ENTRIES: &[(&str, bool, Content)] = &[
    ("auxv", PRIVATE, Content::Text(|folder, _| contents::auxv(folder))),
    ("cgroup", PUBLIC, Content::Real),
    ("cmdline", PUBLIC, Content::Real),
    ("comm", PUBLIC, Content::Writable(TaskFile::Name)),
    ("coredump_filter", PUBLIC, Content::Real),
    ("cpuset", PUBLIC, Content::Real),
    ("cwd", PRIVATE, Content::Link(|_, task| Some(task.fs().cwd.clone().into()))),
    ("environ", PRIVATE, Content::Real),
    ("exe", PRIVATE, Content::Link(|_, task| Some(task.process.image().program.as_ref()?.0.clone()))),
    ("fd", PRIVATE, Content::Folder(|folder, path| Synthetic::folder(path, Descriptors::links(folder)))),
    ("fdinfo", PRIVATE, Content::Folder(|folder, path| Synthetic::folder(path, Descriptors::info(folder)))),
    ("gid_map", PUBLIC, Content::Text(contents::identity_map)),
    ("io", PRIVATE, Content::Real),
    ("limits", PUBLIC, Content::Text(|folder, _| contents::limits(folder))),
    ("maps", PRIVATE, Content::Text(|folder, _| contents::maps(folder, "maps"))),
    ("mountinfo", PUBLIC, Content::Text(|folder, caller| Ok(mounts::mountinfo(folder.sources.vfs, caller)))),
    ("mounts", PUBLIC, Content::Text(|_, _| Ok(mounts::mounts()))),
    ("net", PUBLIC, Content::Folder(|folder, path| Synthetic::folder(path, net::Net(folder.sources.network)))),
    ("oom_adj", PUBLIC, Content::Real),
    ("oom_score", PUBLIC, Content::Real),
    ("oom_score_adj", PUBLIC, Content::Writable(TaskFile::OomScore)),
    ("personality", PRIVATE, Content::Real),
    ("root", PRIVATE, Content::Link(|folder, _| Some(folder.sources.vfs.root().into()))),
    ("schedstat", PUBLIC, Content::Real),
    ("smaps", PRIVATE, Content::Text(|folder, _| contents::maps(folder, "smaps"))),
    ("smaps_rollup", PRIVATE, Content::Real),
    ("stat", PUBLIC, Content::Real),
    ("statm", PUBLIC, Content::Real),
    ("status", PUBLIC, Content::Text(|folder, _| contents::status(folder))),
    ("task", PUBLIC, Content::Folder(threads)),
    ("uid_map", PUBLIC, Content::Text(contents::identity_map)),
    ("wchan", PUBLIC, Content::Real),
];

pub fn folder(
    sources: &'static Sources,
    target: Target,
    as_thread: bool,
    path: Vec<u8>,
) -> Synthetic {
    let folder = TaskFolder { sources, target, as_thread };
    folder.own(Synthetic::folder(path, folder.clone()))
}

impl Folder for TaskFolder {
    fn names(&self, _: &Caller) -> Result<Vec<Vec<u8>>> {
        Ok(ENTRIES.iter().map(|(name, ..)| Vec::from(*name)).collect())
    }

    fn child(&self, _: &Caller, name: &[u8], path: Vec<u8>) -> Result<Node> {
        let entry = ENTRIES.iter().find(|entry| entry.0.as_bytes() == name);
        let (name, private, content) =
            entry.filter(|_| !self.as_thread || name != b"task").ok_or(Errno::ENOENT)?;
        let folder = self.clone();
        let synthetic = match content {
            Content::Real if *name == "stat" && folder.is_init() => {
                Synthetic::text(path, move |_| contents::stat_without_parent(&folder))
            }
            &Content::Writable(file) => {
                let open = move |call: &PendingCall, flags| folder.open_writable(call, file, flags);
                Synthetic::generated(path, 0o644, Body::File(Box::new(open)))
            }
            Content::Real => Synthetic::read_only(path, move |_| folder.open(name)),
            Content::Text(make) => Synthetic::text(path, move |call| make(&folder, &call.caller())),
            Content::Folder(make) => make(folder, path),
            Content::Link(target) => {
                let target = move |caller: &Caller| {
                    target(&folder, folder.task_for(caller)?).ok_or(Errno::ENOENT)
                };
                let link = Synthetic::generated(
                    path,
                    0o777,
                    Body::MagicLink(self.sources.vfs, Box::new(target)),
                );
                return Ok(self.own(link).into_node());
            }
        };
        Ok(self.own(if *private { synthetic.private() } else { synthetic }).into_node())
    }
}

struct Threads(TaskFolder);

fn threads(folder: TaskFolder, path: Vec<u8>) -> Synthetic {
    // Programs count their threads by this folder's links.
    let count =
        folder.task().map_or(1, |task| folder.sources.tasks.threads_of(task.process.pid).len());
    let mut node = Synthetic::folder(path, Threads(folder));
    node.stat.nlink += count as u64;
    node
}

impl Folder for Threads {
    fn names(&self, _: &Caller) -> Result<Vec<Vec<u8>>> {
        let mut ids = match self.0.task() {
            Ok(task) => self
                .0
                .sources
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
        let TaskFolder { sources, target, .. } = &self.0;
        let thread = number_named(name).and_then(|id| sources.tasks.find(Pid::from_raw(id)).ok());
        let thread = thread.filter(|thread| process_of(thread) == process_of(target));
        Ok(folder(sources, thread.ok_or(Errno::ENOENT)?, true, path).into_node())
    }
}
