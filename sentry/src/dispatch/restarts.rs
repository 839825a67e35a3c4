//! Makes signals interrupt exactly the calls that they interrupt on Linux.
//!
//! Two things differ for a guest. Any served call sleeps until the sentry receives it, so a signal
//! can interrupt one that Linux never would. And a traced task is woken by signals that it ignores,
//! and by the tracer itself.

mod diagnosis;

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use netstack::{Kind, SocketId};
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::{Mutex, MutexGuard};

use self::diagnosis::{Diagnosis, Probe, diagnose, remaining_data, transfer_of};
use crate::abi::{Address, ERESTARTNOHAND, ERESTARTNOINTR, Fd, Syscall};
use crate::platform::Repair;
use crate::protocol::Strace;
use crate::syscalls::Services;
use crate::task::{InjectedCall, Outcome, Task};

/// For each task, when the `epoll_wait` that is being restarted should time out.
#[derive(Default)]
struct WaitDeadline(Mutex<Option<Instant>>);

fn wait_deadline(task: &Task) -> MutexGuard<'_, Option<Instant>> {
    task.locals.get::<WaitDeadline>().0.lock()
}

struct LiveTask<'a>(&'a Task, &'a Services);

impl Probe for LiveTask<'_> {
    fn ignores(&self, signal: i32) -> bool {
        self.0.ignores(signal)
    }

    fn interruptible_call(&self) -> Option<i32> {
        self.0.interruptible_call()
    }

    fn is_nonblocking(&self, fd: Fd) -> bool {
        self.0.descriptor_flags(fd).is_ok_and(|flags| flags.contains(OFlag::O_NONBLOCK))
            || self
                .0
                .stat_descriptor(fd)
                .is_ok_and(|real| real.mode & libc::S_IFMT == libc::S_IFREG)
    }

    fn is_readable(&self, fd: Fd) -> bool {
        self.1.files.borrow(self.0, fd).is_some_and(|file| {
            poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
        })
    }

    fn is_stream(&self, fd: Fd) -> bool {
        let id = self.0.stat_descriptor(fd).map(|stat| SocketId(stat.ino));
        let description = id.and_then(|id| self.1.network.lock()?.describe(id));
        description.is_ok_and(|description| description.kind == Kind::Stream)
    }

    fn read_pairs(&self, address: u64, count: usize) -> Option<Vec<[u64; 2]>> {
        read_pairs(self.0, address, count)
    }
}

fn read_pairs(task: &Task, address: u64, count: usize) -> Option<Vec<[u64; 2]>> {
    task.memory().read_array(Address(address).cast(), count).ok()
}

/// What to do for a task that has left `call` and stopped for `signal`, or else for the tracer.
pub fn repair(
    task: &Task,
    services: &Services,
    strace: Strace,
    call: Syscall,
    result: i64,
    signal: Option<i32>,
) -> Option<Repair<Task>> {
    Some(match diagnose(&LiveTask(task, services), strace, call, result, signal)? {
        Diagnosis::Restart => Repair::Result(-ERESTARTNOINTR),
        Diagnosis::WaitAgain { timeout: None } => Repair::Result(-ERESTARTNOHAND),
        Diagnosis::WaitAgain { timeout: Some(timeout) } => {
            Repair::Finish(wait_again(task, call, timeout))
        }
        Diagnosis::MoveRest(rest) => Repair::Finish(move_rest(call, result, rest)),
    })
}

/// A handler that runs ends the task's call: one with the same arguments afterwards is a new one.
pub fn forget_call_if_handled(task: &Task, signal: i32) {
    let is_remembered = task.has_progress() || wait_deadline(task).is_some();
    if is_remembered && !task.ignores(signal) {
        task.drop_progress();
        *wait_deadline(task) = None;
    }
}

/// The time that `epoll_wait` had already waited is unknown, so its timeout counts from the first
/// interruption: it may take up to twice as long, but a stream of signals cannot put it off.
fn wait_again(task: &Task, mut call: Syscall, timeout: u64) -> InjectedCall {
    let now = Instant::now();
    let deadline = *wait_deadline(task).get_or_insert(now + Duration::from_millis(timeout));
    let left = deadline.saturating_duration_since(now).as_micros().div_ceil(1000);
    call.args[3] = u64::try_from(left).map_or(timeout, |left| left.min(timeout));
    InjectedCall::of(call, false).then(|task, result| {
        if result != Err(Errno::EINTR) {
            *wait_deadline(task) = None;
        }
        Outcome::Return(result)
    })
}

fn move_rest(call: Syscall, moved: i64, [start, length]: [u64; 2]) -> InjectedCall {
    let rest = InjectedCall::of(transfer_of(call, start, length), false);
    // A short or failed transfer ends the call. If a signal caused that, its stop comes next.
    InjectedCall { partial_result: Some(moved), ..rest }.then(move |task, result| {
        let is_whole = result == Ok(length.cast_signed());
        let moved = moved + result.unwrap_or(0);
        let read = |address, count| read_pairs(task, address, count);
        match is_whole.then(|| remaining_data(read, call, moved.cast_unsigned())).flatten() {
            Some(next) => Outcome::Inject(move_rest(call, moved, next)),
            None => Outcome::Return(Ok(moved)),
        }
    })
}
