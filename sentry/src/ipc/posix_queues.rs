//! POSIX message queues.
//!
//! A queue's descriptor is an open file of a pipe, so the kernel keeps its flags and polls it. The
//! sentry keeps the pipe empty, partly filled or full, as the queue is.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::unistd::{pipe2, read, write};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use vfs::FileId;

use super::table::{Permissions, READ, WRITE};
use super::waiters::Waiters;
use crate::abi::Fd;
use crate::host::{self, rights};
use crate::task::{Identity, Process};

/// Linux's defaults for `queues_max`, `msg_max`, `msgsize_max` and `RLIMIT_MSGQUEUE`.
const MAX_QUEUES: usize = 256;
const DEFAULT_SIZE: QueueSize = QueueSize { messages: 10, message_bytes: 8192 };
const MAX_BYTES: usize = 819_200;
/// What Linux charges for each message beside its text.
const MESSAGE_OVERHEAD: usize = 96;

#[derive(Clone, Copy)]
pub struct QueueSize {
    pub messages: usize,
    pub message_bytes: usize,
}

impl QueueSize {
    fn bytes(self) -> usize {
        self.message_bytes.saturating_add(MESSAGE_OVERHEAD).saturating_mul(self.messages)
    }
}

/// How a process is told of a message that comes to an empty queue.
pub enum Notice {
    Nothing,
    Signal {
        signal: i32,
        value: u64,
    },
    /// libc's helper thread waits for this on a netlink socket.
    Cookie(netstack::SocketId, [u8; 32]),
}

pub struct Subscriber {
    pub process: Arc<Process>,
    pub notice: Notice,
    /// Its descriptors of the queue. Closing any of them ends the subscription.
    pub descriptors: Vec<Fd>,
}

pub struct PosixQueue {
    pub id: FileId,
    pub size: QueueSize,
    pub receivers: Waiters,
    pub senders: Waiters,
    pub state: Mutex<QueueState>,
    permissions: Permissions,
    pipe: (OwnedFd, OwnedFd),
}

#[derive(Default)]
pub struct QueueState {
    /// By priority, and then by age.
    messages: BTreeMap<(Reverse<u32>, u64), Vec<u8>>,
    sent: u64,
    pub subscriber: Option<Subscriber>,
}

impl QueueState {
    pub fn count(&self) -> usize {
        self.messages.len()
    }
}

impl PosixQueue {
    /// `room` is what the other queues have left of [`MAX_BYTES`].
    fn new(who: &Identity, mode: u32, size: QueueSize, room: usize) -> Result<Self> {
        let QueueSize { messages, message_bytes } = size;
        let is_small =
            messages <= DEFAULT_SIZE.messages && message_bytes <= DEFAULT_SIZE.message_bytes;
        if messages == 0 || message_bytes == 0 || !is_small && who.user.effective != 0 {
            return Err(Errno::EINVAL);
        } else if size.bytes() > room {
            return Err(Errno::EMFILE);
        }
        let pipe = pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        let (receivers, senders, state) = Default::default();
        let permissions = Permissions::new(who, 0, mode);
        Ok(Self {
            id: host::stat_file(&pipe.0)?.id(),
            size,
            receivers,
            senders,
            state,
            permissions,
            pipe,
        })
    }

    /// A descriptor for the guest.
    pub fn open(&self, flags: OFlag) -> Result<OwnedFd> {
        host::reopen(&self.pipe.0, flags & (OFlag::O_ACCMODE | OFlag::O_NONBLOCK))
    }

    /// False if the queue is full.
    pub fn send(&self, state: &mut QueueState, priority: u32, text: Vec<u8>) -> bool {
        if state.count() == self.size.messages {
            return false;
        }
        state.sent += 1;
        state.messages.insert((Reverse(priority), state.sent), text);
        self.show(state.count());
        self.receivers.wake_all();
        true
    }

    pub fn receive(&self, state: &mut QueueState) -> Option<(u32, Vec<u8>)> {
        let ((Reverse(priority), _), text) = state.messages.pop_first()?;
        if state.count() == 0 || state.count() + 1 == self.size.messages {
            while read(&self.pipe.0, &mut [0; 16384]).is_ok_and(|count| count > 0) {}
            self.show(state.count().min(1));
        }
        self.senders.wake_all();
        Some((priority, text))
    }

    /// Makes the pipe poll as a queue that has just grown to `count` messages.
    fn show(&self, count: usize) {
        if count == self.size.messages {
            while write(&self.pipe.1, &[0; 16384]).is_ok() {}
        } else if count == 1 {
            _ = write(&self.pipe.1, &[0]);
        }
    }
}

#[derive(Default)]
pub struct PosixQueues {
    named: FxHashMap<Vec<u8>, Arc<PosixQueue>>,
    /// Those without a name, which count while they are open.
    unlinked: Vec<Weak<PosixQueue>>,
}

impl PosixQueues {
    /// `mq_open`, less the descriptor. `mode` has had the umask applied.
    pub fn get(
        &mut self,
        who: &Identity,
        name: &[u8],
        flags: OFlag,
        mode: u32,
        size: Option<QueueSize>,
    ) -> Result<Arc<PosixQueue>> {
        let (reads, writes) = rights(flags);
        match self.named.get(name) {
            Some(_) if flags.contains(OFlag::O_CREAT | OFlag::O_EXCL) => Err(Errno::EEXIST),
            None if !flags.contains(OFlag::O_CREAT) => Err(Errno::ENOENT),
            _ if !reads && !writes => Err(Errno::EINVAL),
            Some(queue) => {
                let wanted = if reads { READ } else { 0 } | if writes { WRITE } else { 0 };
                queue.permissions.allow(who, wanted).map(|()| queue.clone())
            }
            None => {
                self.unlinked.retain(|queue| queue.strong_count() > 0);
                if self.named.len() + self.unlinked.len() >= MAX_QUEUES {
                    return Err(Errno::ENOSPC);
                }
                let all = self
                    .named
                    .values()
                    .cloned()
                    .chain(self.unlinked.iter().filter_map(Weak::upgrade));
                let room = MAX_BYTES - all.map(|queue| queue.size.bytes()).sum::<usize>();
                let queue =
                    Arc::new(PosixQueue::new(who, mode, size.unwrap_or(DEFAULT_SIZE), room)?);
                self.named.insert(name.into(), queue.clone());
                Ok(queue)
            }
        }
    }

    pub fn unlink(&mut self, who: &Identity, name: &[u8]) -> Result<()> {
        if !self.named.get(name).ok_or(Errno::ENOENT)?.permissions.is_owned_by(who) {
            return Err(Errno::EPERM);
        }
        self.unlinked.extend(self.named.remove(name).as_ref().map(Arc::downgrade));
        Ok(())
    }
}
