//! A process's own settings, and calls that name another.

use std::sync::atomic::Ordering::Relaxed;

use nix::Result;
use nix::errno::Errno;
use nix::time::ClockId;
use nix::unistd::Pid;
use syscalls::Sysno;

use super::call::Call;
use super::identity;
use super::targets::{changeable, target};
use crate::abi::numbers::register;
use crate::abi::{Address, Pointer};
use crate::exec::{self, abi};
use crate::fd;
use crate::host;
use crate::protocol::Refused;
use crate::task::{Reply, Role, Target, Task, TaskStat};

/// Namespaces, and escaping the tracer.
const REFUSED_CLONE_FLAGS: u64 = {
    use libc::*;
    let namespaces = CLONE_NEWNS | CLONE_NEWCGROUP | CLONE_NEWUTS | CLONE_NEWIPC | CLONE_NEWUSER;
    (namespaces | CLONE_NEWPID | CLONE_NEWNET | CLONE_UNTRACED).cast_unsigned() as u64
};

#[rustfmt::skip]
pub const PASSED_PRCTLS: &[i32] = {
    use libc::*;
    &[
        PR_SET_NAME, PR_GET_NAME, PR_SET_VMA, PR_SET_PDEATHSIG, PR_GET_PDEATHSIG,
        PR_SET_CHILD_SUBREAPER, PR_GET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS, PR_GET_NO_NEW_PRIVS,
        PR_SET_TIMERSLACK, PR_GET_TIMERSLACK, PR_SET_THP_DISABLE, PR_GET_THP_DISABLE, PR_SET_MDWE,
        PR_GET_MDWE, PR_GET_SECCOMP,
    ]
};

/// Safe with any memory: the new task is traced and filtered like its parent.
pub fn fork(call: &Call) -> Result<Reply> {
    call.audit().before_fork();
    call.task.begin_fork(call.services.limiter.admit_task(call.services.tasks)?);
    Ok(Reply::Continue)
}

pub fn clone(call: &Call, flags: u64) -> Result<Reply> {
    if flags & register(libc::CLONE_UNTRACED) != 0 {
        // LeakSanitizer starts its tracer so, and gives up before it calls `ptrace`.
        call.audit().refused(call.task.process.pid.as_raw(), Refused::Syscall(Sysno::ptrace.id()));
    }
    if flags & REFUSED_CLONE_FLAGS == 0 { fork(call) } else { Err(Errno::EPERM) }
}

pub fn prctl(call: &Call, option: i32, first: u64, second: u64) -> Result<Reply> {
    let dumpable = &call.task.process.dumpable;
    match option {
        _ if option.cast_unsigned() == abi::STUB_REQUEST => answer_stub(call, first, second),
        libc::PR_GET_DUMPABLE => Ok(Reply::Value(dumpable.load(Relaxed).into())),
        // What it is for holds anyway: no guest can trace or read another, or leave a core file.
        libc::PR_SET_DUMPABLE if first <= 1 => {
            dumpable.store(first == 1, Relaxed);
            Ok(Reply::OK)
        }
        _ => identity::prctl(call, option, first, second),
    }
}

/// From any other caller than the stub, these are an unknown `prctl`.
fn answer_stub(call: &Call, request: u64, argument: u64) -> Result<Reply> {
    let starting = |program: &_| call.audit().executed(call, program);
    match request {
        abi::LOAD => exec::load(call, call.services.stub, Address(argument), starting),
        _ => call.services.commands.answer_init(call, request, argument),
    }
}

pub fn getppid(call: &Call) -> Result<Reply> {
    Ok(Reply::Value(call.task.stat()?.parent().as_raw().into()))
}

fn exchange_limit(task: &Task, resource: u32, new: Option<[u64; 2]>) -> Result<[u64; 2]> {
    if resource == libc::RLIMIT_NOFILE {
        return fd::limit::exchange(task, new);
    } else if resource != libc::RLIMIT_CORE {
        return task.while_alive(|tid| host::exchange_limit(tid, resource, new));
    }
    let mut recorded = task.process.core_limit.lock();
    // Until the guest sets one, it has the user's, which the sentry has kept.
    let old = recorded.map_or_else(|| host::exchange_limit(Pid::this(), resource, None), Ok)?;
    match new {
        Some([soft, hard]) if soft > hard => return Err(Errno::EINVAL),
        Some([_, hard]) if hard > old[1] => return Err(Errno::EPERM),
        _ => *recorded = new.or(*recorded),
    }
    Ok(old)
}

pub fn getrlimit(call: &Call, resource: u32, out: Pointer<[u64; 2]>) -> Result<Reply> {
    call.memory().write(out, &exchange_limit(call.task, resource, None)?).map(|()| Reply::OK)
}

pub fn setrlimit(call: &Call, resource: u32, new: Pointer<[u64; 2]>) -> Result<Reply> {
    exchange_limit(call.task, resource, Some(call.memory().read(new)?)).map(|_| Reply::OK)
}

pub fn prlimit(
    call: &Call,
    pid: i32,
    resource: u32,
    new: Pointer<[u64; 2]>,
    old: Pointer<[u64; 2]>,
) -> Result<Reply> {
    let (new, task) = (call.memory().read_optional(new)?, changeable(call, &target(call, pid)?)?);
    call.memory().write_optional(old, &exchange_limit(&task, resource, new)?).map(|()| Reply::OK)
}

pub fn times(call: &Call, out: Pointer<[i64; 4]>) -> Result<Reply> {
    const TICKS_PER_SECOND: i64 = 100;
    let stat = call.task.while_alive(|_| TaskStat::read(call.task.process.pid))?;
    call.memory().write_optional(out, &[14, 15, 16, 17].map(|field| stat.field(field)))?;
    let now = ClockId::CLOCK_MONOTONIC.now()?;
    Ok(Reply::Value(
        now.tv_sec() * TICKS_PER_SECOND + now.tv_nsec() / (1_000_000_000 / TICKS_PER_SECOND),
    ))
}

pub fn getpgrp(call: &Call) -> Result<Reply> {
    getpgid(call, 0)
}

pub fn getpgid(call: &Call, pid: i32) -> Result<Reply> {
    let group =
        call.services.tasks.inspect(&target(call, pid)?, |pid| nix::unistd::getpgid(Some(pid)))?;
    Ok(Reply::Value(group.as_raw().into()))
}

pub fn getsid(call: &Call, pid: i32) -> Result<Reply> {
    let session =
        call.services.tasks.inspect(&target(call, pid)?, |pid| nix::unistd::getsid(Some(pid)))?;
    Ok(Reply::Value(session.as_raw().into()))
}

pub fn pidfd_open(call: &Call, pid: i32, flags: u32) -> Result<Reply> {
    let target = if pid > 0 { target(call, pid) } else { Err(Errno::EINVAL) }?;
    if target.live().is_ok_and(|task| task.process.role == Role::Init) {
        return Err(Errno::EPERM);
    }
    let open = |target| call.services.tasks.inspect(target, |pid| host::pidfd_open(pid, flags));
    // It may have become a zombie since it was found.
    let zombie = Target::Zombie(target.id());
    let pidfd = open(&target)
        .or_else(|errno| if errno == Errno::ESRCH { open(&zombie) } else { Err(errno) })?;
    call.add_descriptor(pidfd, true).map(Reply::from)
}
