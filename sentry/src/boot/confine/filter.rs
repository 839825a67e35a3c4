//! The sentry's own seccomp allowlist. It goes on once the first guest exists, before any call of
//! the guest's is served, and every thread inherits it.
//!
//! Nothing here makes a network socket, runs a program, starts a process, attaches to one, or
//! changes a file's mode or owner. Landlock keeps the calls that write inside the overlay.

use std::collections::BTreeMap;

use seccompiler::{BackendError, BpfProgram, SeccompAction, SeccompFilter, SeccompRule};
use syscalls::Sysno::{self, *};

use crate::arch::{self, SECCOMP_ARCH};
use crate::host::seccomp::LISTENER_REQUESTS;
use crate::table::compact::compact;
use crate::table::filter::masked_equal;

/// A call that is not listed never runs. A debug build also dies of it, so that tests notice.
const OTHERWISE: SeccompAction = match cfg!(debug_assertions) {
    true => SeccompAction::KillProcess,
    false => SeccompAction::Errno(libc::ENOSYS.cast_unsigned()),
};

/// Allowed with any arguments.
#[rustfmt::skip]
const CALLS: &[(&str, &[Sysno])] = &[
    ("Reading the host tree and /proc, within the Landlock domain", &[
        openat, openat2, arch::FSTATAT, fstat, statx, fstatfs, readlinkat, getdents64,
        fgetxattr, flistxattr,
    ]),
    ("Descriptors that it holds", &[read, pread64, write, pwrite64, lseek, close, copy_file_range]),
    ("Keeping the overlay's store", &[
        unlinkat, renameat, mknodat, ftruncate, utimensat, fsync, fdatasync, syncfs,
    ]),
    ("Nameless descriptors, for itself and for the guest", &[
        memfd_create, eventfd2, epoll_create1, timerfd_create, pidfd_open, inotify_init1, pipe2,
    ]),
    ("Watching files and sockets", &[
        inotify_add_watch, inotify_rm_watch, epoll_ctl, ppoll,
    ]),
    ("The control socket, the guest's socket pairs, and flows that the gateway connected", &[
        sendmsg, recvmsg, recvfrom, shutdown, getsockopt, setsockopt,
    ]),
    ("Following the guest, and reaching into it", &[
        waitid, rt_sigtimedwait, process_vm_readv, process_vm_writev, pidfd_getfd, kcmp, kill,
        rt_sigqueueinfo,
    ]),
    ("Calls that it makes on a guest's behalf", &[
        prlimit64, getpgid, getsid, getpriority, setpriority, ioprio_get, ioprio_set,
        sched_getaffinity, sched_setaffinity, sched_getscheduler, sched_setscheduler,
        sched_getparam, sched_setparam, sched_getattr, sched_setattr, sched_rr_get_interval,
        uname, sysinfo, clock_getres, geteuid, getegid, getgroups,
    ]),
    ("Its own memory", &[brk, munmap, mremap, madvise]),
    ("Its own threads and signals", &[
        futex, sched_yield, clock_gettime, clock_nanosleep, restart_syscall, getrandom, getpid,
        gettid, tgkill, set_robust_list, rseq, sigaltstack, rt_sigaction, rt_sigprocmask,
        rt_sigreturn, exit, exit_group,
    ]),
    ("Other spellings of the calls above", arch::SENTRY_SPELLINGS),
    ("Answered with ENOSYS by a second filter, so that libc makes threads with clone", &[clone3]),
];

/// One argument under a mask, and the values that it may have.
type Choice = (u8, u64, Vec<u64>);

/// Allowed if each of the choices holds.
#[rustfmt::skip]
fn limited_calls() -> [(&'static str, Sysno, Vec<Choice>); 9] {
    use libc::{
        AF_UNIX, CLONE_THREAD, F_ADD_SEALS, F_DUPFD_CLOEXEC, F_GETFD, F_GETFL, F_OFD_GETLK,
        F_OFD_SETLK, F_SETFD, F_SETFL, F_SETLEASE, FICLONE, FIONREAD, PR_SET_NAME, PROT_EXEC, PTRACE_CONT,
        PTRACE_GETEVENTMSG, PTRACE_GETSIGINFO, PTRACE_GETSIGMASK, PTRACE_INTERRUPT, PTRACE_LISTEN,
        PTRACE_PEEKTEXT, PTRACE_POKETEXT, PTRACE_SETSIGINFO, PTRACE_SETSIGMASK, PTRACE_SYSCALL, SOCK_SEQPACKET, SOCK_STREAM,
        TIOCGPTPEER, TIOCOUTQ,
    };
    let wide = |value: i32| u64::from(value.cast_unsigned());
    let masked = |argument, mask, values: &[i32]| (argument, wide(mask), values.iter().copied().map(wide).collect());
    let int = |argument, values: &[i32]| masked(argument, -1, values);
    let requests = [&LISTENER_REQUESTS[..], &[TIOCGPTPEER, FICLONE, FIONREAD, TIOCOUTQ]];
    let commands = [
        F_GETFD, F_SETFD, F_GETFL, F_SETFL, F_DUPFD_CLOEXEC, F_OFD_SETLK, F_OFD_GETLK, F_ADD_SEALS,
        F_SETLEASE, crate::abi::F_SETSIG,
    ];
    let steering = [
        PTRACE_CONT, PTRACE_SYSCALL, PTRACE_INTERRUPT, PTRACE_GETEVENTMSG, PTRACE_GETSIGMASK,
        PTRACE_SETSIGMASK, PTRACE_LISTEN, PTRACE_GETSIGINFO, PTRACE_SETSIGINFO, PTRACE_PEEKTEXT,
        PTRACE_POKETEXT,
    ];
    let steering = arch::REGISTER_REQUESTS.iter().chain(&steering).map(|&it| it.into()).collect();
    [
        ("The listener, terminals, reflinks and queue lengths", ioctl,
            vec![(1, wide(-1), requests.concat())]),
        ("Flags, copies and tags of descriptors, and asking whether a file is open", fcntl, vec![int(1, &commands)]),
        ("Steering tasks that it already traces, and patching their code", ptrace,
            vec![(0, wide(-1), steering)]),
        ("Memory, but no new code", mmap, vec![masked(2, PROT_EXEC, &[0])]),
        ("Stack guards, but no new code", mprotect, vec![masked(2, PROT_EXEC, &[0])]),
        ("Threads, but no process", clone, vec![masked(0, CLONE_THREAD, &[CLONE_THREAD])]),
        ("Naming its threads", prctl, vec![int(0, &[PR_SET_NAME])]),
        ("Sending, but to no address", sendto, vec![(4, u64::MAX, vec![0])]),
        ("The guest's sockets, of the two types that cannot be aimed at a name", socketpair,
            vec![int(0, &[AF_UNIX]), masked(1, 0xf, &[SOCK_STREAM, SOCK_SEQPACKET])]),
    ]
}

/// A rule for each combination of the choices' values.
fn rules_of(choices: Vec<Choice>) -> Result<Vec<SeccompRule>, BackendError> {
    let mut combinations = vec![Vec::new()];
    for (argument, mask, values) in choices {
        let test = |value| masked_equal(argument, mask, value);
        let tests: Vec<_> = values.into_iter().map(test).collect::<Result<_, _>>()?;
        let extend = |start: Vec<_>| {
            tests.iter().map(move |test| [&start[..], std::slice::from_ref(test)].concat())
        };
        combinations = combinations.into_iter().flat_map(extend).collect();
    }
    combinations.into_iter().map(SeccompRule::new).collect()
}

/// The filters to install, in order.
pub fn programs() -> Result<[BpfProgram; 2], BackendError> {
    let compile = |rules, listed, otherwise| {
        let filter = SeccompFilter::new(rules, otherwise, listed, SECCOMP_ARCH)?;
        BpfProgram::try_from(filter).map(|program| compact(&program))
    };
    let always = |call: &Sysno| (call.id().into(), Vec::new());
    let mut rules: BTreeMap<_, _> =
        CALLS.iter().flat_map(|(_reason, calls)| *calls).map(always).collect();
    for (_reason, call, choices) in limited_calls() {
        rules.insert(call.id().into(), rules_of(choices)?);
    }
    let enosys = SeccompAction::Errno(libc::ENOSYS.cast_unsigned());
    Ok([
        compile([always(&clone3)].into(), enosys, SeccompAction::Allow)?,
        compile(rules, SeccompAction::Allow, OTHERWISE)?,
    ])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::table::filter::tests::evaluate;

    fn allows(call: Sysno, args: [i32; 3]) -> bool {
        let args = crate::abi::Syscall::new(call, args.map(crate::abi::numbers::register)).args;
        let verdict = |program| evaluate(program, arch::AUDIT_ARCH, call.id(), args);
        programs().unwrap().iter().all(|program| verdict(program) == libc::SECCOMP_RET_ALLOW)
    }

    #[test]
    fn the_sentry_cannot_open_a_socket_run_a_program_or_change_a_mode() {
        #[rustfmt::skip]
        let never = [
            socket, connect, bind, execve, execveat, clone3,
            linkat, symlinkat, mkdirat, fchmod, fchmodat, fchownat, fsetxattr,
            truncate, mount, unshare, io_uring_setup, bpf, seccomp,
        ];
        never
            .iter()
            .chain(arch::LEGACY_FORBIDDEN_CALLS)
            .for_each(|&call| assert!(!allows(call, [0; 3]), "{call}"));
        assert!(allows(socketpair, [libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0]));
        assert!(!allows(socketpair, [libc::AF_UNIX, libc::SOCK_DGRAM, 0]));
        assert!(!allows(socketpair, [libc::AF_TIPC, libc::SOCK_STREAM, 0]));
        assert!(allows(clone, [libc::CLONE_THREAD | libc::CLONE_VM, 0, 0]));
        assert!(!allows(clone, [libc::SIGCHLD, 0, 0]));
        assert!(!allows(ptrace, [libc::PTRACE_SEIZE.cast_signed(), 1, 0]));
        assert!(!allows(mmap, [0, 4096, libc::PROT_READ | libc::PROT_EXEC]));
    }
}
