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

use crate::abi::numbers::register;
use crate::call::{Call, Diversion, Fd, Outcome, Reply};
use crate::files::{self, Body, Folder, Special, id_of, open_at_once, stat_file};
use crate::host;
use crate::sandbox::Sandbox;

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

    /// The node of the slave that has this real status.
    pub fn node_of(&self, real: &Stat) -> Option<Node> {
        let node = self.0.lock().get(&slave_number(real.rdev)?)?.node.clone();
        (id_of(&Special::of(&node)?.stat) == id_of(real)).then_some(node)
    }

    pub fn adopt_if_terminal(&self, call: &Call, file: BorrowedFd<'_>) {
        if stat_file(file).is_ok_and(|real| slave_number(real.rdev).is_some()) {
            _ = call
                .sandbox
                .files
                .reopen(file, OFlag::O_PATH)
                .and_then(|handle| self.adopt(call, handle));
        }
    }

    fn adopt(&self, call: &Call, handle: OwnedFd) -> Result<()> {
        let (real, handle) = (stat_file(&handle)?, Arc::new(handle));
        let number = slave_number(real.rdev).ok_or(Errno::ENODEV)?;
        let held = handle.clone();
        let open = move |call: &Call, flags| {
            open_at_once(flags, |flags| call.sandbox.files.reopen(&held, flags))
        };
        let stat = Stat { uid: call.identity.files.uid, ..real };
        let node = Special::new(format!("/dev/pts/{number}"), stat, Body::File(Box::new(open)))
            .into_node();
        self.0.lock().insert(number, Terminal { handle, node });
        Ok(())
    }

    fn open_master(call: &Call, flags: OFlag) -> Result<OwnedFd> {
        let terminals = &call.sandbox.terminals;
        if terminals.numbers().len() >= MAX_TERMINALS {
            return Err(Errno::ENOSPC);
        }
        let master = open_at_once(flags, |flags| files::open_host_file("/dev/ptmx", flags))?;
        terminals.adopt(call, host::terminal_slave(master.as_fd(), libc::O_PATH)?)?;
        Ok(master)
    }

    fn open_controlling(call: &Call, flags: OFlag) -> Result<OwnedFd> {
        let number = slave_number(call.task.stat()?.terminal());
        let node = number.and_then(|number| call.sandbox.terminals.by_number(number));
        node.as_ref().and_then(Special::of).ok_or(Errno::ENXIO)?.open(call, flags)
    }
}

/// A session leader without a terminal acquires the one that it opens, in its own thread.
pub fn become_controlling(call: &Call, fd: Fd, flags: OFlag) -> Option<Reply> {
    let wanted = !flags.contains(OFlag::O_NOCTTY) && files::rights(flags).0;
    let stat = wanted.then(|| call.task.stat().ok())??;
    (stat.session() == call.task.process.pid && stat.terminal() == 0).then(|| {
        let acquire = Diversion::new(Sysno::ioctl, [register(fd.0), libc::TIOCSCTTY, 0]);
        Reply::Divert(acquire.then(move |_, _| Outcome::Return(Ok(fd.0.into()))))
    })
}

pub fn nodes(sandbox: &'static Sandbox) -> impl Iterator<Item = Special> {
    let master = super::device("/dev/ptmx", Body::File(Box::new(Terminals::open_master)));
    let mut controlling =
        Special::made_up("/dev/tty", 0o666, Body::File(Box::new(Terminals::open_controlling)));
    (controlling.stat.mode, controlling.stat.rdev) = (libc::S_IFCHR | 0o666, libc::makedev(5, 0));
    master.into_iter().chain([controlling, Special::folder("/dev/pts", Slaves(&sandbox.terminals))])
}

struct Slaves(&'static Terminals);

impl Folder for Slaves {
    fn names(&self, _: &Caller) -> Result<Vec<Vec<u8>>> {
        Ok(self.0.numbers().iter().map(|number| number.to_string().into()).collect())
    }

    fn child(&self, _: &Caller, name: &[u8], _: Vec<u8>) -> Result<Node> {
        let number = crate::procfs::number_named(name).map(i32::cast_unsigned);
        number.and_then(|number| self.0.by_number(number)).ok_or(Errno::ENOENT)
    }
}
