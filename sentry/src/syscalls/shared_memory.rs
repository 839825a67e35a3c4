//! System V shared memory.

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use syscalls::Sysno;
use vfs::Time;
use zerocopy::{Immutable, IntoBytes};

use super::call::Call;
use crate::abi::Address;
use crate::abi::numbers::register;
use crate::host;
use crate::host::page_size;
use crate::ipc::{Permissions, READ, Segment, WRITE};
use crate::task::{InjectedCall, Outcome, Reply, mappings};

/// The kernel's `shmid64_ds`.
#[repr(C)]
#[derive(IntoBytes, Immutable)]
struct Status {
    permissions: Permissions,
    size: u64,
    /// Of the last attach, detach and change.
    times: [i64; 3],
    creator: i32,
    last_user: i32,
    attachments: u64,
    unused: [u64; 2],
}

pub fn shmget(call: &Call, key: i32, size: u64, flags: i32) -> Result<Reply> {
    if flags & libc::SHM_HUGETLB != 0 {
        return Err(Errno::ENOMEM);
    }
    let make = || Segment::new(size, call.task.process.pid);
    let id = call.services.ipc.segments.lock().get(
        &call.identity,
        (key, flags),
        |old| size <= old.size,
        make,
    )?;
    Ok(Reply::Value(id.into()))
}

pub fn shmat(call: &Call, id: i32, Address(address): Address, flags: i32) -> Result<Reply> {
    let has = |flag| flags & flag != 0;
    let address = if has(libc::SHM_RND) { address - address % page_size() } else { address };
    let (wanted, access, protection) = match has(libc::SHM_RDONLY) {
        true => (READ, OFlag::O_RDONLY, libc::PROT_READ),
        false => (READ | WRITE, OFlag::O_RDWR, libc::PROT_READ | libc::PROT_WRITE),
    };
    let protection = protection | if has(libc::SHM_EXEC) { libc::PROT_EXEC } else { 0 };
    let placement = match (address, has(libc::SHM_REMAP)) {
        (0, false) => 0,
        (0, true) => return Err(Errno::EINVAL),
        (_, false) => libc::MAP_FIXED_NOREPLACE,
        (_, true) => libc::MAP_FIXED,
    };
    let mut segments = call.services.ipc.segments.lock();
    let segment = &mut segments.access(id, &call.identity, wanted)?.inner;
    let (file, size) = (host::reopen(&segment.file, access)?, segment.size);
    segment.last_use = (call.task.process.pid.as_raw(), Time::now().seconds);
    drop(segments);

    let fd = call.add_descriptor(file, true)?;
    let args = [
        address,
        size,
        register(protection),
        register(libc::MAP_SHARED | placement),
        register(fd.0),
        0,
    ];
    Ok(Reply::Inject(InjectedCall::new(Sysno::mmap, args).then(move |_, mapped| {
        let mapped =
            mapped.map_err(|errno| if errno == Errno::EEXIST { Errno::EINVAL } else { errno });
        Outcome::Inject(InjectedCall::close_then_return(fd, mapped))
    })))
}

pub fn shmdt(call: &Call, Address(start): Address) -> Result<Reply> {
    let maps = call.task.read_proc("maps")?;
    // mprotect may have split the attachment.
    let pieces = mappings(&maps).filter(|piece| {
        Segment::is_mapped_by(piece) && start.wrapping_add(piece.offset) == piece.start
    });
    let end = pieces.fold(start, |end, piece| if piece.start == end { piece.end } else { end });
    match end - start {
        0 => Err(Errno::EINVAL),
        length => Ok(Reply::Inject(InjectedCall::new(Sysno::munmap, [start, length]))),
    }
}

pub fn shmctl(call: &Call, id: i32, command: i32, buffer: Address) -> Result<Reply> {
    let (segments, tasks) = (&call.services.ipc.segments, call.services.tasks);
    segments.drop_removed(tasks);
    match command {
        libc::IPC_RMID => {
            segments.lock().owned(id, &call.identity)?.mark_removed();
            segments.drop_removed(tasks);
        }
        libc::IPC_SET => {
            let new = call.memory().read(buffer.cast())?;
            segments.lock().owned(id, &call.identity)?.set_permissions(&new);
        }
        libc::IPC_STAT => {
            let mut segments = segments.lock();
            let object = segments.access(id, &call.identity, READ)?;
            let Segment { size, creator, last_use: (last_user, attached), .. } = object.inner;
            let status = Status {
                permissions: object.permissions,
                size,
                times: [attached, 0, object.changed],
                creator: creator.as_raw(),
                last_user,
                attachments: object.inner.attachments(tasks),
                unused: [0; 2],
            };
            call.memory().write(buffer.cast(), &status)?;
        }
        _ => return Err(Errno::EINVAL),
    }
    Ok(Reply::OK)
}
