//! The calls that receive.
//!
//! The kernel always delivers the data. For a datagram that the stack routed, the same call is
//! injected, and the sender's address is written when that returns.

use std::collections::VecDeque;

use netstack::{Arrival, Family, Inbox, Network, Peer, SocketId};
use nix::Result;
use nix::errno::Errno;
use syscalls::Sysno;

use super::addresses::Out;
use super::message::{self, Header, MAX_VECTORS};
use super::socket::Socket;
use crate::abi::numbers::{register, to_usize};
use crate::abi::{Address, Fd, Pointer};
use crate::fd::copy_up;
use crate::syscalls::call::Call;
use crate::task::{InjectedCall, Memory, Outcome, Reply};

/// The datagrams that are reserved for one task. Dropping this lets the next task receive.
struct Reservation {
    network: &'static Network,
    id: SocketId,
    family: Family,
    arrivals: VecDeque<Arrival>,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Ok(mut stack) = self.network.lock() {
            stack.end_receive(self.id);
        }
    }
}

impl Reservation {
    /// Writes the sender of the next datagram.
    fn write_name(&self, memory: Memory, out: Option<Out>) -> Result<()> {
        let (Some(out), Some((envelope, _))) = (out, self.arrivals.front()) else { return Ok(()) };
        match &envelope.source {
            netstack::Address::Unnamed => out.write(memory, &[]),
            source => out.write(memory, &source.encode(self.family)),
        }
    }

    /// Completes a header that the kernel has filled with the next datagram.
    fn complete(&mut self, memory: Memory, at: Pointer<Header>, before: &Header) -> Result<()> {
        self.write_name(memory, before.name_out(at)?)?;
        let Some((envelope, controls)) = self.arrivals.pop_front() else { return Ok(()) };
        before.amend_control(
            memory,
            at,
            envelope.sender.as_ref().map(Peer::encode).as_deref(),
            &controls,
        )
    }
}

/// What a call to receive does next.
enum Next {
    /// The socket has a fixed peer, so the kernel needs no help.
    Kernel,
    Read(Reservation),
    Reply(Reply),
}

fn begin(call: &Call, fd: Fd, flags: i32, limit: usize) -> Result<Next> {
    if flags & libc::MSG_OOB != 0 {
        return Err(Errno::EINVAL);
    }
    // A handler here had the task make this call, which is meant for the kernel.
    if call.task.is_injected() {
        if call.syscall().is(Sysno::recvmsg) {
            copy_up::expect_late_arrivals(call.files(), call.task);
        }
        return Ok(Next::Kernel);
    }
    let socket = Socket::of(call, fd)?;
    if flags & libc::MSG_ERRQUEUE != 0 && socket.description.family != Family::Unix {
        return Err(Errno::EAGAIN);
    }
    if !socket.is_routed {
        return socket.stack()?.check_connected(socket.id, false).map(|()| Next::Kernel);
    }
    let (waiter, mut stack) = (socket.waiter(), socket.stack()?);
    let limit = if flags & libc::MSG_PEEK == 0 { limit } else { 1 };
    match stack.begin_receive(socket.id, waiter.thread, limit)? {
        Inbox::Ready(arrivals) => {
            let (network, family) = (call.services.network, socket.description.family);
            Ok(Next::Read(Reservation {
                network,
                id: socket.id,
                family,
                arrivals: arrivals.into(),
            }))
        }
        Inbox::Ended => Ok(Next::Kernel),
        Inbox::Busy => {
            stack.wait(socket.id, waiter);
            Ok(Next::Reply(Reply::Park { until: None }))
        }
        Inbox::Empty => {
            stack.wait(socket.id, waiter);
            drop(stack);
            socket.wait(flags, libc::SO_RCVTIMEO, Errno::EAGAIN).map(Next::Reply)
        }
    }
}

/// Another thread may have taken the datagram with `read`. The call then starts over.
fn outcome(result: Result<i64>) -> Outcome {
    if result == Err(Errno::EAGAIN) { Outcome::Again } else { Outcome::Return(result) }
}

pub fn recvfrom(
    call: &Call,
    fd: Fd,
    data: Address,
    length: u64,
    flags: i32,
    name: Address,
    name_length: Pointer<i32>,
) -> Result<Reply> {
    let reservation = match begin(call, fd, flags, 1)? {
        Next::Kernel => return Ok(Reply::Continue),
        Next::Reply(reply) => return Ok(reply),
        Next::Read(reservation) => reservation,
    };
    let out = Out::optional(call.memory(), name, name_length)?;
    let args = [register(fd.0), data.0, length, register(flags | libc::MSG_DONTWAIT)];
    Ok(Reply::Inject(InjectedCall::new(Sysno::recvfrom, args).then(move |task, result| {
        outcome(result.and_then(|count| reservation.write_name(task.memory(), out).map(|()| count)))
    })))
}

fn message_args(fd: Fd, at: Pointer<Header>, flags: i32) -> [u64; 3] {
    [register(fd.0), at.0.0, register(flags & !libc::MSG_WAITFORONE)]
}

pub fn recvmsg(call: &Call, fd: Fd, at: Pointer<Header>, flags: i32) -> Result<Reply> {
    let mut reservation = match begin(call, fd, flags, 1)? {
        // Only an injected call can be followed by anything.
        Next::Kernel if !call.task.is_injected() && copy_up::has_late_arrivals(call.files()) => {
            return Ok(Reply::Inject(InjectedCall::of(call.syscall(), false)));
        }
        Next::Kernel => return Ok(Reply::Continue),
        Next::Reply(reply) => return Ok(reply),
        Next::Read(reservation) => reservation,
    };
    let before = call.memory().read(at)?;
    let read = InjectedCall::new(Sysno::recvmsg, message_args(fd, at, flags | libc::MSG_DONTWAIT));
    Ok(Reply::Inject(read.then(move |task, result| {
        outcome(
            result
                .and_then(|count| reservation.complete(task.memory(), at, &before).map(|()| count)),
        )
    })))
}

/// Returns with what has come once anything has, as under `MSG_WAITFORONE`. Linux's timeout never
/// applies to the first message, so it has no part here.
pub fn recvmmsg(
    call: &Call,
    fd: Fd,
    first: Pointer<Header>,
    count: u32,
    flags: i32,
) -> Result<Reply> {
    if count == 0 {
        return Socket::of(call, fd).map(|_| Reply::OK);
    }
    Ok(match begin(call, fd, flags, to_usize(count.into()).min(MAX_VECTORS))? {
        Next::Reply(reply) => reply,
        Next::Read(reservation) => {
            Reply::Inject(read_series(call.memory(), reservation, fd, first, flags, 0)?)
        }
        Next::Kernel => {
            let read = InjectedCall::blocking(Sysno::recvmsg, message_args(fd, first, flags));
            Reply::Inject(read.then(move |task, result| {
                let noted = result
                    .and_then(|count| message::write_transferred(task.memory(), first, count));
                Outcome::Return(noted.map(|()| 1))
            }))
        }
    })
}

/// Reads the reservation's next datagram into `at`, after `done` others, and then the rest.
fn read_series(
    memory: Memory,
    mut reservation: Reservation,
    fd: Fd,
    at: Pointer<Header>,
    flags: i32,
    done: i64,
) -> Result<InjectedCall> {
    let before = memory.read(at)?;
    let read = InjectedCall::new(Sysno::recvmsg, message_args(fd, at, flags | libc::MSG_DONTWAIT));
    Ok(read.then(move |task, result| {
        let memory = task.memory();
        let noted = result.and_then(|count| message::write_transferred(memory, at, count));
        match noted.and_then(|()| reservation.complete(memory, at, &before)) {
            Err(errno) if done == 0 => outcome(Err(errno)),
            Err(_) => Outcome::Return(Ok(done)),
            Ok(()) if reservation.arrivals.is_empty() => Outcome::Return(Ok(done + 1)),
            Ok(()) => {
                read_series(memory, reservation, fd, message::nth_header(at, 1), flags, done + 1)
                    .map_or(Outcome::Return(Ok(done + 1)), Outcome::Inject)
            }
        }
    }))
}
