//! System V message queues.

use nix::Result;
use nix::errno::Errno;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::call::Call;
use crate::abi::{Address, Pointer};
use crate::ipc::{
    MAX_CAPACITY, MAX_MESSAGE, Message, MessageQueue, Permissions, READ, WRITE, Waiting,
};
use crate::task::Reply;

/// The kernel's `msqid64_ds`.
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
pub struct QueueStatus {
    permissions: Permissions,
    /// Of the last send, receive and change.
    times: [i64; 3],
    bytes: usize,
    count: usize,
    capacity: usize,
    /// Of the last sender and receiver.
    pids: [i32; 2],
    unused: [u64; 2],
}

pub fn msgget(call: &Call, key: i32, flags: i32) -> Result<Reply> {
    let mut queues = call.services.ipc.message_queues.lock();
    let id = queues.get(&call.identity, (key, flags), |_| true, || Ok(MessageQueue::new()))?;
    Ok(Reply::Value(id.into()))
}

/// Runs `attempt`. If that must wait, it parks the task, or under IPC_NOWAIT fails with `busy`.
fn try_or_wait<T>(
    call: &Call,
    (id, wanted): (i32, u32),
    (flags, busy): (i32, Errno),
    attempt: impl FnOnce(&mut MessageQueue) -> Result<Option<T>>,
) -> Result<Option<T>> {
    let has_waited = call.take_progress::<Waiting>().is_some();
    let mut queues = call.services.ipc.message_queues.lock();
    let queue = match queues.access(id, &call.identity, wanted) {
        Err(Errno::EINVAL) if has_waited => return Err(Errno::EIDRM),
        other => &mut other?.inner,
    };
    match attempt(queue)? {
        None if flags & libc::IPC_NOWAIT != 0 => return Err(busy),
        None => call.keep_progress(queue.waiters.add(call.task.tid, call.waker())),
        done => return Ok(done),
    }
    Ok(None)
}

pub fn msgsnd(call: &Call, id: i32, buffer: Address, length: usize, flags: i32) -> Result<Reply> {
    let kind = call.memory().read(buffer.cast())?;
    if length > MAX_MESSAGE || kind < 1 {
        return Err(Errno::EINVAL);
    }
    let text = call.memory().read_bytes(buffer.offset(size_of::<i64>()), length)?;
    let send = |queue: &mut MessageQueue| {
        Ok(queue.send(call.task.process.pid, Message { kind, text }).then_some(Reply::OK))
    };
    let sent = try_or_wait(call, (id, WRITE), (flags, Errno::EAGAIN), send)?;
    Ok(sent.unwrap_or(Reply::Park { until: None }))
}

pub fn msgrcv(
    call: &Call,
    id: i32,
    buffer: Address,
    room: i64,
    kind: i64,
    flags: i32,
) -> Result<Reply> {
    let room = usize::try_from(room).map_err(|_| Errno::EINVAL)?;
    if flags & libc::MSG_COPY != 0 {
        // As from a kernel without checkpoint and restore.
        return Err(Errno::ENOSYS);
    }
    let receive =
        |queue: &mut MessageQueue| queue.receive(call.task.process.pid, kind, room, flags);
    let Some(message) = try_or_wait(call, (id, READ), (flags, Errno::ENOMSG), receive)? else {
        return Ok(Reply::Park { until: None });
    };
    call.memory().write_bytes(buffer, &[message.kind.as_bytes(), &message.text].concat())?;
    Ok(Reply::count(message.text.len()))
}

pub fn msgctl(call: &Call, id: i32, command: i32, status: Pointer<QueueStatus>) -> Result<Reply> {
    let mut queues = call.services.ipc.message_queues.lock();
    match command {
        libc::IPC_RMID => {
            queues.owned(id, &call.identity)?.inner.waiters.wake_all();
            queues.remove(id);
        }
        libc::IPC_SET => {
            let new = call.memory().read(status)?;
            let queue = queues.owned(id, &call.identity)?;
            if new.capacity > MAX_CAPACITY {
                return Err(Errno::EPERM);
            }
            queue.set_permissions(&new.permissions);
            queue.inner.capacity = new.capacity;
            queue.inner.waiters.wake_all();
        }
        libc::IPC_STAT => {
            let queue = queues.access(id, &call.identity, READ)?;
            let MessageQueue { bytes, capacity, last_send, last_receive, .. } = queue.inner;
            let now = QueueStatus {
                permissions: queue.permissions,
                times: [last_send.time, last_receive.time, queue.changed],
                bytes,
                count: queue.inner.messages.len(),
                capacity,
                pids: [last_send.pid, last_receive.pid],
                ..QueueStatus::new_zeroed()
            };
            call.memory().write(status, &now)?;
        }
        _ => return Err(Errno::EINVAL),
    }
    Ok(Reply::OK)
}
