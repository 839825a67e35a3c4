//! The sandbox's first process: it adopts orphans and starts commands on request.
//!
//! Each command gets a session leader as its parent, where a shell would be. Without one its
//! process group would be orphaned, and Linux would ignore its Ctrl-Z.

use crate::abi::{self, Launch};
use crate::sys::{self, *};

const SIG_DFL: u64 = 0;
const SIG_IGN: u64 = 1;
const SIG_SETMASK: u64 = 2;
const SIGCHLD: u64 = 17;
const TIOCSCTTY: u64 = 0x540e;
const TIOCSPGRP: u64 = 0x5410;
const PR_SET_CHILD_SUBREAPER: u64 = 36;
const WALL: u64 = 0x4000_0000;
const EINTR: i64 = 4;
const ENOEXEC: i64 = 8;

pub unsafe fn run() -> ! {
    syscall!(PRCTL, PR_SET_NAME, c"usrun-init".as_ptr());
    must(syscall!(PRCTL, PR_SET_CHILD_SUBREAPER, 1));
    block(!0);
    set_handler(SIGCHLD, SIG_IGN);
    loop {
        must(syscall!(CLOSE_RANGE, 0, u32::MAX));
        let space = sys::allocate(abi::COMMAND_SPACE as u64);
        if sys::request(abi::NEXT_COMMAND, space) == 0 {
            match syscall!(CLONE, SIGCHLD) {
                0 => lead_session(&*(space as *const Launch)),
                errno @ ..0 => _ = sys::request(abi::NO_PROCESS, errno.unsigned_abs()),
                _ => {}
            }
        }
        syscall!(MUNMAP, space, abi::COMMAND_SPACE);
    }
}

unsafe fn lead_session(launch: &Launch) -> ! {
    set_handler(SIGCHLD, SIG_DFL);
    step(syscall!(SETSID));
    if launch.terminal < 3 {
        step(syscall!(IOCTL, launch.terminal, TIOCSCTTY, 0));
    }
    let command = step(syscall!(CLONE, SIGCHLD));
    if command == 0 {
        become_command(launch);
    }
    syscall!(CLOSE_RANGE, 0, 2);
    while syscall!(WAIT4, command, 0, WALL) == -EINTR {}
    sys::exit(0)
}

unsafe fn become_command(launch: &Launch) -> ! {
    if launch.terminal < 3 {
        step(syscall!(SETPGID, 0, 0));
        let group = i32::try_from(syscall!(GETPID)).unwrap_or(0);
        step(syscall!(IOCTL, launch.terminal, TIOCSPGRP, &raw const group));
    }
    for signal in 1..=64 {
        let ignored = launch.ignored_signals >> (signal - 1) & 1 != 0;
        set_handler(signal, if ignored { SIG_IGN } else { SIG_DFL });
    }
    block(0);
    if launch.file_op != 0 {
        crate::file_op::run(launch);
    }
    let result = syscall!(EXECVE, launch.path, launch.args, launch.env);
    if result == -ENOEXEC && launch.shell != 0 {
        let args = (launch.args as *mut u64).sub(1);
        *args = launch.shell;
        *args.add(1) = launch.path;
        syscall!(EXECVE, launch.shell, args, launch.env);
    }
    sys::request(abi::NO_PROGRAM, result.unsigned_abs());
    sys::exit(127)
}

/// One step towards the command's process. A failure is reported, and ends this one.
unsafe fn step(result: i64) -> u64 {
    if result < 0 {
        sys::request(abi::NO_PROCESS, result.unsigned_abs());
        sys::exit(125);
    }
    result.cast_unsigned()
}

unsafe fn block(signals: u64) {
    syscall!(RT_SIGPROCMASK, SIG_SETMASK, &raw const signals, 0, 8);
}

unsafe fn set_handler(signal: u64, handler: u64) {
    let action = [handler, 0, 0, 0];
    syscall!(RT_SIGACTION, signal, &raw const action, 0, 8);
}
