//! Decides whether a call ended as it would have on Linux. It does no I/O itself.

use nix::errno::Errno;
use syscalls::Sysno;

use crate::abi::numbers::{low_i32, to_usize};
use crate::abi::{ERESTARTSYS, Fd, Syscall, encode};
use crate::arch::EPOLL_WAITS;
use crate::protocol::Strace;
use crate::table::{self, Route};

/// The most that Linux moves in one call.
const MAX_TRANSFER: u64 = 0x7fff_f000;
const MAX_VECTORS: u64 = 1024;
/// Of these, only the first may be set in a receive that is to be finished.
const WAITING_FLAGS: i32 = libc::MSG_WAITALL | libc::MSG_PEEK | libc::MSG_DONTWAIT;

/// What may be asked about the stopped task. Most answers cost a read of `/proc`.
pub trait Probe {
    fn ignores(&self, signal: i32) -> bool;
    /// The number of its last served call, if that could sleep.
    fn interruptible_call(&self) -> Option<i32>;
    /// Whether it is non-blocking, or a file that no transfer sleeps on.
    fn is_nonblocking(&self, fd: Fd) -> bool;
    fn is_readable(&self, fd: Fd) -> bool;
    fn is_stream(&self, fd: Fd) -> bool;
    /// Pairs of words in its memory, as an `iovec` is one.
    fn read_pairs(&self, address: u64, count: usize) -> Option<Vec<[u64; 2]>>;
}

#[derive(Debug, PartialEq, Eq)]
pub enum Diagnosis {
    /// Linux never interrupts this call.
    Restart,
    /// Linux would still be waiting. An `epoll_wait` has a timeout in milliseconds.
    WaitAgain { timeout: Option<u64> },
    /// Linux would have gone on with the data at this address and of this length.
    MoveRest([u64; 2]),
}

/// For a task that has left `call` and stopped for `signal`, or for the tracer if there is none.
pub fn diagnose(
    task: &impl Probe,
    strace: Strace,
    call: Syscall,
    result: i64,
    signal: Option<i32>,
) -> Option<Diagnosis> {
    let is_spurious = || signal.is_none_or(|signal| task.ignores(signal));
    if result == -ERESTARTSYS {
        is_never_interrupted(task, strace, call).then_some(Diagnosis::Restart)
    } else if result == encode(Err(Errno::EINTR)) {
        let timeout = u64::try_from(low_i32(call.args[3])).ok();
        let timeout = timeout.filter(|_| call.is_among(EPOLL_WAITS));
        is_spurious().then_some(Diagnosis::WaitAgain { timeout })
    } else if result > 0 && !matches!(signal, Some(libc::SIGPIPE | libc::SIGXFSZ)) {
        // Those two signals come from the write itself, and would come again.
        let read = |address, count| task.read_pairs(address, count);
        let rest = remaining_data(read, call, result.cast_unsigned())?;
        // On any other socket than a stream, a short receive is a whole message.
        let may_go_on = || !call.is(Sysno::recvfrom) || task.is_stream(descriptor(call));
        (is_spurious() && may_go_on()).then_some(Diagnosis::MoveRest(rest))
    } else {
        None
    }
}

fn descriptor(call: Syscall) -> Fd {
    Fd(low_i32(call.args[0]))
}

fn is_never_interrupted(task: &impl Probe, strace: Strace, call: Syscall) -> bool {
    let row = table::row(call.number);
    if strace != Strace::All && row.is_some_and(|row| row.passes(&call.args)) {
        return false;
    }
    if task.interruptible_call() != Some(call.number) {
        return true;
    }
    // The last such call could sleep. This may be the next, caught before the sentry received it.
    let on_descriptor = row.is_some_and(|row| row.blocks && row.route() == Route::Checked);
    let has_data =
        || call.is_among(&[Sysno::read, Sysno::readv]) && task.is_readable(descriptor(call));
    on_descriptor && (task.is_nonblocking(descriptor(call)) || has_data())
}

/// The first stretch of a transfer's data that follows its first `moved` bytes.
pub fn remaining_data(
    read_pairs: impl Fn(u64, usize) -> Option<Vec<[u64; 2]>>,
    call: Syscall,
    moved: u64,
) -> Option<[u64; 2]> {
    let [_, data, length, ..] = call.args;
    let vectors = |first: u64, count: u64| read_pairs(first, to_usize(count.min(MAX_VECTORS)));
    let stretches = match Sysno::new(usize::try_from(call.number).ok()?)? {
        _ if moved >= MAX_TRANSFER => return None,
        Sysno::write | Sysno::sendto => vec![[data, length]],
        Sysno::recvfrom if low_i32(call.args[3]) & WAITING_FLAGS == libc::MSG_WAITALL => {
            vec![[data, length]]
        }
        Sysno::writev => vectors(data, length)?,
        Sysno::sendmsg => {
            // A `msghdr` starts with its name, and then has its vectors.
            let [first, count] = *read_pairs(data, 2)?.get(1)?;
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

/// The call that moves one stretch of the data of `call`.
pub fn transfer_of(call: Syscall, start: u64, length: u64) -> Syscall {
    let (name, flags) = match call {
        _ if call.is(Sysno::sendto) => (Sysno::sendto, call.args[3]),
        _ if call.is(Sysno::recvfrom) => (Sysno::recvfrom, call.args[3]),
        _ if call.is(Sysno::sendmsg) => (Sysno::sendto, call.args[2]),
        _ => (Sysno::write, 0),
    };
    Syscall::new(name, [call.args[0], start, length, flags])
}

#[cfg(test)]
mod tests {
    use super::Diagnosis::*;
    use super::*;
    use crate::abi::numbers::register;

    const IGNORED: Option<i32> = Some(libc::SIGCHLD);
    const HANDLED: Option<i32> = Some(libc::SIGALRM);
    const EINTR: i64 = -(libc::EINTR as i64);

    #[derive(Default)]
    struct Fake {
        interruptible: Option<Sysno>,
        is_nonblocking: bool,
        is_readable: bool,
        is_stream: bool,
    }

    impl Probe for Fake {
        fn ignores(&self, signal: i32) -> bool {
            Some(signal) != HANDLED
        }

        fn interruptible_call(&self) -> Option<i32> {
            self.interruptible.map(|call| call.id())
        }

        fn is_nonblocking(&self, _: Fd) -> bool {
            self.is_nonblocking
        }

        fn is_readable(&self, _: Fd) -> bool {
            self.is_readable
        }

        fn is_stream(&self, _: Fd) -> bool {
            self.is_stream
        }

        /// A `msghdr` at 1, and its three vectors at 2.
        fn read_pairs(&self, address: u64, count: usize) -> Option<Vec<[u64; 2]>> {
            match (address, count) {
                (1, 2) => Some(vec![[0, 0], [2, 3]]),
                (2, 3) => Some(vec![[100, 10], [200, 0], [300, 10]]),
                _ => None,
            }
        }
    }

    fn after(task: &Fake, call: Syscall, result: i64, signal: Option<i32>) -> Option<Diagnosis> {
        diagnose(task, Strace::Off, call, result, signal)
    }

    #[test]
    fn only_a_call_that_sleeps_on_linux_is_left_interrupted() {
        let interrupted = |task, name| after(&task, Syscall::new(name, []), -ERESTARTSYS, HANDLED);
        let slept_in = |name| Fake { interruptible: Some(name), ..Fake::default() };
        assert_eq!(interrupted(Fake::default(), Sysno::mkdirat), Some(Restart));
        assert_eq!(interrupted(Fake::default(), Sysno::read), None);
        assert_eq!(interrupted(slept_in(Sysno::flock), Sysno::flock), None);
        assert_eq!(interrupted(slept_in(Sysno::flock), Sysno::openat), Some(Restart));
        assert_eq!(interrupted(slept_in(Sysno::sendmsg), Sysno::sendmsg), None);
        let nonblocking = Fake { is_nonblocking: true, ..slept_in(Sysno::sendmsg) };
        assert_eq!(interrupted(nonblocking, Sysno::sendmsg), Some(Restart));

        let read = Syscall::new(Sysno::read, []);
        let traced = diagnose(&Fake::default(), Strace::All, read, -ERESTARTSYS, HANDLED);
        assert_eq!(traced, Some(Restart));
    }

    #[test]
    fn a_wait_goes_on_unless_a_handler_runs() {
        let task = Fake::default();
        let wait = |timeout| Syscall::new(Sysno::epoll_pwait, [3, 0, 1, register(timeout)]);
        assert_eq!(after(&task, wait(50), EINTR, IGNORED), Some(WaitAgain { timeout: Some(50) }));
        assert_eq!(after(&task, wait(-1), EINTR, None), Some(WaitAgain { timeout: None }));
        assert_eq!(after(&task, wait(50), EINTR, HANDLED), None);
        let other = Syscall::new(Sysno::rt_sigtimedwait, [0, 0, 0, 8]);
        assert_eq!(after(&task, other, EINTR, IGNORED), Some(WaitAgain { timeout: None }));
    }

    #[test]
    fn a_short_write_is_finished_unless_it_raised_the_signal_or_a_handler_runs() {
        let (task, write) = (Fake::default(), Syscall::new(Sysno::write, [1, 100, 10]));
        assert_eq!(after(&task, write, 4, IGNORED), Some(MoveRest([104, 6])));
        for (result, signal) in [(10, IGNORED), (4, HANDLED), (4, Some(libc::SIGPIPE))] {
            assert_eq!(after(&task, write, result, signal), None);
        }
    }

    #[test]
    fn a_message_goes_on_in_its_first_vector_with_data_left() {
        let (task, send) = (Fake::default(), Syscall::new(Sysno::sendmsg, [5, 1, 0x4000]));
        assert_eq!(after(&task, send, 10, None), Some(MoveRest([300, 10])));
        assert_eq!(after(&task, send, 20, None), None);
        assert_eq!(transfer_of(send, 300, 10), Syscall::new(Sysno::sendto, [5, 300, 10, 0x4000]));
    }

    #[test]
    fn a_short_receive_is_finished_only_on_a_stream_that_asked_for_all() {
        let receive = |flags| Syscall::new(Sysno::recvfrom, [5, 100, 10, register(flags)]);
        let (stream, all) = (Fake { is_stream: true, ..Fake::default() }, libc::MSG_WAITALL);
        assert_eq!(after(&stream, receive(all), 4, None), Some(MoveRest([104, 6])));
        assert_eq!(after(&stream, receive(0), 4, None), None);
        assert_eq!(after(&stream, receive(all | libc::MSG_PEEK), 4, None), None);
        assert_eq!(after(&Fake::default(), receive(all), 4, None), None);
    }

    #[test]
    fn a_checked_read_that_has_data_is_never_interrupted() {
        let call = Syscall::new(Sysno::read, [1010, 0, 1]);
        for (is_readable, expected) in [(true, Some(Restart)), (false, None)] {
            let task = Fake { interruptible: Some(Sysno::read), is_readable, ..Fake::default() };
            assert_eq!(diagnose(&task, Strace::Off, call, -ERESTARTSYS, HANDLED), expected);
        }
    }
}
