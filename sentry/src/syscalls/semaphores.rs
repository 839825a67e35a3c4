//! System V semaphores.

use std::time::{Duration, Instant};

use nix::Result;
use nix::errno::Errno;
use nix::unistd::Pid;
use zerocopy::IntoBytes;

use super::call::Call;
use crate::abi::numbers::low_i32;
use crate::abi::{Address, Pointer};
use crate::arch;
use crate::ipc::{MAX_VALUE, Operation, READ, SemaphoreSet, Semaphores, WRITE};
use crate::task::Reply;

/// Linux's own defaults.
const MAX_SEMAPHORES: usize = 32000;
const MAX_OPERATIONS: usize = 500;

/// A parked `semop`, which counts as a waiter until this is dropped.
struct Waiting {
    table: &'static Semaphores,
    id: i32,
    tid: Pid,
    until: Option<Instant>,
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.table.stop_waiting(self.id, self.tid);
    }
}

pub fn semget(call: &Call, key: i32, count: i32, flags: i32) -> Result<Reply> {
    let count = usize::try_from(count)
        .ok()
        .filter(|&count| count <= MAX_SEMAPHORES)
        .ok_or(Errno::EINVAL)?;
    let make = || if count > 0 { Ok(SemaphoreSet::new(count)) } else { Err(Errno::EINVAL) };
    let fits = |old: &SemaphoreSet| count <= old.semaphores.len();
    Ok(Reply::Value(
        call.services.ipc.semaphores.lock().get(&call.identity, (key, flags), fits, make)?.into(),
    ))
}

pub fn semop(call: &Call, id: i32, operations: Pointer<Operation>, count: u32) -> Result<Reply> {
    semtimedop(call, id, operations, count, Address(0).cast())
}

pub fn semtimedop(
    call: &Call,
    id: i32,
    operations: Pointer<Operation>,
    count: u32,
    timeout: Pointer<[u64; 2]>,
) -> Result<Reply> {
    let operations = match count as usize {
        0 => Err(Errno::EINVAL),
        count @ ..=MAX_OPERATIONS => call.memory().read_array(operations, count),
        _ => Err(Errno::E2BIG),
    }?;
    let earlier = call.take_progress::<Waiting>().map(|waiting| waiting.until);
    let until = earlier.map_or_else(|| deadline(call, timeout), Ok)?;
    let wanted =
        if operations.iter().any(|operation| operation.change != 0) { WRITE } else { READ };

    let (table, tid) = (&call.services.ipc.semaphores, call.task.tid);
    let mut sets = table.lock();
    let set = match sets.access(id, &call.identity, wanted) {
        Err(Errno::EINVAL) if earlier.is_some() => return Err(Errno::EIDRM),
        other => &mut other?.inner,
    };
    let Some(blocked) = set.operate(call.task.process.pid, &operations)? else {
        return Ok(Reply::OK);
    };
    if until.is_some_and(|until| until <= Instant::now()) {
        return Err(Errno::EAGAIN);
    }
    set.add_waiter(tid, blocked, call.waker());
    drop(sets);
    call.keep_progress(Waiting { table, id, tid, until });
    Ok(Reply::Park { until })
}

fn deadline(call: &Call, timeout: Pointer<[u64; 2]>) -> Result<Option<Instant>> {
    match call.memory().read_optional(timeout)? {
        None => Ok(None),
        Some([seconds, nanos @ ..1_000_000_000]) if seconds.cast_signed() >= 0 => {
            Ok(Instant::now()
                .checked_add(Duration::from_secs(seconds) + Duration::from_nanos(nanos)))
        }
        Some(_) => Err(Errno::EINVAL),
    }
}

pub fn semctl(call: &Call, id: i32, index: i32, command: i32, argument: u64) -> Result<Reply> {
    let (mut sets, who, buffer) =
        (call.services.ipc.semaphores.lock(), &*call.identity, Address(argument));
    match command {
        libc::IPC_RMID => {
            sets.owned(id, who)?.inner.wake_all();
            sets.remove(id);
        }
        libc::IPC_SET => sets.owned(id, who)?.set_permissions(&call.memory().read(buffer.cast())?),
        libc::IPC_STAT => {
            let set = sets.access(id, who, READ)?;
            let count = (set.inner.semaphores.len() as u64).cast_signed();
            let rest = arch::semid_tail(set.inner.last_operation, set.changed, count);
            call.memory()
                .write_bytes(buffer, &[set.permissions.as_bytes(), rest.as_bytes()].concat())?;
        }
        libc::SETVAL | libc::SETALL => {
            assign(call, &mut sets.access(id, who, WRITE)?.inner, command, index, argument)?
        }
        _ => return read(call, &sets.access(id, who, READ)?.inner, command, index, buffer),
    }
    Ok(Reply::OK)
}

fn checked_index(set: &SemaphoreSet, index: i32) -> Result<usize> {
    usize::try_from(index).ok().filter(|&index| index < set.semaphores.len()).ok_or(Errno::EINVAL)
}

fn assign(
    call: &Call,
    set: &mut SemaphoreSet,
    command: i32,
    index: i32,
    argument: u64,
) -> Result<()> {
    let (first, values) = match command {
        libc::SETALL => {
            (0, call.memory().read_array(Address(argument).cast(), set.semaphores.len())?)
        }
        _ => (
            checked_index(set, index)?,
            vec![u16::try_from(low_i32(argument)).map_err(|_| Errno::ERANGE)?],
        ),
    };
    if values.iter().any(|&value| value > MAX_VALUE) {
        return Err(Errno::ERANGE);
    }
    (first..)
        .zip(values)
        .for_each(|(index, value)| set.assign(call.task.process.pid, index, value));
    Ok(())
}

fn read(
    call: &Call,
    set: &SemaphoreSet,
    command: i32,
    index: i32,
    buffer: Address,
) -> Result<Reply> {
    if command == libc::GETALL {
        let values: Vec<_> = set.semaphores.iter().map(|semaphore| semaphore.value).collect();
        return call.memory().write_bytes(buffer, values.as_bytes()).map(|()| Reply::OK);
    }
    let index = checked_index(set, index)?;
    match command {
        libc::GETVAL => Ok(Reply::Value(set.semaphores[index].value.into())),
        libc::GETPID => Ok(Reply::Value(set.semaphores[index].last_process.into())),
        libc::GETNCNT | libc::GETZCNT => {
            Ok(Reply::count(set.waiting(index, command == libc::GETZCNT)))
        }
        _ => Err(Errno::EINVAL),
    }
}
