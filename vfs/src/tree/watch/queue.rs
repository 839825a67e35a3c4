//! One instance's events on their way to the guest: a packet socket, and a backlog for when that
//! is full.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::inotify::AddWatchFlags as Mask;
use nix::sys::socket::{self, AddressFamily, MsgFlags, Shutdown, SockFlag, SockType};

use crate::Result;

/// Linux's default for `max_queued_events`.
const MAX_QUEUED: usize = 16 * 1024;
/// The size of `struct inotify_event`, to a multiple of which its name is padded.
const EVENT_SIZE: usize = 16;

pub struct Queue {
    pub socket: Arc<OwnedFd>,
    backlog: VecDeque<Vec<u8>>,
}

impl Queue {
    /// Returns the guest's end too.
    pub fn new(nonblocking: bool) -> Result<(Queue, OwnedFd)> {
        let mut flags = SockFlag::SOCK_CLOEXEC;
        flags.set(SockFlag::SOCK_NONBLOCK, nonblocking);
        let (ours, guests) =
            socket::socketpair(AddressFamily::Unix, SockType::SeqPacket, None, flags)?;
        socket::shutdown(ours.as_raw_fd(), Shutdown::Read)?;
        Ok((Queue { socket: Arc::new(ours), backlog: VecDeque::new() }, guests))
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub fn push(&mut self, wd: i32, mask: Mask, cookie: u32, name: &[u8]) {
        let event = match self.backlog.len() {
            ..MAX_QUEUED => encode(wd, mask, cookie, name),
            _ => encode(-1, Mask::IN_Q_OVERFLOW, 0, b""),
        };
        // Linux too merges an event into an equal one that is still unread.
        if self.backlog.back() != Some(&event) && self.backlog.len() <= MAX_QUEUED {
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
}

fn encode(wd: i32, mask: Mask, cookie: u32, name: &[u8]) -> Vec<u8> {
    let padded = if name.is_empty() { 0 } else { (name.len() + 1).next_multiple_of(EVENT_SIZE) };
    let length = u32::try_from(padded).unwrap_or(u32::MAX);
    let fields = [wd.cast_unsigned(), mask.bits(), cookie, length];
    let mut event = [fields.map(u32::to_ne_bytes).as_flattened(), name].concat();
    event.resize(EVENT_SIZE + padded, 0);
    event
}
