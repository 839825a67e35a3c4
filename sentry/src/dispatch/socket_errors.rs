//! Brings a datagram socket's error to the reads, writes and waits that the kernel answers.
//!
//! The guest's descriptor is a unix socket, on which nobody can set an error. So until the error is
//! taken, the threads that hold the socket are watched: they stop at each call. A transfer on the
//! socket fails at its start. A wait for it may not sleep, and gets the error if it finds nothing.
//!
//! Lock order: a task's [`Watch`], its process's [`Failed`], the network's, the [`holders`]'.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use netstack::{Network, SocketId};
use nix::errno::Errno;
use nix::unistd::Pid;
use parking_lot::{Mutex, MutexGuard};
use syscalls::Sysno::{self, read, readv, recvfrom, sendto, write, writev};

use crate::abi::numbers::{low_i32, to_usize};
use crate::abi::{Address, Fd, Syscall, asks_for_restart, encode};
use crate::arch::{self, EPOLL_WAITS, POLLS, SELECTS};
use crate::host::thread_time;
use crate::platform::{Entry, TracerHandle};
use crate::syscalls::net::holders;
use crate::task::{Process, Task, Tasks};

/// Being watched takes at most this fraction of a thread's time, since it may never ask.
const WATCH_SHARE: u32 = 20;
/// How far a thread may overdraw that share. It then runs unwatched for as long.
const MAX_DEBT: Duration = Duration::from_millis(100);
/// About what one stop costs the thread.
const STOP_COST: Duration = Duration::from_micros(15);
/// The most descriptors that are read from a call: Linux's default for `nr_open`.
const MAX_DESCRIPTORS: usize = 1 << 20;

/// A process's sockets that have an error, or had one. Each says whether epoll was told, which
/// happens once, since an entry that is edge-triggered or one-shot must not fire again.
#[derive(Default)]
struct Failed(Mutex<BTreeMap<SocketId, bool>>);

fn failed(process: &Process) -> MutexGuard<'_, BTreeMap<SocketId, bool>> {
    process.locals.get::<Failed>().0.lock()
}

#[derive(Default)]
struct Watch {
    state: State,
    /// When the time that watching has cost is made up for.
    paid_at: Option<Instant>,
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Unwatched,
    /// It stops at each call, and entered this one last.
    Watched(Option<Syscall>),
    /// It runs freely until then, and is then interrupted.
    Resting(Instant),
}

fn watch_of(task: &Task) -> MutexGuard<'_, Watch> {
    task.locals.get::<Mutex<Watch>>().lock()
}

impl Watch {
    fn charge(&mut self, cost: Duration) -> Instant {
        let now = Instant::now();
        *self.paid_at.insert(self.paid_at.map_or(now, |at| at.max(now)) + cost * WATCH_SHARE)
    }
}

/// Starts to watch those that hold `socket`, which has an error. `user` has used it last.
pub fn watch(tasks: &Tasks, tracer: &TracerHandle<Task>, user: Pid, socket: SocketId) {
    let mut threads = tasks.all();
    threads.retain(|task| task.process.pid == user || holders::may_hold(&task.process, socket));
    threads.iter().for_each(|task| _ = failed(&task.process).insert(socket, false));
    // An interrupt restarts the timeout of some waits, so a thread gets one only if it needs it.
    threads.retain(|task| {
        let state = watch_of(task).state;
        match state {
            State::Unwatched => true,
            State::Watched(entered) => {
                entered.is_some_and(|call| involvement(task, call, |id| id == socket).is_some())
            }
            State::Resting(until) => until <= Instant::now(),
        }
    });
    tracer.interrupt_at(threads.iter().map(|task| task.tid).collect(), Instant::now());
}

pub fn inherit(parent: &Process, child: &Task) {
    if child.is_leader() {
        holders::inherit(parent, &child.process);
        let inherited = failed(parent).clone();
        *failed(&child.process) = inherited;
    }
}

/// An exec closes sockets, and leaves the task unwatched.
pub fn executed(task: &Task, tracer: &TracerHandle<Task>) {
    holders::executed(task);
    *watch_of(task) = Watch::default();
    let mut failed = failed(&task.process);
    failed.retain(|&socket, _| holders::may_hold(&task.process, socket));
    if !failed.is_empty() {
        tracer.interrupt_at(vec![task.tid], Instant::now());
    }
}

fn has_error(network: &Network, socket: SocketId) -> bool {
    network.lock().is_ok_and(|stack| stack.has_error(socket))
}

fn has_any_error(task: &Task, network: &Network) -> bool {
    let mut failed = failed(&task.process);
    while let Some(first) = failed.first_entry().filter(|it| !has_error(network, *it.key())) {
        first.remove();
    }
    !failed.is_empty()
}

/// Whether the task, which is about to be resumed, is to stop at its next call.
pub fn is_watched(task: &Task, network: &Network, tracer: &TracerHandle<Task>) -> bool {
    let mut watch = watch_of(task);
    watch.state = match watch.state {
        State::Resting(until) if until > Instant::now() => State::Resting(until),
        _ if !has_any_error(task, network) => State::Unwatched,
        state => match (watch.charge(STOP_COST), state) {
            (paid_at, _) if paid_at > Instant::now() + MAX_DEBT => {
                tracer.interrupt_at(vec![task.tid], paid_at);
                State::Resting(paid_at)
            }
            (_, State::Watched(_)) => state,
            _ => State::Watched(None),
        },
    };
    matches!(watch.state, State::Watched(_))
}

/// What becomes of a call that a watched task is entering.
pub fn enter(task: &Task, network: &Network, call: Syscall) -> Entry {
    let call = restarted(task, call, false);
    watch_of(task).state = State::Watched(Some(call));
    match failed_involvement(task, network, call) {
        None => Entry::Run,
        Some(Involvement::Transfer(socket)) => {
            take_error(network, socket).map_or(Entry::Run, Entry::Fail)
        }
        Some(_) => Entry::RunWithoutSleeping,
    }
}

fn take_error(network: &Network, socket: SocketId) -> Option<Errno> {
    network.lock().ok()?.take_error(socket)
}

/// The result that `call` would have had with the error, if it ended with nothing to report.
pub fn amend(task: &Task, network: &Network, call: Syscall, result: i64) -> Option<i64> {
    let is_cut_short = asks_for_restart(result) || result == encode(Err(Errno::EINTR));
    let call = restarted(task, call, is_cut_short);
    let [first, second, third, fourth, ..] = call.args;
    let store =
        |address: u64, bytes: &[u8]| task.memory().write_bytes(Address(address), bytes).ok();
    let amended = match failed_involvement(task, network, call)? {
        Involvement::Transfer(socket) if is_cut_short || result == encode(Err(Errno::EAGAIN)) => {
            take_error(network, socket).map(|error| encode(Err(error)))
        }
        Involvement::Poll(index) if is_cut_short || result == 0 => {
            let events =
                index * size_of::<libc::pollfd>() + std::mem::offset_of!(libc::pollfd, revents);
            store(first + events as u64, &libc::POLLERR.to_ne_bytes()).map(|()| 1)
        }
        // Only an interrupted call leaves its sets as they were given.
        Involvement::Select(fd) if is_cut_short => {
            let mut set = vec![0; select_bytes(first)];
            for address in [third, fourth].into_iter().filter(|&address| address != 0) {
                store(address, &set)?;
            }
            set[fd / 8] = 1 << (fd % 8);
            store(second, &set).map(|()| 1)
        }
        Involvement::Epoll(socket, data) if is_cut_short || result == 0 => {
            failed(&task.process).insert(socket, true);
            store(second, &arch::epoll_event(libc::EPOLLERR.cast_unsigned(), data)).map(|()| 1)
        }
        _ => None,
    };
    // The call that takes the error comes next, and must not find the thread resting.
    amended.inspect(|_| *watch_of(task) = Watch::default())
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
    Transfer(SocketId),
    /// The socket's place in the array.
    Poll(usize),
    /// Its descriptor, in the set to read.
    Select(usize),
    /// With its entry's data.
    Epoll(SocketId, u64),
}

/// How `call` concerns a socket with an error. Finding out is charged to the task.
fn failed_involvement(task: &Task, network: &Network, call: Syscall) -> Option<Involvement> {
    let started = has_any_error(task, network).then(thread_time)?;
    let found = involvement(task, call, |socket| has_error(network, socket));
    watch_of(task).charge(thread_time().saturating_sub(started));
    found
}

fn involvement(
    task: &Task,
    call: Syscall,
    is_wanted: impl Fn(SocketId) -> bool,
) -> Option<Involvement> {
    let [first, second, ..] = call.args;
    let wanted = |fd: i32| {
        let real = task.stat_descriptor(Fd(fd)).ok()?;
        Some(SocketId(real.ino))
            .filter(|&id| real.mode & libc::S_IFMT == libc::S_IFSOCK && is_wanted(id))
    };
    if call.is_among(&[read, readv, recvfrom, write, writev, sendto]) {
        wanted(low_i32(first)).map(Involvement::Transfer)
    } else if call.is_among(POLLS) {
        let count = Some(to_usize(second)).filter(|&count| count <= MAX_DESCRIPTORS)?;
        let entries: Vec<[i32; 2]> = task.memory().read_array(Address(first).cast(), count).ok()?;
        entries.iter().position(|&[fd, _]| wanted(fd).is_some()).map(Involvement::Poll)
    } else if call.is_among(SELECTS) {
        let count = usize::try_from(low_i32(first)).ok().filter(|&it| it <= MAX_DESCRIPTORS)?;
        let set = task.memory().read_bytes(Address(second), select_bytes(first)).ok()?;
        let mut asked = (0..count).filter(|fd| set[fd / 8] & 1 << (fd % 8) != 0);
        asked.find(|&fd| wanted(low_i32(fd as u64)).is_some()).map(Involvement::Select)
    } else if call.is_among(EPOLL_WAITS) || call.is(Sysno::epoll_pwait2) {
        let mut due = failed(&task.process).clone();
        due.retain(|&id, is_told| !*is_told && is_wanted(id));
        // The kernel takes long to list the entries, which would use up the thread's share.
        let info = (!due.is_empty()).then(|| task.descriptor_info(Fd(low_i32(first))))?.ok()?;
        let mut entries = info.all("tfd").filter_map(epoll_entry);
        let (socket, data) = entries.find(|(id, _)| due.contains_key(id))?;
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
