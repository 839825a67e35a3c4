//! Tells which of the guest's sockets are still open, and which are writable, without holding a
//! descriptor of them.
//!
//! A close usually shows as a hang-up on the stack's end. It does not where the stack has given
//! that end away, closed it, or seen both directions shut down. An epoll set holds no reference to
//! its members and drops each at its last close, so the members that its `fdinfo` lists are the
//! sockets that are still open.

use std::os::fd::{AsRawFd, OwnedFd};

use nix::Result;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use rustc_hash::FxHashSet;

use super::socket::SocketId;

const MIN_THRESHOLD: usize = 256;

pub(super) struct CloseTracker {
    members: Epoll,
    threshold: usize,
}

impl CloseTracker {
    pub fn new() -> Result<CloseTracker> {
        Ok(CloseTracker {
            members: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            threshold: MIN_THRESHOLD,
        })
    }

    pub fn register(&self, guest_end: &OwnedFd, id: SocketId) -> Result<()> {
        self.members
            .add(guest_end, EpollEvent::new(EpollFlags::EPOLLOUT | EpollFlags::EPOLLET, id.0))
    }

    /// Whether a guest's end that has just been read from is writable. A writable one may be
    /// reported as not writable, but never the reverse.
    pub fn is_writable(&self, id: SocketId) -> bool {
        let mut events = [EpollEvent::empty(); 64];
        while let Ok(count @ 1..) = self.members.wait(&mut events, EpollTimeout::ZERO) {
            if let Some(event) = events[..count].iter().find(|event| event.data() == id.0) {
                return event.events().contains(EpollFlags::EPOLLOUT);
            }
            if count < events.len() {
                break;
            }
        }
        false
    }

    /// Whether it is time to look for closed sockets. That is done each time their number doubles,
    /// so the cost for each socket stays constant.
    pub fn is_due(&self, records: usize) -> bool {
        records >= self.threshold
    }

    pub fn schedule(&mut self, records: usize) {
        self.threshold = MIN_THRESHOLD.max(2 * records);
    }

    pub fn open_sockets(&self) -> std::io::Result<FxHashSet<SocketId>> {
        let path = format!("/proc/self/fdinfo/{}", self.members.0.as_raw_fd());
        let member = |line: &str| {
            let data = line.split_once("data:")?.1.split_whitespace().next()?;
            u64::from_str_radix(data, 16).ok().map(SocketId)
        };
        Ok(std::fs::read_to_string(path)?.lines().filter_map(member).collect())
    }
}
