//! One instance's events on their way to the guest: a packet socket, which the guest can poll, and
//! a backlog for when that is full.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::inotify::AddWatchFlags as Mask;
use nix::sys::socket::{self, AddressFamily, MsgFlags, Shutdown, SockFlag, SockType};

use crate::{Result, host};

/// Linux's default for `max_queued_events`.
const MAX_QUEUED: usize = 16 * 1024;
/// The size of `struct inotify_event`, to a multiple of which its name is padded.
const EVENT_SIZE: usize = 16;
const LONGEST_EVENT: usize = EVENT_SIZE + host::NAME_MAX + 1;

pub struct Queue {
    pub socket: Arc<OwnedFd>,
    /// The same open file as the guest's, to take events back out of.
    guest_end: OwnedFd,
    backlog: VecDeque<Vec<u8>>,
    /// The event that was queued last.
    newest: Vec<u8>,
}

impl Queue {
    /// Returns the guest's end too.
    pub fn new(nonblocking: bool) -> Result<(Queue, OwnedFd)> {
        let mut flags = SockFlag::SOCK_CLOEXEC;
        flags.set(SockFlag::SOCK_NONBLOCK, nonblocking);
        let (ours, guest_end) =
            socket::socketpair(AddressFamily::Unix, SockType::SeqPacket, None, flags)?;
        socket::shutdown(ours.as_raw_fd(), Shutdown::Read)?;
        let guests = guest_end.try_clone().map_err(|error| host::errno(&error))?;
        let (backlog, newest) = Default::default();
        Ok((Queue { socket: Arc::new(ours), guest_end, backlog, newest }, guests))
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub fn is_nonblocking(&self) -> Result<bool> {
        let flags = fcntl(&self.guest_end, FcntlArg::F_GETFL)?;
        Ok(OFlag::from_bits_retain(flags).contains(OFlag::O_NONBLOCK))
    }

    /// The size of all unread events.
    pub fn size(&self) -> Result<usize> {
        Ok(host::unread(&self.guest_end)? + self.backlog.iter().map(Vec::len).sum::<usize>())
    }

    pub fn push(&mut self, wd: i32, mask: Mask, cookie: u32, name: &[u8]) {
        let event = match self.backlog.len() {
            ..MAX_QUEUED => encode(wd, mask, cookie, name),
            _ => encode(-1, Mask::IN_Q_OVERFLOW, 0, b""),
        };
        // Linux too merges an event into an equal one that is still unread.
        let is_merged = event == self.newest && (self.has_backlog() || self.size() != Ok(0));
        if !is_merged && self.backlog.len() <= MAX_QUEUED {
            self.newest.clone_from(&event);
            self.backlog.push_back(event);
            if self.backlog.len() == 1 {
                self.send();
            }
        }
    }

    /// Moves as much of the backlog to the socket as fits.
    pub fn send(&mut self) {
        while let Some(event) = self.backlog.front() {
            let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
            match socket::send(self.socket.as_raw_fd(), event, flags) {
                Ok(_) => drop(self.backlog.pop_front()),
                Err(Errno::EAGAIN | Errno::ENOBUFS | Errno::ENOMEM) => return,
                Err(_) => self.backlog.clear(),
            }
        }
    }

    /// Takes the oldest events that fit in `room` bytes. EINVAL if there are some and none fits.
    pub fn take(&mut self, room: usize) -> Result<Vec<u8>> {
        let mut taken = Vec::new();
        let mut event = [0; LONGEST_EVENT];
        let receive = |event: &mut [u8], flags| {
            socket::recv(self.guest_end.as_raw_fd(), event, flags | MsgFlags::MSG_DONTWAIT)
        };
        let mut is_full = false;
        while let Ok(length @ 1..) = receive(&mut event, MsgFlags::MSG_PEEK) {
            is_full = taken.len() + length > room;
            if is_full {
                break;
            }
            let length = receive(&mut event, MsgFlags::empty()).unwrap_or(0);
            taken.extend(&event[..length]);
        }
        while !is_full && let Some(event) = self.backlog.front() {
            is_full = taken.len() + event.len() > room;
            if !is_full {
                taken.extend(self.backlog.pop_front().unwrap_or_default());
            }
        }
        self.send();
        // Another thread's own read may have changed which event came after the peek.
        if is_full && taken.is_empty() || taken.len() > room {
            Err(Errno::EINVAL)
        } else {
            Ok(taken)
        }
    }
}

fn encode(wd: i32, mask: Mask, cookie: u32, name: &[u8]) -> Vec<u8> {
    let padded = if name.is_empty() { 0 } else { (name.len() + 1).next_multiple_of(EVENT_SIZE) };
    let length = u32::try_from(padded).unwrap_or(u32::MAX);
    let fields = [wd.cast_unsigned(), mask.bits(), cookie, length];
    let mut event = [fields.map(u32::to_ne_bytes).as_flattened(), name].concat();
    event.resize(EVENT_SIZE + padded, 0);
    event
}
