//! Brings a datagram socket's error to the reads and waits that the kernel answers.
//!
//! The guest's descriptor is a unix socket, on which nobody can set an error. So the process that
//! used it is watched for a moment: a call of its that concerns the socket may not sleep, and if it
//! then finds nothing, it is given the error.

use std::time::{Duration, Instant};

use netstack::{Network, SocketId};
use nix::errno::Errno;
use nix::unistd::Pid;
use parking_lot::{Mutex, MutexGuard};
use syscalls::Sysno;

use crate::abi::numbers::{low_i32, to_usize};
use crate::abi::{Address, Fd, Syscall, asks_for_restart, encode};
use crate::arch::{self, EPOLL_WAITS, POLLS, SELECTS};
use crate::platform::TracerHandle;
use crate::task::{Task, Tasks};

/// A watched process stops three times in each call, so one that never asks is soon let go.
const WATCH_TIME: Duration = Duration::from_secs(1);
/// The most sockets that one process is watched for, and the most descriptors read from a call.
const MAX_SOCKETS: usize = 64;
const MAX_DESCRIPTORS: usize = 1024;

struct Watch {
    socket: SocketId,
    until: Instant,
    /// Told once, since an entry that is edge-triggered or one-shot must not fire again.
    has_told_epoll: bool,
}

fn watches(task: &Task) -> MutexGuard<'_, Vec<Watch>> {
    task.process.locals.get::<Mutex<Vec<Watch>>>().lock()
}

/// Starts to watch the process `pid`, whose `socket` has an error.
pub fn watch(tasks: &Tasks, tracer: &TracerHandle<Task>, pid: Pid, socket: SocketId) {
    let threads = tasks.threads_of(pid);
    let Some(mut watches) = threads.first().map(|task| watches(task)) else { return };
    watches.retain(|watch| watch.socket != socket);
    watches.truncate(MAX_SOCKETS - 1);
    watches.insert(0, Watch { socket, until: Instant::now() + WATCH_TIME, has_told_epoll: false });
    tracer.interrupt_soon(threads.iter().map(|task| task.tid).collect());
}

pub fn is_watched(task: &Task, network: &Network) -> bool {
    let mut watches = watches(task);
    watches.retain(|watch| {
        watch.until > Instant::now() && network.lock().is_ok_and(|it| it.has_error(watch.socket))
    });
    !watches.is_empty()
}

/// Whether `call` reads or waits for a socket that the task is watched for.
pub fn concerns(task: &Task, network: &Network, call: Syscall) -> bool {
    is_watched(task, network) && involvement(task, call).is_some()
}

/// The result that `call` would have had with the error, if it ended with nothing to report.
pub fn amend(task: &Task, network: &Network, call: Syscall, result: i64) -> Option<i64> {
    let is_cut_short = asks_for_restart(result) || result == encode(Err(Errno::EINTR));
    let call = restarted(task, call, is_cut_short);
    let [first, second, third, fourth, ..] = call.args;
    let write =
        |address: u64, bytes: &[u8]| task.memory().write_bytes(Address(address), bytes).ok();
    match is_watched(task, network).then(|| involvement(task, call))?? {
        Involvement::Read(socket) if is_cut_short || result == encode(Err(Errno::EAGAIN)) => {
            network.lock().ok()?.take_error(socket).map(|error| encode(Err(error)))
        }
        Involvement::Poll(index) if is_cut_short || result == 0 => {
            let events =
                index * size_of::<libc::pollfd>() + std::mem::offset_of!(libc::pollfd, revents);
            write(first + events as u64, &libc::POLLERR.to_ne_bytes()).map(|()| 1)
        }
        // Only an interrupted call leaves its sets as they were given.
        Involvement::Select(fd) if is_cut_short => {
            let mut set = vec![0; select_bytes(first)];
            for address in [third, fourth].into_iter().filter(|&address| address != 0) {
                write(address, &set)?;
            }
            set[fd / 8] = 1 << (fd % 8);
            write(second, &set).map(|()| 1)
        }
        Involvement::Epoll(socket, data) if is_cut_short || result == 0 => {
            watches(task).iter_mut().find(|watch| watch.socket == socket)?.has_told_epoll = true;
            write(second, &arch::epoll_event(libc::EPOLLERR.cast_unsigned(), data)).map(|()| 1)
        }
        _ => None,
    }
}

/// The kernel goes on with an interrupted `poll` under another number.
fn restarted(task: &Task, call: Syscall, is_cut_short: bool) -> Syscall {
    #[derive(Default)]
    struct Interrupted(Mutex<Option<Syscall>>);

    let mut interrupted = task.locals.get::<Interrupted>().0.lock();
    if call.is(Sysno::restart_syscall) {
        return interrupted.filter(|earlier| earlier.args == call.args).unwrap_or(call);
    }
    *interrupted = is_cut_short.then_some(call);
    call
}

enum Involvement {
    Read(SocketId),
    /// The socket's place in the array.
    Poll(usize),
    /// Its descriptor, in the set to read.
    Select(usize),
    /// With its entry's data.
    Epoll(SocketId, u64),
}

fn involvement(task: &Task, call: Syscall) -> Option<Involvement> {
    let [first, second, ..] = call.args;
    let failed = |fd: i32| {
        let real = task.stat_descriptor(Fd(fd)).ok()?;
        let id = Some(SocketId(real.ino)).filter(|_| real.mode & libc::S_IFMT == libc::S_IFSOCK)?;
        watches(task).iter().any(|watch| watch.socket == id).then_some(id)
    };
    if call.is_among(&[Sysno::read, Sysno::readv, Sysno::recvfrom]) {
        failed(low_i32(first)).map(Involvement::Read)
    } else if call.is_among(POLLS) {
        let count = Some(to_usize(second)).filter(|&count| count <= MAX_DESCRIPTORS)?;
        let entries: Vec<[i32; 2]> = task.memory().read_array(Address(first).cast(), count).ok()?;
        entries.iter().position(|&[fd, _]| failed(fd).is_some()).map(Involvement::Poll)
    } else if call.is_among(SELECTS) {
        let count = usize::try_from(low_i32(first)).ok().filter(|&it| it <= MAX_DESCRIPTORS)?;
        let set = task.memory().read_bytes(Address(second), select_bytes(first)).ok()?;
        let mut asked = (0..count).filter(|fd| set[fd / 8] & 1 << (fd % 8) != 0);
        asked.find(|&fd| failed(low_i32(fd as u64)).is_some()).map(Involvement::Select)
    } else if call.is_among(EPOLL_WAITS) || call.is(Sysno::epoll_pwait2) {
        let info = task.descriptor_info(Fd(low_i32(first))).ok()?;
        let watches = watches(task);
        let is_due = |id| watches.iter().any(|watch| watch.socket == id && !watch.has_told_epoll);
        let (socket, data) = info.all("tfd").filter_map(epoll_entry).find(|(id, _)| is_due(*id))?;
        Some(Involvement::Epoll(socket, data))
    } else {
        None
    }
}

/// The size of a set of `count` descriptors, which the kernel takes in words.
fn select_bytes(count: u64) -> usize {
    to_usize(u64::from(low_i32(count).cast_unsigned()).div_ceil(64) * 8)
}

/// The inode and data of an armed entry: `5 events: 19 data: 5  pos:0 ino:61af sdev:8`.
fn epoll_entry(line: &str) -> Option<(SocketId, u64)> {
    let field = |name: &str| {
        u64::from_str_radix(line.split_once(name)?.1.split_whitespace().next()?, 16).ok()
    };
    let is_armed = field("events:")? & u64::from(libc::EPOLLERR.cast_unsigned()) != 0;
    is_armed.then_some((SocketId(field("ino:")?), field("data:")?))
}
