//! `execve` and `execveat`. See [`crate::exec`] for the steps.

use std::os::fd::AsFd;

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use syscalls::Sysno;

use super::call::Call;
use crate::abi::numbers::register;
use crate::abi::{Address, AtFlags, Fd, GuestPath};
use crate::exec::{PendingExec, prepare};
use crate::task::{InjectedCall, NextStep, Outcome, Reply};

pub fn execve(call: &Call, path: GuestPath, args: Address, env: Address) -> Result<Reply> {
    exec_stub(call, Fd::CWD, path, [args, env], AtFlags::empty())
}

pub fn execveat(
    call: &Call,
    dir: Fd,
    path: GuestPath,
    args: Address,
    env: Address,
    flags: AtFlags,
) -> Result<Reply> {
    // The one continued call that changed memory could redirect. Whatever the kernel then starts
    // is killed at the exec event, before its first instruction, unless it is the stub.
    if PendingExec::awaits(call.task, dir) {
        return Ok(Reply::Continue);
    }
    exec_stub(call, dir, path, [args, env], flags.only(AtFlags::LOOKUP)?)
}

fn exec_stub(
    call: &Call,
    dir: Fd,
    path: GuestPath,
    [args, env]: [Address; 2],
    flags: AtFlags,
) -> Result<Reply> {
    let name = call.memory().read_path(path)?;
    // The NUL that ends the guest's path is an empty string, so its memory need not be written.
    let empty = path.0.offset(name.len());
    let file = call.files().lookup_program(call, dir, name.clone(), flags)?;
    let program = if dir == Fd::CWD || name.starts_with(b"/") {
        prepare(call.files(), call, file, name, true)
    } else {
        let separator: &[u8] = if name.is_empty() { b"" } else { b"/" };
        let through_descriptor =
            [format!("/dev/fd/{}", dir.0).as_bytes(), separator, &name].concat();
        prepare(
            call.files(),
            call,
            file,
            through_descriptor,
            !call.task.descriptor_flags(dir)?.contains(OFlag::O_CLOEXEC),
        )
    }?;

    call.prepare_for(NextStep::Exec);
    let stub = call.add_descriptor(call.services.stub.as_fd(), true)?;
    PendingExec::new(stub, program).attach_to(call.task);
    let args = [register(stub.0), empty.0, args.0, env.0, register(libc::AT_EMPTY_PATH)];
    Ok(Reply::Inject(InjectedCall::new(Sysno::execveat, args).then(move |task, result| {
        drop(PendingExec::take_from(task));
        // Any other errno would be the kernel's word on a host path that a racing thread slipped in.
        let errno = result.err().filter(|errno| {
            [Errno::E2BIG, Errno::EFAULT, Errno::ENOMEM, Errno::EAGAIN].contains(errno)
        });
        Outcome::Inject(InjectedCall::close_then_return(stub, Err(errno.unwrap_or(Errno::EACCES))))
    })))
}
