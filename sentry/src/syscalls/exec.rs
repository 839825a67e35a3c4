//! `execve` and `execveat`. See [`crate::exec`] for the steps.

use std::os::fd::AsFd;

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use syscalls::Sysno;

use crate::abi::numbers::register;
use crate::call::{Address, AtFlags, Call, Diversion, Fd, GuestPath, Outcome, Reply};
use crate::exec::{PendingExec, prepare};

pub fn execve(call: &Call, path: GuestPath, args: Address, env: Address) -> Result<Reply> {
    divert_to_stub(call, Fd::CWD, path, [args, env], AtFlags::empty())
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
    if call.task.flow().exec.as_ref().is_some_and(|pending| pending.awaits(dir)) {
        return Ok(Reply::Continue);
    }
    divert_to_stub(call, dir, path, [args, env], flags.only(AtFlags::LOOKUP)?)
}

fn divert_to_stub(
    call: &Call,
    dir: Fd,
    path: GuestPath,
    [args, env]: [Address; 2],
    flags: AtFlags,
) -> Result<Reply> {
    let name = call.memory().read_path(path)?;
    // The NUL that ends the guest's path is an empty string, so its memory need not be written.
    let empty = path.0.offset(name.len());
    let node = call.lookup_as(&call.caller(), dir, name.clone(), flags)?;
    let program = if dir == Fd::CWD || name.starts_with(b"/") {
        prepare(call, node, name, true)
    } else {
        let separator: &[u8] = if name.is_empty() { b"" } else { b"/" };
        let through_descriptor =
            [format!("/dev/fd/{}", dir.0).as_bytes(), separator, &name].concat();
        prepare(
            call,
            node,
            through_descriptor,
            !call.task.descriptor_flags(dir)?.contains(OFlag::O_CLOEXEC),
        )
    }?;

    crate::tether::for_exec(call);
    let stub = call.add_descriptor(call.sandbox.stub.as_fd(), true)?;
    call.task.flow().exec = Some(PendingExec::new(stub, program));
    let args = [register(stub.0), empty.0, args.0, env.0, register(libc::AT_EMPTY_PATH)];
    Ok(Reply::Divert(Diversion::new(Sysno::execveat, args).then(move |task, result| {
        let abandoned = task.flow().exec.take();
        drop(abandoned);
        // Any other errno would be the kernel's word on a host path that a racing thread slipped in.
        let errno = result.err().filter(|errno| {
            [Errno::E2BIG, Errno::EFAULT, Errno::ENOMEM, Errno::EAGAIN].contains(errno)
        });
        Outcome::Divert(Diversion::close_then_return(stub, Err(errno.unwrap_or(Errno::EACCES))))
    })))
}
