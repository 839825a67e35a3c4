//! The descriptor behind one side of a TCP connection: the stack's end of a guest's socket, or a
//! socket of the host.
//!
//! A unix socket reads ECONNRESET only if its peer closes with data unread. So that a reset can
//! be passed on at any time, the last byte from the guest is only peeked at and stays in the
//! queue as a *marker*. It keeps its whole packet charged to the guest, which after `sendfile`
//! or `splice` can be enough to leave the guest unwritable. Then the marker has to go.

use std::os::fd::OwnedFd;

use nix::Result;
use nix::errno::Errno;
use nix::sys::epoll::EpollFlags;
use nix::sys::socket::{self, Shutdown, sockopt};

use super::close_tracker::CloseTracker;
use super::poller::{Interest, Poller, Token};
use super::socket::{Kind, kernel_pair};
use crate::host;

/// What a receive buffer grows to when it fills, as TCP's does on Linux.
const GROWN_BUFFER: usize = 2 << 20;

/// How many bytes make a new unix socket unwritable: more than a quarter of its send buffer.
pub(super) fn filler_size() -> Result<usize> {
    let (sample, _) = kernel_pair(Kind::Stream, false)?;
    Ok(socket::getsockopt(&sample, sockopt::SndBuf)? / 4)
}

/// Makes the guest's end unwritable until [`drain`], so that polling for the end of a
/// `connect` waits.
pub(super) fn fill(guest_end: &OwnedFd, size: usize) -> Result<()> {
    static ZEROS: [u8; 65536] = [0; 65536];
    let mut left = size;
    while left > 0 {
        left -= host::send(guest_end, &ZEROS[..left.min(ZEROS.len())])?;
    }
    mark(guest_end)
}

/// Writes the first marker.
pub(super) fn mark(guest_end: &OwnedFd) -> Result<()> {
    host::send(guest_end, &[0]).map(drop)
}

/// Reads back the bytes that [`fill`] wrote, all but the marker.
pub(super) fn drain(end: &OwnedFd, size: usize, scratch: &mut [u8]) -> Result<()> {
    let mut left = size;
    while left > 0 {
        let room = left.min(scratch.len());
        match host::receive(end, &mut scratch[..room])? {
            0 => return Err(Errno::ECONNRESET),
            count => left -= count,
        }
    }
    Ok(())
}

/// What reading gave.
pub(super) enum Input {
    Bytes(usize),
    Nothing,
    Finished,
    Reset,
}

pub(super) struct End {
    fd: OwnedFd,
    token: Token,
    /// The epoll events seen so far. EPOLLIN and EPOLLOUT are cleared at EAGAIN.
    seen: EpollFlags,
    interest: Interest,
    pub written: u64,
    /// The send buffer's size has been set, by the guest or because the buffer filled.
    is_sized: bool,
    has_marker: bool,
    /// A new marker is all that is left in the queue.
    has_caught_up: bool,
}

impl End {
    /// Takes over a descriptor that is watched for input.
    pub fn new(fd: OwnedFd, token: Token) -> End {
        End {
            fd,
            token,
            seen: EpollFlags::EPOLLOUT,
            interest: Interest::Input,
            written: 0,
            is_sized: false,
            has_marker: true,
            has_caught_up: false,
        }
    }

    pub fn fd(&self) -> &OwnedFd {
        &self.fd
    }

    pub fn is_guest(&self) -> bool {
        matches!(self.token, Token::Socket(_))
    }

    pub fn note(&mut self, events: EpollFlags) {
        self.seen |= events;
        if events.intersects(EpollFlags::EPOLLHUP | EpollFlags::EPOLLERR) {
            self.seen |= EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT;
        }
    }

    /// Whether nothing more can pass in either direction, beyond what is queued.
    pub fn has_hung_up(&self) -> bool {
        self.seen.contains(EpollFlags::EPOLLHUP)
    }

    pub fn may_have_input(&self) -> bool {
        self.seen.contains(EpollFlags::EPOLLIN)
    }

    pub fn read(&mut self, buffer: &mut [u8]) -> Input {
        let result =
            if self.is_guest() { self.read_guest(buffer) } else { host::receive(&self.fd, buffer) };
        match result {
            Ok(0) => Input::Finished,
            Ok(count) => Input::Bytes(count),
            Err(Errno::EAGAIN) => {
                self.seen.remove(EpollFlags::EPOLLIN);
                Input::Nothing
            }
            Err(_) => Input::Reset,
        }
    }

    fn read_guest(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let fresh = host::unread(&self.fd)?.saturating_sub(self.has_marker.into());
        let count = fresh.min(buffer.len());
        let is_last = self.seen.contains(EpollFlags::EPOLLRDHUP);
        if count == 0 {
            return match is_last {
                // The guest closed its end with data unread.
                true if self.seen.contains(EpollFlags::EPOLLERR) => Err(Errno::ECONNRESET),
                true => Ok(0),
                false => Err(Errno::EAGAIN),
            };
        }
        let (taken, marker) = buffer[..count].split_at_mut(count - 1);
        let received = match std::mem::replace(&mut self.has_marker, true) {
            true => host::skip_and_receive(&self.fd, taken)?.saturating_sub(1),
            false if taken.is_empty() => 0,
            false => host::receive(&self.fd, taken)?,
        };
        if received != taken.len() {
            // Only descriptors or urgent data, which TCP cannot carry, cut a read short.
            return Err(Errno::EPROTO);
        }
        host::peek(&self.fd, marker)?;
        if count == fresh && !is_last {
            self.seen.remove(EpollFlags::EPOLLIN);
            self.has_caught_up = true;
        }
        Ok(count)
    }

    /// Gives the marker up if it keeps the guest from writing.
    pub fn check_marker(&mut self, close_tracker: &CloseTracker) {
        if let Token::Socket(id) = self.token
            && std::mem::take(&mut self.has_caught_up)
            && !close_tracker.is_writable(id)
        {
            self.has_marker = host::receive(&self.fd, &mut [0]).is_err();
        }
    }

    /// Writes what fits, which may be nothing. An error means that nobody reads any more.
    pub fn write(&mut self, bytes: &[u8]) -> Result<usize> {
        if !self.seen.contains(EpollFlags::EPOLLOUT) {
            return Ok(0);
        }
        let mut result = host::send(&self.fd, bytes);
        if result == Err(Errno::EAGAIN) && self.is_guest() && !self.is_sized {
            self.set_buffer_size(GROWN_BUFFER);
            result = host::send(&self.fd, bytes);
        }
        if result == Err(Errno::EAGAIN) {
            self.seen.remove(EpollFlags::EPOLLOUT);
            return Ok(0);
        }
        result.inspect(|&count| self.written += count as u64)
    }

    /// Sets how much may wait for the guest to read it, as far as the host's limit lets.
    pub fn set_buffer_size(&mut self, bytes: usize) {
        self.is_sized = true;
        // The kernel doubles what it is given.
        let _ = socket::setsockopt(&self.fd, sockopt::SndBuf, &(bytes / 2));
    }

    /// Polls for EPOLLOUT only while the descriptor is not writable.
    pub fn update_interest(&mut self, poller: &Poller) {
        let has_room = self.seen.contains(EpollFlags::EPOLLOUT);
        let interest = if has_room { Interest::Input } else { Interest::InputAndRoom };
        if std::mem::replace(&mut self.interest, interest) != interest {
            poller.rewatch(&self.fd, self.token, interest);
        }
    }

    /// Closes so that the reader sees the end of the stream and no error.
    pub fn close(self) {
        if self.is_guest() && !self.seen.contains(EpollFlags::EPOLLERR) {
            host::shut_down(&self.fd, Shutdown::Both);
            while host::receive(&self.fd, &mut [0; 4096]) == Ok(4096) {}
        }
    }

    /// Closes so that the reader gets ECONNRESET.
    pub fn reset(self) {
        if !self.is_guest() {
            reset_host_socket(self.fd);
        }
    }
}

pub(super) fn reset_host_socket(fd: OwnedFd) {
    let _ = socket::setsockopt(&fd, sockopt::Linger, &libc::linger { l_onoff: 1, l_linger: 0 });
}
