//! `locked-down [OPTION...] -- CMD...` runs CMD as a default container without root would.
//!
//! CMD gets uid and gid 65534 if root started it, no_new_privs, and a filter that refuses the
//! calls of interest to a sandbox among those that Docker's default profile refuses. The options
//! take more away: `--no-landlock`, `--no-ptrace`, `--no-process-vm`, `--no-killable-wait` and
//! `--no-notify` (seccomp as before Linux 5.19 and 5.0), and `--listener` (one exists already).

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::error::Error;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::errno::Errno;
use nix::unistd::{Gid, Uid, geteuid, setgroups, setresgid, setresuid};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;
type Rules = BTreeMap<i64, Vec<SeccompRule>>;

const NOBODY: u32 = 65534;

#[rustfmt::skip]
const REFUSED: &[i64] = {
    use libc::*;
    &[
        SYS_unshare, SYS_setns, SYS_mount, SYS_umount2, SYS_pivot_root, SYS_chroot, SYS_open_tree,
        SYS_move_mount, SYS_fsopen, SYS_fsconfig, SYS_fsmount, SYS_fspick, SYS_mount_setattr,
        SYS_pidfd_getfd, SYS_kcmp, SYS_process_madvise, SYS_bpf, SYS_perf_event_open,
        SYS_userfaultfd, SYS_io_uring_setup, SYS_io_uring_enter, SYS_io_uring_register,
        SYS_add_key, SYS_request_key, SYS_keyctl, SYS_open_by_handle_at, SYS_fanotify_init,
    ]
};

#[rustfmt::skip]
const NAMESPACES: &[i32] = {
    use libc::*;
    &[CLONE_NEWNS, CLONE_NEWCGROUP, CLONE_NEWUTS, CLONE_NEWIPC, CLONE_NEWUSER, CLONE_NEWPID, CLONE_NEWNET]
};

fn main() -> Result<()> {
    let mut args = std::env::args_os().skip(1);
    let (mut refused, mut missing) = (always(REFUSED), always(&[libc::SYS_clone3]));
    let mut invalid = Rules::new();
    let namespaces = NAMESPACES.iter().map(|flag| with_flag(0, flag.cast_unsigned().into()));
    refused.insert(libc::SYS_clone, namespaces.collect::<Result<_>>()?);
    nix::sys::prctl::set_no_new_privs()?;
    for option in args.by_ref().take_while(|arg| arg != "--") {
        match option.to_str() {
            Some("--no-landlock") => missing.extend(always(&[
                libc::SYS_landlock_create_ruleset,
                libc::SYS_landlock_add_rule,
                libc::SYS_landlock_restrict_self,
            ])),
            Some("--no-ptrace") => refused.extend(always(&[libc::SYS_ptrace])),
            Some("--no-process-vm") => {
                refused.extend(always(&[libc::SYS_process_vm_readv, libc::SYS_process_vm_writev]));
            }
            Some("--no-notify") => {
                let flag = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
                invalid.insert(libc::SYS_seccomp, vec![with_flag(1, flag)?]);
            }
            Some("--no-killable-wait") => {
                let flag = libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
                invalid.insert(libc::SYS_seccomp, vec![with_flag(1, flag)?]);
            }
            Some("--listener") => install_listener()?,
            _ => return Err(format!("unknown option {option:?}").into()),
        }
    }
    if geteuid().is_root() {
        let (uid, gid) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
        setgroups(&[])?;
        setresgid(gid, gid, gid)?;
        setresuid(uid, uid, uid)?;
    }
    install(refused, libc::EPERM)?;
    install(missing, libc::ENOSYS)?;
    if !invalid.is_empty() {
        install(invalid, libc::EINVAL)?;
    }
    let program = args.next().ok_or("usage: locked-down [OPTION...] -- CMD...")?;
    Err(Command::new(program).args(args).exec().into())
}

fn always(calls: &[i64]) -> Rules {
    calls.iter().map(|call| (*call, Vec::new())).collect()
}

fn with_flag(argument: u8, flag: u64) -> Result<SeccompRule> {
    let is_set = SeccompCmpOp::MaskedEq(flag);
    Ok(SeccompRule::new(vec![SeccompCondition::new(
        argument,
        SeccompCmpArgLen::Dword,
        is_set,
        flag,
    )?])?)
}

fn install(rules: Rules, errno: i32) -> Result<()> {
    let fail = SeccompAction::Errno(errno.try_into()?);
    let arch = std::env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, fail, arch)?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}

/// Installs a filter that allows everything, and leaves its listener open across exec.
fn install_listener() -> Result<()> {
    let code = (libc::BPF_RET | libc::BPF_K).try_into()?;
    let mut allow = libc::sock_filter { code, jt: 0, jf: 0, k: libc::SECCOMP_RET_ALLOW };
    let program = libc::sock_fprog { len: 1, filter: &raw mut allow };
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: the kernel reads `program` and the one instruction that it points to.
    let listener = unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) };
    // SAFETY: F_SETFD takes no pointer.
    Errno::result(unsafe { libc::fcntl(Errno::result(listener)?.try_into()?, libc::F_SETFD, 0) })?;
    Ok(())
}
