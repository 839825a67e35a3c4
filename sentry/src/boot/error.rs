//! Why a sandbox could not start, each with its way out.

use nix::errno::Errno;

use crate::host::{FirstChildError, read_host_file};

#[derive(Debug, thiserror::Error)]
pub enum BootError {
    #[error(transparent)]
    Store(#[from] vfs::StoreError),
    #[error("cannot confine the sentry with Landlock: {0}")]
    Landlock(#[from] landlock::RulesetError),
    #[error("cannot compile the syscall filter: {0}")]
    Filter(#[from] seccompiler::BackendError),
    #[error("cannot put the sentry under its own syscall filter: {0}")]
    OwnFilter(#[from] seccompiler::Error),
    #[error("{}", explain(.0))]
    FirstChild(FirstChildError),
    #[error(
        "cannot make an executable memory file ({0}). usrun starts every program from one: \
         the sysctl vm.memfd_noexec must be 0 or 1"
    )]
    Stub(Errno),
    #[error(
        "this kernel's seccomp listener cannot give a process a descriptor ({0}). usrun needs \
         Linux 5.10 or later"
    )]
    Listener(Errno),
    #[error("cannot {0}: {1}")]
    Host(&'static str, Errno),
}

fn explain(error: &FirstChildError) -> String {
    match error {
        FirstChildError::Fork(errno) => format!("cannot start a process: {errno}"),
        FirstChildError::Confine(errno) => format!("cannot drop the guest's privileges: {errno}"),
        FirstChildError::Trace(errno) => match strict_yama_scope() {
            Some(scope) => format!(
                "the sysctl kernel.yama.ptrace_scope is {scope}, which forbids the ptrace that usrun \
                 follows the guest's processes with. Set it to 1; from 3, that takes a reboot"
            ),
            None => format!(
                "this host forbids ptrace ({errno}), which usrun needs to follow the guest's \
                 processes. Allow it in the container's seccomp, AppArmor or SELinux profile. \
                 usrun also cannot run under strace -f, a debugger or usrun"
            ),
        },
        FirstChildError::Memory(errno) => format!(
            "this host forbids reading and writing a child's memory ({errno}), which usrun needs \
             to serve its calls. Allow process_vm_readv and process_vm_writev in the container's \
             seccomp profile"
        ),
        FirstChildError::Filter(Errno::EBUSY) => "another seccomp listener already supervises \
            this process, and Linux allows only one. Run usrun outside that sandbox or container. \
            WSL2 has one in mirrored mode: set networkingMode=NAT in .wslconfig"
            .into(),
        FirstChildError::Filter(Errno::EMFILE) => {
            "too few descriptors are allowed to start a sandbox; raise `ulimit -n`".into()
        }
        FirstChildError::Filter(errno) => format!(
            "this kernel refused usrun's seccomp listener ({errno}). usrun needs Linux 5.10 or \
             later, built with seccomp filters, and a container that allows the seccomp call"
        ),
    }
}

fn strict_yama_scope() -> Option<char> {
    let scope = read_host_file("/proc/sys/kernel/yama/ptrace_scope").ok()?;
    scope.first().map(|&digit| char::from(digit)).filter(|&digit| digit > '1')
}

pub fn cannot(what: &'static str) -> impl Fn(Errno) -> BootError {
    move |errno| BootError::Host(what, errno)
}
