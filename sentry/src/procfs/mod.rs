//! `/proc` and `/sys`: the sandbox's processes alone, with the guest's paths and users, and the
//! facts about the host that programs size themselves by. All of it is read-only.

mod contents;
mod descriptors;
mod host_tree;
mod mounts;
mod net;
mod process;

use nix::Result;
use nix::errno::Errno;
use nix::unistd::Pid;
use vfs::{Caller, Node};

pub use contents::{Mapping, mappings};

use self::host_tree::HostTree;
use crate::files::{Body, Folder, Special};
use crate::sandbox::Sandbox;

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
    "sys/kernel/version", "sys/net/core/somaxconn",
];
const SYS: &[&str] = &["devices/system/cpu", "devices/system/node", "fs/cgroup", "kernel/mm"];
const OWN_NAMES: [&str; 4] = ["self", "thread-self", "mounts", "net"];

pub fn mount(sandbox: &'static Sandbox) -> Result<()> {
    let host = HostTree::root("/proc", PROC);
    sandbox.vfs.mount(b"/proc", Special::folder("/proc", Root { sandbox, host }).into_node())?;
    sandbox.vfs.mount(b"/sys", Special::folder("/sys", HostTree::root("/sys", SYS)).into_node())
}

/// The number that a name in `/proc` stands for: digits without a leading zero.
pub fn number_named(name: &[u8]) -> Option<i32> {
    let plain = name.iter().all(u8::is_ascii_digit) && (name == b"0" || !name.starts_with(b"0"));
    str::from_utf8(name).ok().filter(|_| plain)?.parse().ok()
}

struct Root {
    sandbox: &'static Sandbox,
    host: HostTree,
}

impl Folder for Root {
    fn names(&self, caller: &Caller) -> Result<Vec<Vec<u8>>> {
        let processes =
            self.sandbox.tasks.processes().into_iter().map(|target| target.id().to_string().into());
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
            Special::made_up(
                path,
                0o777,
                Body::Link(Box::new(move |caller| Ok(text(caller).into()))),
            )
        };
        let special = match (name, number_named(name)) {
            (_, Some(id)) => {
                let target =
                    self.sandbox.tasks.find(Pid::from_raw(id)).map_err(|_| Errno::ENOENT)?;
                process::folder(self.sandbox, target, false, path)
            }
            (b"self", _) => link(path, |caller| caller.pid.to_string()),
            (b"thread-self", _) => {
                link(path, |caller| format!("{}/task/{}", caller.pid, caller.tid))
            }
            (b"mounts", _) => Special::link(path, "self/mounts"),
            (b"net", _) => Special::link(path, "self/net"),
            _ => return self.host.child(caller, name, path),
        };
        Ok(special.into_node())
    }
}
