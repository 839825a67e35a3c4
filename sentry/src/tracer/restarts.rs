//! Makes signals interrupt exactly the calls that they interrupt on Linux.
//!
//! Two things differ for a guest. Any served call sleeps until the sentry receives it, so a signal
//! can interrupt one that Linux never would. And a traced task is woken by signals that it ignores,
//! and by the tracer itself.

use std::time::{Duration, Instant};

use netstack::{Kind, SocketId};
use nix::errno::Errno;
use nix::fcntl::OFlag;
use syscalls::Sysno;

use super::registers::{ERESTARTNOHAND, ERESTARTNOINTR, ERESTARTSYS, SyscallRegisters};
use crate::abi::numbers::{low_i32, to_usize};
use crate::call::{Address, Diversion, Fd, Outcome, encode};
use crate::host::Syscall;
use crate::host::ptrace::Registers;
use crate::protocol::Strace;
use crate::sandbox::Sandbox;
use crate::table;
use crate::tasks::Task;

/// The most that Linux moves in one call.
const MAX_TRANSFER: u64 = 0x7fff_f000;
const MAX_VECTORS: u64 = 1024;
/// Of these, only the first may be set in a receive that is to be finished.
const WAITING_FLAGS: i32 = libc::MSG_WAITALL | libc::MSG_PEEK | libc::MSG_DONTWAIT;

pub enum Repair {
    /// Give the call this result instead.
    Result(i64),
    /// Run this for the rest of the call.
    Finish(Diversion),
}

/// What to do for a task that has stopped for `signal`, or for the tracer if there is none.
pub fn diagnose(
    task: &Task,
    own: &Registers,
    signal: Option<i32>,
    sandbox: &Sandbox,
) -> Option<Repair> {
    let (call, result) = (own.syscall()?, own.result());
    let unwanted = || signal.is_none_or(|signal| task.ignores(signal));
    if result == -ERESTARTSYS {
        never_interrupted(task, call, sandbox.strace).then_some(Repair::Result(-ERESTARTNOINTR))
    } else if result == encode(Err(Errno::EINTR)) {
        unwanted().then(|| wait_again(task, call))
    } else if result > 0 && !matches!(signal, Some(libc::SIGPIPE | libc::SIGXFSZ)) {
        // Those two signals come from the write itself, and would come again.
        let rest = unmoved(task, call, result.cast_unsigned())?;
        let may_go_on = || call.number != Sysno::recvfrom.id() || is_stream(sandbox, task, call);
        (unwanted() && may_go_on()).then(|| Repair::Finish(move_rest(call, result, rest)))
    } else {
        None
    }
}

/// A handler that runs ends the task's call: one with the same arguments afterwards is a new one.
pub fn forget_call_if_handled(task: &Task, signal: i32) {
    let flow = task.flow();
    let remembered = flow.progress.is_some() || flow.wait_ends.is_some();
    drop(flow);
    if remembered && signal != 0 && !task.ignores(signal) {
        let mut flow = task.flow();
        let abandoned = (flow.progress.take(), flow.wait_ends.take());
        drop(flow);
        drop(abandoned);
    }
}

fn never_interrupted(task: &Task, call: Syscall, strace: Strace) -> bool {
    let row = table::row(call.number);
    if strace != Strace::All && row.is_some_and(|row| row.passes(&call.args)) {
        return false;
    }
    if task.flow().interruptible != Some(call.number) {
        return true;
    }
    // The last such call could sleep. This may be the next, caught before the sentry received it.
    let flags = || task.descriptor_flags(Fd(low_i32(call.args[0])));
    let on_socket = row.is_some_and(|row| row.blocks && row.route() == table::Route::Checked);
    on_socket && flags().is_ok_and(|flags| flags.contains(OFlag::O_NONBLOCK))
}

/// The time that `epoll_wait` had already waited is unknown, so its timeout counts from the first
/// interruption: it may take up to twice as long, but a stream of signals cannot put it off.
fn wait_again(task: &Task, call: Syscall) -> Repair {
    let timed = [Sysno::epoll_wait.id(), Sysno::epoll_pwait.id()].contains(&call.number);
    let Some(timeout) = u64::try_from(low_i32(call.args[3])).ok().filter(|_| timed) else {
        return Repair::Result(-ERESTARTNOHAND);
    };
    let now = Instant::now();
    let ends = *task.flow().wait_ends.get_or_insert(now + Duration::from_millis(timeout));
    let mut rest = Diversion::blocking(Sysno::epoll_wait, []).then(|task, result| {
        if result != Err(Errno::EINTR) {
            task.flow().wait_ends = None;
        }
        Outcome::Return(result)
    });
    rest.syscall = call;
    let left = ends.saturating_duration_since(now).as_micros().div_ceil(1000);
    rest.syscall.args[3] = u64::try_from(left).map_or(timeout, |left| left.min(timeout));
    Repair::Finish(rest)
}

/// Elsewhere a short receive is a whole message.
fn is_stream(sandbox: &Sandbox, task: &Task, call: Syscall) -> bool {
    let id = task.stat_descriptor(Fd(low_i32(call.args[0]))).map(|stat| SocketId(stat.ino));
    let description = id.and_then(|id| sandbox.network.lock()?.describe(id));
    description.is_ok_and(|description| description.kind == Kind::Stream)
}

/// The first stretch of a transfer's data that follows its first `moved` bytes.
fn unmoved(task: &Task, call: Syscall, moved: u64) -> Option<[u64; 2]> {
    let [_, data, length, ..] = call.args;
    let vectors = |first: u64, count: u64| {
        let count = to_usize(count.min(MAX_VECTORS));
        task.memory().read_array::<[u64; 2]>(Address(first).cast(), count).ok()
    };
    let stretches = match Sysno::new(usize::try_from(call.number).ok()?)? {
        _ if moved >= MAX_TRANSFER => return None,
        Sysno::write | Sysno::sendto => vec![[data, length]],
        Sysno::recvfrom if low_i32(call.args[3]) & WAITING_FLAGS == libc::MSG_WAITALL => {
            vec![[data, length]]
        }
        Sysno::writev => vectors(data, length)?,
        Sysno::sendmsg => {
            let [_, _, first, count] = task.memory().read::<[u64; 4]>(Address(data).cast()).ok()?;
            vectors(first, count)?
        }
        _ => return None,
    };
    let mut skip = moved;
    stretches.into_iter().find_map(|[start, length]| {
        let done = skip.min(length);
        skip -= done;
        (done < length).then(|| [start.wrapping_add(done), length - done])
    })
}

fn move_rest(call: Syscall, moved: i64, [start, length]: [u64; 2]) -> Diversion {
    let fd = call.args[0];
    let rest = match call.number {
        number if number == Sysno::sendto.id() => {
            Diversion::blocking(Sysno::sendto, [fd, start, length, call.args[3]])
        }
        number if number == Sysno::recvfrom.id() => {
            Diversion::blocking(Sysno::recvfrom, [fd, start, length, call.args[3]])
        }
        number if number == Sysno::sendmsg.id() => {
            Diversion::blocking(Sysno::sendto, [fd, start, length, call.args[2]])
        }
        _ => Diversion::blocking(Sysno::write, [fd, start, length]),
    };
    // A short or failed transfer ends the call. If a signal caused that, its stop comes next.
    Diversion { so_far: Some(moved), ..rest }.then(move |task, result| {
        let (whole, moved) = (result == Ok(length.cast_signed()), moved + result.unwrap_or(0));
        match whole.then(|| unmoved(task, call, moved.cast_unsigned())).flatten() {
            Some(next) => Outcome::Divert(move_rest(call, moved, next)),
            None => Outcome::Return(Ok(moved)),
        }
    })
}
