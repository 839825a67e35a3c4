//! `ioctl` and `fcntl`: which requests pass, and what becomes of the others.

use std::sync::atomic::Ordering::Relaxed;

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use syscalls::Sysno;
use vfs::Opened;

use super::call::Call;
use super::{inotify, locks, signals};
use crate::abi::numbers::{low_i32, low_u32, register};
use crate::abi::{Address, F_GETSIG, F_SETSIG, Fd};
use crate::devfs;
use crate::fd::{Family, LAST_LABEL};
use crate::task::{InjectedCall, Reply};

/// These act on the descriptor alone, or on a terminal, and every terminal that the guest can hold
/// is its own. TIOCSTI, TIOCLINUX, TIOCSETD and TIOCCONS are not among them.
#[rustfmt::skip]
pub const PASSED_IOCTLS: &[libc::Ioctl] = {
    use libc::*;
    &[
        TCGETS, FIOCLEX, FIONBIO, TIOCGWINSZ, FIONCLEX, FIOASYNC, TCSETS, TCSETSW, TCSETSF,
        TCGETS2, TCSETS2, TCSETSW2, TCSETSF2, TCFLSH, TCXONC, TCSBRK, TCSBRKP, TIOCSWINSZ, TIOCGPGRP,
        TIOCSPGRP, TIOCSCTTY, TIOCNOTTY, TIOCGSID, TIOCOUTQ, TIOCEXCL, TIOCNXCL, TIOCGETD, TIOCPKT,
        TIOCGPTN, TIOCSPTLCK,
    ]
};

const F_SETOWN_EX: i32 = 15;
const F_GETOWN_EX: i32 = 16;

/// These act on the descriptor, a pipe or a memory file, and never on a file of the host's.
#[rustfmt::skip]
pub const PASSED_FCNTLS: &[i32] = {
    use libc::*;
    &[
        F_SETFD, F_GETFD, F_SETFL, F_GETOWN, F_GETOWN_EX,
        F_GETPIPE_SZ, F_SETPIPE_SZ, F_ADD_SEALS, F_GET_SEALS, F_GETLEASE,
    ]
};

pub fn ioctl(call: &Call, fd: Fd, request: u64, argument: u64) -> Result<Reply> {
    let descriptor = call.descriptor(fd)?.opened()?;
    match libc::Ioctl::from(low_u32(request)) {
        libc::FIONREAD => inotify::queued_bytes(call, fd, Address(argument).cast()),
        libc::TIOCGPTPEER if devfs::is_master(&descriptor.real) => open_peer(call, fd, argument),
        libc::FICLONE | libc::FICLONERANGE => Err(Errno::EOPNOTSUPP),
        libc::TIOCSTI => Err(Errno::EIO),
        0x8900..=0x89ff => {
            super::net::interface_ioctl(call, fd, low_u32(request), Address(argument))
        }
        _ => Err(Errno::ENOTTY),
    }
}

fn open_peer(call: &Call, master: Fd, flags: u64) -> Result<Reply> {
    let number = call.task.descriptor_info(master)?.number("tty-index", 10).map(low_u32);
    let slave =
        number.and_then(|number| call.services.terminals.by_number(number)).ok_or(Errno::EIO)?;
    call.install(Opened::Foreign(slave), OFlag::from_bits_truncate(low_i32(flags)))
}

pub fn fcntl(call: &Call, fd: Fd, command: i32, argument: u64) -> Result<Reply> {
    let lock = Address(argument).cast();
    match command {
        libc::F_GETLK => locks::test(call, fd, Family::Posix, lock),
        libc::F_OFD_GETLK => locks::test(call, fd, Family::Description, lock),
        libc::F_SETLK | libc::F_SETLKW => {
            locks::set(call, fd, Family::Posix, lock, command == libc::F_SETLKW)
        }
        libc::F_OFD_SETLK | libc::F_OFD_SETLKW => {
            locks::set(call, fd, Family::Description, lock, command == libc::F_OFD_SETLKW)
        }
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => {
            inotify::dupfd(call, fd, command, low_u32(argument))
        }
        // Safe to continue: with the shortcut's mark, the filter passes it.
        libc::F_GETFL => {
            let path_flags = call.descriptor(fd)?.path_flags();
            Ok(path_flags.map_or(Reply::Continue, |flags| Reply::Value(flags.bits().into())))
        }
        // Safe on any descriptor: the owner is in a register, and is checked.
        libc::F_SETOWN => signals::continue_on_owner(call, low_i32(argument)),
        F_GETSIG | F_SETSIG => {
            io_signal(call, fd, (command == F_SETSIG).then(|| low_i32(argument)))
        }
        F_SETOWN_EX => set_owner_from_memory(call, fd, Address(argument)),
        _ => call.descriptor(fd)?.opened().and(Err(Errno::EINVAL)),
    }
}

/// A directory's real signal is its label, so the sentry keeps the guest's. Safe on any descriptor:
/// at worst the guest changes a label, and misleads its own shortcut.
fn io_signal(call: &Call, fd: Fd, new: Option<i32>) -> Result<Reply> {
    let descriptor = call.descriptor(fd)?.opened()?;
    let new =
        new.map(|new| u8::try_from(new).ok().filter(|&it| it <= LAST_LABEL).ok_or(Errno::EINVAL));
    match (descriptor.directory(), new.transpose()?) {
        (Some(directory), None) => return Ok(Reply::Value(directory.signal.load(Relaxed).into())),
        (Some(directory), Some(new)) => {
            directory.signal.store(new, Relaxed);
            return Ok(Reply::OK);
        }
        (None, Some(new)) => call.files().directories.retire_label(new),
        (None, None) => {}
    }
    Ok(Reply::Continue)
}

/// Runs as F_SETOWN, which has the owner where the guest cannot change it.
fn set_owner_from_memory(call: &Call, fd: Fd, owner: Address) -> Result<Reply> {
    let owner = match call.memory().read::<[i32; 2]>(owner.cast())? {
        [1, process @ 0..=i32::MAX] => process,
        [2, group @ 0..=i32::MAX] => -group,
        _ => return Err(Errno::EINVAL),
    };
    Ok(Reply::Inject(InjectedCall::new(Sysno::fcntl, [fd.0, libc::F_SETOWN, owner].map(register))))
}
