//! Clocks.

use nix::Result;
use nix::errno::Errno;
use nix::time::ClockId;
use nix::unistd::Pid;
use vfs::Time;

use super::call::Call;
use crate::abi::Pointer;
use crate::task::{Reply, Target};

/// The task whose processor time a negative clock counts, or `None` for the caller's own.
fn task_of(call: &Call, clock: i32) -> Result<Option<Target>> {
    const DESCRIPTOR_CLOCK: i32 = 3;
    match !(clock >> 3) {
        _ if clock & 7 == DESCRIPTOR_CLOCK => Err(Errno::EINVAL),
        0 => Ok(None),
        id => call.services.tasks.find(Pid::from_raw(id)).map(Some).map_err(|_| Errno::EINVAL),
    }
}

/// Safe with any memory: the clock is in a register, and names one of the sandbox's tasks.
pub fn on_task_clock(call: &Call, clock: i32) -> Result<Reply> {
    let may_sleep = call.syscall().is(syscalls::Sysno::clock_nanosleep);
    match task_of(call, clock)? {
        None => Ok(Reply::Continue),
        Some(Target::Live(task)) if task.tid == call.task.process.pid => Ok(Reply::Continue),
        Some(Target::Live(task)) if !may_sleep => Ok(Reply::ContinueOn(task)),
        Some(_) => Err(Errno::EINVAL),
    }
}

pub fn clock_getres(call: &Call, clock: i32, out: Pointer<[i64; 2]>) -> Result<Reply> {
    let clock = match clock {
        ..0 => task_of(call, clock).map(|_| ClockId::CLOCK_PROCESS_CPUTIME_ID)?,
        _ => ClockId::from_raw(clock),
    };
    let resolution = clock.res()?;
    call.memory().write_optional(out, &[resolution.tv_sec(), resolution.tv_nsec()])?;
    Ok(Reply::OK)
}

pub fn gettimeofday(
    call: &Call,
    time: Pointer<[i64; 2]>,
    zone: Pointer<[i32; 2]>,
) -> Result<Reply> {
    let now = Time::now();
    call.memory().write_optional(time, &[now.seconds, (now.nanos / 1000).into()])?;
    call.memory().write_optional(zone, &[0, 0])?;
    Ok(Reply::OK)
}

pub fn time(call: &Call, out: Pointer<i64>) -> Result<Reply> {
    let now = Time::now().seconds;
    call.memory().write_optional(out, &now)?;
    Ok(Reply::Value(now))
}
