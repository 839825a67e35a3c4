//! Pseudo-terminals. They are real, but `/dev/pts` shows only those that the sandbox made or was
//! given, and each is opened through a handle, so a number that the host reused reaches nothing.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use parking_lot::Mutex;
use syscalls::Sysno;
use vfs::{Caller, Kind, Node, Stat};

use crate::abi::Fd;
use crate::abi::numbers::register;
use crate::fd::{self, Body, Folder, Synthetic, number_named};
use crate::host::{self, id_of, open_host_file, open_without_blocking, rights, stat_file};
use crate::task::{InjectedCall, Outcome, PendingCall, Reply};

/// The host has a few thousand for all its users. The next fails with ENOSPC.
const MAX_TERMINALS: usize = 256;
const SLAVE_MAJOR: u32 = 136;

#[derive(Default)]
pub struct Terminals(Mutex<BTreeMap<u32, Terminal>>);

struct Terminal {
    handle: Arc<OwnedFd>,
    node: Node,
}

pub fn is_master(real: &Stat) -> bool {
    Kind::of_mode(real.mode) == Some(Kind::CharDevice) && real.rdev == libc::makedev(5, 2)
}

fn slave_number(device: u64) -> Option<u32> {
    (libc::major(device) == SLAVE_MAJOR).then(|| libc::minor(device))
}

impl Terminals {
    /// The numbers of those whose master is still open.
    fn numbers(&self) -> Vec<u32> {
        let mut all = self.0.lock();
        all.retain(|_, terminal| stat_file(&terminal.handle).is_ok_and(|stat| stat.nlink > 0));
        all.keys().copied().collect()
    }

    pub fn by_number(&self, number: u32) -> Option<Node> {
        let all = self.0.lock();
        let terminal = all.get(&number)?;
        (stat_file(&terminal.handle).ok()?.nlink > 0).then(|| terminal.node.clone())
    }

    fn adopt(&self, call: &PendingCall, handle: OwnedFd) -> Result<()> {
        let (real, handle) = (stat_file(&handle)?, Arc::new(handle));
        let number = slave_number(real.rdev).ok_or(Errno::ENODEV)?;
        let held = handle.clone();
        let open = move |_: &PendingCall, flags| {
            open_without_blocking(flags, |flags| host::reopen(&held, flags))
        };
        let stat = Stat { uid: call.identity.files.uid, ..real };
        let node = Synthetic::new(format!("/dev/pts/{number}"), stat, Body::File(Box::new(open)))
            .into_node();
        self.0.lock().insert(number, Terminal { handle, node });
        Ok(())
    }

    pub(super) fn open_master(&self, call: &PendingCall, flags: OFlag) -> Result<OwnedFd> {
        if self.numbers().len() >= MAX_TERMINALS {
            return Err(Errno::ENOSPC);
        }
        let master = open_without_blocking(flags, |flags| open_host_file("/dev/ptmx", flags))?;
        self.adopt(call, host::terminal_slave(master.as_fd(), libc::O_PATH)?)?;
        Ok(master)
    }

    fn open_controlling(&self, call: &PendingCall, flags: OFlag) -> Result<OwnedFd> {
        let number = slave_number(call.task.stat()?.terminal());
        let node = number.and_then(|number| self.by_number(number));
        node.as_ref().and_then(Synthetic::of).ok_or(Errno::ENXIO)?.open(call, flags)
    }

    /// `/dev/tty` and `/dev/pts`.
    pub(super) fn nodes(&'static self) -> [Synthetic; 2] {
        let open = move |call: &PendingCall, flags| self.open_controlling(call, flags);
        let mut controlling = Synthetic::generated("/dev/tty", 0o666, Body::File(Box::new(open)));
        controlling.stat.mode = libc::S_IFCHR | 0o666;
        controlling.stat.rdev = libc::makedev(5, 0);
        [controlling, Synthetic::folder("/dev/pts", Slaves(self))]
    }
}

impl fd::Terminals for Terminals {
    fn node_of(&self, real: &Stat) -> Option<Node> {
        let node = self.0.lock().get(&slave_number(real.rdev)?)?.node.clone();
        (id_of(&Synthetic::of(&node)?.stat) == id_of(real)).then_some(node)
    }

    fn adopt_if_terminal(&self, call: &PendingCall, file: BorrowedFd<'_>) {
        if stat_file(file).is_ok_and(|real| slave_number(real.rdev).is_some()) {
            _ = host::reopen(file, OFlag::O_PATH).and_then(|handle| self.adopt(call, handle));
        }
    }

    /// A session leader without a terminal acquires the one that it opens, in its own thread.
    fn opened(&self, call: &PendingCall, fd: Fd, flags: OFlag) -> Reply {
        let wanted = !flags.contains(OFlag::O_NOCTTY) && rights(flags).0;
        let pid = call.task.process.pid;
        if !wanted
            || !call.task.stat().is_ok_and(|stat| stat.session() == pid && stat.terminal() == 0)
        {
            return fd.into();
        }
        let acquire = InjectedCall::new(Sysno::ioctl, [register(fd.0), libc::TIOCSCTTY, 0]);
        Reply::Inject(acquire.then(move |_, _| Outcome::Return(Ok(fd.0.into()))))
    }
}

struct Slaves(&'static Terminals);

impl Folder for Slaves {
    fn names(&self, _: &Caller) -> Result<Vec<Vec<u8>>> {
        Ok(self.0.numbers().iter().map(|number| number.to_string().into()).collect())
    }

    fn child(&self, _: &Caller, name: &[u8], _: Vec<u8>) -> Result<Node> {
        let number = number_named(name).map(i32::cast_unsigned);
        number.and_then(|number| self.0.by_number(number)).ok_or(Errno::ENOENT)
    }
}
