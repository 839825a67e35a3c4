//! POSIX message queues.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use netstack::SocketId;
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use syscalls::Sysno;

use super::call::Call;
use crate::abi::numbers::{low_i32, register};
use crate::abi::{Address, Fd, GuestPath, Mode, Pointer};
use crate::fd::{self, OpenFile};
use crate::host::{self, rights};
use crate::ipc::{Notice, PosixQueue, QueueSize, QueueState, Subscriber, Waiters, Waiting};
use crate::task::{InjectedCall, Process, Reply};

const MAX_PRIORITY: u32 = 32767;
const NAME_MAX: usize = 255;
/// The last byte of a cookie.
const WOKEN: u8 = 1;
const REMOVED: u8 = 2;

/// A `struct mq_attr`: the flags, the most messages, their size, their number, and padding.
type Attributes = [u64; 8];

fn read_name(call: &Call, name: GuestPath) -> Result<Vec<u8>> {
    match call.memory().read_path(name)? {
        name if name.is_empty() => Err(Errno::ENOENT),
        name if name.contains(&b'/') || name == b"." || name == b".." => Err(Errno::EACCES),
        name if name.len() > NAME_MAX => Err(Errno::ENAMETOOLONG),
        name => Ok(name),
    }
}

pub fn mq_open(
    call: &Call,
    name: GuestPath,
    flags: OFlag,
    mode: Mode,
    wanted: Pointer<Attributes>,
) -> Result<Reply> {
    // A negative size is as invalid as none.
    let count = |word: u64| usize::try_from(word.cast_signed()).unwrap_or(0);
    let size = call.memory().read_optional(wanted)?;
    let size =
        size.map(|words| QueueSize { messages: count(words[1]), message_bytes: count(words[2]) });
    let name = read_name(call, name)?;
    if call.task.has_no_free_descriptor() {
        return Err(Errno::EMFILE);
    }
    let mode = mode.0 & 0o777 & !call.task.fs().umask;
    let get =
        || call.services.ipc.posix_queues.lock().get(&call.identity, &name, flags, mode, size);
    let queue =
        call.files().sweeping_on(Errno::EMFILE, || call.files().sweeping_on(Errno::ENOSPC, get))?;
    let file = queue.open(flags)?;
    // The new descriptor may get the number of one that was closed.
    end_lapsed_subscription(call, &queue, &mut queue.state.lock());
    let fd = call.files().add(call, file, OpenFile::Object(queue.clone()), OFlag::O_CLOEXEC)?;
    if let Some(subscriber) = &mut queue.state.lock().subscriber
        && Arc::ptr_eq(&subscriber.process, &call.task.process)
    {
        subscriber.descriptors.push(fd);
    }
    Ok(fd.into())
}

pub fn mq_unlink(call: &Call, name: GuestPath) -> Result<Reply> {
    let name = read_name(call, name)?;
    call.services.ipc.posix_queues.lock().unlink(&call.identity, &name).map(|()| Reply::OK)
}

/// The queue behind a descriptor, and that descriptor's flags.
fn queue_of(call: &Call, fd: Fd) -> Result<(Arc<PosixQueue>, OFlag)> {
    let descriptor = call.descriptor(fd)?;
    Ok((descriptor.object().ok_or(Errno::EBADF)?, descriptor.flags(call.task)?))
}

/// When a wait ends. The guest gives that by the real-time clock.
fn deadline(call: &Call, time: Pointer<[u64; 2]>) -> Result<Option<Instant>> {
    match call.memory().read_optional(time)? {
        None => Ok(None),
        Some([seconds, nanos @ ..1_000_000_000]) if seconds.cast_signed() >= 0 => {
            let time = Duration::from_secs(seconds) + Duration::from_nanos(nanos);
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            Ok(Instant::now().checked_add(time.saturating_sub(now)))
        }
        Some(_) => Err(Errno::EINVAL),
    }
}

fn wait(call: &Call, waiters: &Waiters, flags: OFlag, until: Option<Instant>) -> Result<Reply> {
    if flags.contains(OFlag::O_NONBLOCK) {
        return Err(Errno::EAGAIN);
    } else if until.is_some_and(|until| until <= Instant::now()) {
        return Err(Errno::ETIMEDOUT);
    }
    call.keep_progress(waiters.add(call.task.tid, call.waker()));
    Ok(Reply::Park { until })
}

pub fn mq_timedsend(
    call: &Call,
    fd: Fd,
    text: Address,
    length: usize,
    priority: u32,
    time: Pointer<[u64; 2]>,
) -> Result<Reply> {
    drop(call.take_progress::<Waiting>());
    let until = deadline(call, time)?;
    if priority > MAX_PRIORITY {
        return Err(Errno::EINVAL);
    }
    let (queue, flags) = queue_of(call, fd)?;
    if !rights(flags).1 {
        return Err(Errno::EBADF);
    } else if length > queue.size.message_bytes {
        return Err(Errno::EMSGSIZE);
    }
    let text = call.memory().read_bytes(text, length)?;
    let mut state = queue.state.lock();
    if !queue.send(&mut state, priority, text) {
        return wait(call, &queue.senders, flags, until);
    }
    if state.count() == 1 && queue.receivers.is_empty() {
        end_lapsed_subscription(call, &queue, &mut state);
        state.subscriber.take().inspect(|subscriber| tell(call, subscriber, WOKEN));
    }
    Ok(Reply::OK)
}

pub fn mq_timedreceive(
    call: &Call,
    fd: Fd,
    buffer: Address,
    room: usize,
    priority_out: Pointer<u32>,
    time: Pointer<[u64; 2]>,
) -> Result<Reply> {
    let waiting = call.take_progress::<Waiting>();
    let until = deadline(call, time)?;
    let (queue, flags) = queue_of(call, fd)?;
    if !rights(flags).0 {
        return Err(Errno::EBADF);
    } else if room < queue.size.message_bytes {
        return Err(Errno::EMSGSIZE);
    }
    let mut state = queue.state.lock();
    drop(waiting);
    let Some((priority, text)) = queue.receive(&mut state) else {
        return wait(call, &queue.receivers, flags, until);
    };
    drop(state);
    call.memory().write_optional(priority_out, &priority)?;
    call.memory().write_bytes(buffer, &text).map(|()| Reply::count(text.len()))
}

pub fn mq_getsetattr(
    call: &Call,
    fd: Fd,
    new: Pointer<Attributes>,
    old: Pointer<Attributes>,
) -> Result<Reply> {
    let nonblocking = register(libc::O_NONBLOCK);
    let new = call.memory().read_optional(new)?.map(|words| words[0]);
    if new.is_some_and(|flags| flags & !nonblocking != 0) {
        return Err(Errno::EINVAL);
    }
    let (queue, flags) = queue_of(call, fd)?;
    let flags = register(flags.bits()) & nonblocking;
    let sizes = [queue.size.messages, queue.size.message_bytes, queue.state.lock().count()];
    let [most, bytes, count] = sizes.map(|size| size as u64);
    call.memory().write_optional(old, &[flags, most, bytes, count, 0, 0, 0, 0])?;
    Ok(match new.filter(|&new| new != flags) {
        Some(new) => Reply::Inject(InjectedCall::new(
            Sysno::fcntl,
            [register(fd.0), register(libc::F_SETFL), new],
        )),
        None => Reply::OK,
    })
}

/// `event` is the start of a `struct sigevent`: the value, and then the signal and the method.
pub fn mq_notify(call: &Call, fd: Fd, event: Pointer<[u64; 2]>) -> Result<Reply> {
    let notice =
        call.memory().read_optional(event)?.map(|event| read_notice(call, event)).transpose()?;
    let (queue, _) = queue_of(call, fd)?;
    let own = &call.task.process;
    let mut state = queue.state.lock();
    end_lapsed_subscription(call, &queue, &mut state);
    match notice {
        Some(_) if state.subscriber.is_some() => return Err(Errno::EBUSY),
        Some(notice) => {
            let descriptors = descriptors_of(call, own, &queue);
            state.subscriber = Some(Subscriber { process: own.clone(), notice, descriptors });
        }
        None => {
            let removed = state.subscriber.take_if(|it| Arc::ptr_eq(&it.process, own));
            removed.inspect(|subscriber| tell(call, subscriber, REMOVED));
        }
    }
    Ok(Reply::OK)
}

fn read_notice(call: &Call, [value, rest]: [u64; 2]) -> Result<Notice> {
    match (low_i32(rest >> 32), low_i32(rest)) {
        (libc::SIGEV_NONE, _) => Ok(Notice::Nothing),
        (libc::SIGEV_SIGNAL, signal @ 0..=64) => Ok(Notice::Signal { signal, value }),
        (libc::SIGEV_THREAD, socket) => {
            let socket = SocketId(call.task.stat_descriptor(Fd(socket))?.ino);
            Ok(Notice::Cookie(socket, call.memory().read(Address(value).cast())?))
        }
        _ => Err(Errno::EINVAL),
    }
}

fn descriptors_of(call: &Call, process: &Arc<Process>, queue: &PosixQueue) -> Vec<Fd> {
    let threads = call.services.tasks.threads_of(process.pid);
    let threads = threads.iter().filter(|task| Arc::ptr_eq(&task.process, process));
    // A thread that has exited shows no table.
    let table = threads.flat_map(|task| fd::read_table(task)).find(|table| !table.is_empty());
    table
        .into_iter()
        .flatten()
        .filter(|(_, real)| real.id() == queue.id)
        .map(|(fd, _)| fd)
        .collect()
}

/// Does what Linux does when the subscriber closes a descriptor of the queue, if it has.
fn end_lapsed_subscription(call: &Call, queue: &PosixQueue, state: &mut QueueState) {
    let lapsed = state.subscriber.take_if(|subscriber| {
        let open = descriptors_of(call, &subscriber.process, queue);
        open.is_empty() || subscriber.descriptors.iter().any(|fd| !open.contains(fd))
    });
    lapsed.inspect(|subscriber| tell(call, subscriber, REMOVED));
}

fn tell(call: &Call, Subscriber { process, notice, .. }: &Subscriber, why: u8) {
    match *notice {
        Notice::Nothing => {}
        Notice::Signal { .. } if why == REMOVED => {}
        Notice::Signal { signal, value } => {
            let sender = (call.task.process.pid, call.identity.user.real);
            let send = |pid| host::queue_signal(pid, signal, libc::SI_MESGQ, sender, value);
            _ = call.services.tasks.get(process.pid).map(|leader| leader.while_alive(send));
        }
        Notice::Cookie(socket, [start @ .., _]) => {
            let cookie = [&start[..], &[why]].concat();
            _ = call
                .services
                .network
                .lock()
                .map(|mut stack| stack.send_from_kernel(socket, &cookie));
        }
    }
}
