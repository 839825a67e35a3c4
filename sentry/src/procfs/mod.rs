//! `/proc` and `/sys`: the sandbox's processes alone, with the guest's paths and users, and the
//! facts about the host that programs size themselves by.
//! The guest can write only a task's name and its out-of-memory score.

mod contents;
mod descriptors;
mod host_tree;
mod mounts;
mod net;
mod process;
mod task_folder;

use nix::Result;
use nix::errno::Errno;
use nix::unistd::Pid;
use vfs::{Caller, Node};

pub use task_folder::Sources;

use self::host_tree::HostTree;
use crate::fd::{Body, Folder, Synthetic, number_named};

/// What is shown of the host's `/proc`, each with all that is below it.
#[rustfmt::skip]
const PROC: &[&str] = &[
    "cgroups", "cpuinfo", "devices", "diskstats", "filesystems", "loadavg", "meminfo", "pressure",
    "stat", "swaps", "uptime", "version", "vmstat", "tty/drivers",
    "sys/crypto", "sys/vm",
    "sys/fs/epoll", "sys/fs/file-max", "sys/fs/inotify", "sys/fs/nr_open", "sys/fs/pipe-max-size",
    "sys/fs/protected_hardlinks", "sys/fs/protected_symlinks",
    "sys/kernel/arch", "sys/kernel/cap_last_cap", "sys/kernel/domainname", "sys/kernel/hostname",
    "sys/kernel/ngroups_max", "sys/kernel/osrelease", "sys/kernel/ostype", "sys/kernel/overflowgid",
    "sys/kernel/overflowuid", "sys/kernel/pid_max", "sys/kernel/random", "sys/kernel/threads-max",
    "sys/kernel/version", "sys/net",
];
const SYS: &[&str] =
    &["class", "devices/system/cpu", "devices/system/node", "fs/cgroup", "kernel/mm"];
const OWN_NAMES: [&str; 4] = ["self", "thread-self", "mounts", "net"];

pub fn mount(sources: &'static Sources) -> Result<()> {
    let host = HostTree::root(sources.network, "/proc", PROC);
    sources.vfs.mount(b"/proc", Synthetic::folder("/proc", Root { sources, host }).into_node())?;
    sources.vfs.mount(
        b"/sys",
        Synthetic::folder("/sys", HostTree::root(sources.network, "/sys", SYS)).into_node(),
    )
}

struct Root {
    sources: &'static Sources,
    host: HostTree,
}

impl Folder for Root {
    fn names(&self, caller: &Caller) -> Result<Vec<Vec<u8>>> {
        let processes =
            self.sources.tasks.processes().into_iter().map(|target| target.id().to_string().into());
        Ok(self
            .host
            .names(caller)?
            .into_iter()
            .chain(OWN_NAMES.map(Vec::from))
            .chain(processes)
            .collect())
    }

    fn child(&self, caller: &Caller, name: &[u8], path: Vec<u8>) -> Result<Node> {
        let link = |path, text: fn(&Caller) -> String| {
            Synthetic::generated(
                path,
                0o777,
                Body::Link(Box::new(move |caller| Ok(text(caller).into()))),
            )
        };
        let synthetic = match (name, number_named(name)) {
            (_, Some(id)) => {
                let target =
                    self.sources.tasks.find(Pid::from_raw(id)).map_err(|_| Errno::ENOENT)?;
                process::folder(self.sources, target, false, path)
            }
            (b"self", _) => link(path, |caller| caller.pid.to_string()),
            (b"thread-self", _) => {
                link(path, |caller| format!("{}/task/{}", caller.pid, caller.tid))
            }
            (b"mounts", _) => Synthetic::link(path, "self/mounts"),
            (b"net", _) => Synthetic::link(path, "self/net"),
            _ => return self.host.child(caller, name, path),
        };
        Ok(synthetic.into_node())
    }
}
