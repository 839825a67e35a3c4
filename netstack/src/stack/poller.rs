//! The epoll set on which the stack's thread sleeps. Every watch is edge-triggered.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use nix::Result;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::socket::SocketId;

const TAG_BITS: u32 = 2;
const INTERRUPT: u64 = 3;

/// Whose descriptor an event is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Token {
    /// The stack's end of a guest's socket.
    Socket(SocketId),
    /// The host socket of a TCP connection.
    Connection(u64),
    /// The host socket of a datagram flow.
    Flow(u64),
}

impl Token {
    fn pack(self) -> u64 {
        match self {
            Token::Socket(SocketId(id)) => id << TAG_BITS,
            Token::Connection(id) => id << TAG_BITS | 1,
            Token::Flow(id) => id << TAG_BITS | 2,
        }
    }

    fn unpack(data: u64) -> Option<Token> {
        let id = data >> TAG_BITS;
        match data - (id << TAG_BITS) {
            0 => Some(Token::Socket(SocketId(id))),
            1 => Some(Token::Connection(id)),
            2 => Some(Token::Flow(id)),
            _ => None,
        }
    }
}

/// The events to poll for. A hang-up is always reported.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Interest {
    HangUp,
    Input,
    /// Asked for only while output is stuck, since each read by the guest then wakes the thread.
    InputAndRoom,
}

impl Interest {
    fn event(self, token: Token) -> EpollEvent {
        let input = EpollFlags::EPOLLIN | EpollFlags::EPOLLRDHUP;
        let flags = match self {
            Interest::HangUp => EpollFlags::empty(),
            Interest::Input => input,
            Interest::InputAndRoom => input | EpollFlags::EPOLLOUT,
        };
        EpollEvent::new(flags | EpollFlags::EPOLLET, token.pack())
    }
}

#[derive(Clone)]
pub(super) struct Poller(Arc<(Epoll, EventFd)>);

impl Poller {
    pub fn new() -> Result<Poller> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let eventfd = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        epoll
            .add(&eventfd, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, INTERRUPT))?;
        Ok(Poller(Arc::new((epoll, eventfd))))
    }

    pub fn watch(&self, fd: &OwnedFd, token: Token, interest: Interest) -> Result<()> {
        self.0.0.add(fd, interest.event(token))
    }

    /// Changes a watch, which allocates nothing and so cannot fail. What is ready is reported anew.
    pub fn rewatch(&self, fd: &OwnedFd, token: Token, interest: Interest) {
        let _ = self.0.0.modify(fd, &mut interest.event(token));
    }

    /// Ends the watch on a descriptor whose file lives on elsewhere.
    pub fn forget(&self, fd: &OwnedFd) {
        let _ = self.0.0.delete(fd);
    }

    /// Makes [`Poller::wait`] return.
    pub fn interrupt(&self) {
        let _ = self.0.1.write(1);
    }

    pub fn wait<'a>(
        &self,
        events: &'a mut [EpollEvent],
        may_sleep: bool,
    ) -> impl Iterator<Item = (Token, EpollFlags)> + use<'a> {
        let timeout = if may_sleep { EpollTimeout::NONE } else { EpollTimeout::ZERO };
        // The only error that a valid set can give is EINTR.
        let count = self.0.0.wait(events, timeout).unwrap_or(0);
        events[..count]
            .iter()
            .filter_map(|event| Some((Token::unpack(event.data())?, event.events())))
    }
}
