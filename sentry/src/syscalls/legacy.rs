//! Old calls that run as their successors, so that the kernel sees one spelling and not two.

use nix::Result;
use syscalls::Sysno;

use super::call::Call;
use super::signals;
use crate::abi::numbers::register;
use crate::abi::{Address, Fd};
use crate::task::{InjectedCall, Reply};

pub fn pipe(_: &Call, ends: Address) -> Result<Reply> {
    Ok(Reply::Inject(InjectedCall::new(Sysno::pipe2, [ends.0, 0])))
}

pub fn pause(_: &Call) -> Result<Reply> {
    Ok(Reply::Inject(InjectedCall::blocking(Sysno::ppoll, [])))
}

pub fn signalfd(_: &Call, fd: Fd, signals: Address, size: u64) -> Result<Reply> {
    Ok(Reply::Inject(InjectedCall::new(Sysno::signalfd4, [register(fd.0), signals.0, size, 0])))
}

pub fn tkill(call: &Call, tid: i32, signal: i32) -> Result<Reply> {
    let process = signals::thread(call, tid)?.process.pid.as_raw();
    Ok(Reply::Inject(InjectedCall::new(Sysno::tgkill, [process, tid, signal].map(register))))
}
