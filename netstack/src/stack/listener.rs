//! Listening sockets, TCP and unix alike.
//!
//! The guest's end of a listener is readable while connections wait: the stack writes a one-byte
//! *token* for each. Whoever accepts first reads a token in the guest's own way, blocking or not,
//! and then takes a connection.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::Stack;
use super::socket::{Kind, Peer, SocketId, State};
use crate::address::{Address, Family};
use crate::host;

/// Linux's default `somaxconn`.
pub(super) const MAX_BACKLOG: usize = 4096;

pub(super) struct Listener {
    backlog: usize,
    /// Connections that wait for `accept`, with the ends that the guest will get.
    ready: VecDeque<(SocketId, OwnedFd)>,
    /// Clients that wait for room among those.
    pub waiting: VecDeque<SocketId>,
}

impl Listener {
    pub fn is_full(&self) -> bool {
        self.ready.len() > self.backlog
    }

    /// The host has accepted a connection to a published port already, so it cannot be made to
    /// wait for the backlog that the guest chose.
    pub fn has_room_for_inbound(&self) -> bool {
        self.ready.len() <= MAX_BACKLOG
    }
}

/// A connection taken from a listener.
pub struct Accepted {
    /// The guest's end.
    pub fd: OwnedFd,
    /// Who connected.
    pub remote: Address,
    id: SocketId,
}

impl Stack {
    /// Starts to listen, or changes the backlog.
    pub fn listen(&mut self, id: SocketId, backlog: i32, caller: &Peer) -> Result<()> {
        let backlog = usize::try_from(backlog).map_or(MAX_BACKLOG, |asked| asked.min(MAX_BACKLOG));
        let socket = self.socket(id)?;
        match &mut socket.state {
            _ if socket.description.kind == Kind::Datagram => return Err(Errno::EOPNOTSUPP),
            State::Listening(listener) => {
                listener.backlog = backlog;
                self.admit_waiting(id);
                return Ok(());
            }
            State::Unconnected if socket.description.family == Family::Unix => {
                socket.local.as_ref().ok_or(Errno::EINVAL)?;
                socket.peer = Some(caller.clone());
            }
            State::Unconnected => {
                let binding = self.ensure_bound(id)?;
                self.check_free(id, &binding)?;
            }
            _ => return Err(Errno::EINVAL),
        }
        let listener = Listener { backlog, ready: VecDeque::new(), waiting: VecDeque::new() };
        self.socket(id)?.state = State::Listening(listener);
        Ok(())
    }

    pub(super) fn listener(&mut self, id: SocketId) -> Result<&mut Listener> {
        let socket = self.socket(id)?;
        match &mut socket.state {
            State::Listening(listener) => Ok(listener),
            _ if socket.description.kind == Kind::Datagram => Err(Errno::EOPNOTSUPP),
            _ => Err(Errno::EINVAL),
        }
    }

    /// Whether a token waits. Fails as `accept` does on a socket that is not listening.
    pub fn has_token(&mut self, id: SocketId) -> Result<bool> {
        self.listener(id)?;
        Ok(self.socket(id)?.end.as_ref().is_some_and(|end| host::charged(end) != Ok(0)))
    }

    /// Writes a token again, for a thread that read one and then did not take a connection.
    pub fn return_token(&mut self, id: SocketId) {
        if self.listener(id).is_ok_and(|listener| !listener.ready.is_empty()) {
            self.write_token(id);
        }
    }

    /// Takes a connection, after a token has been read. There may be none, since tokens can
    /// outnumber connections.
    pub fn accept(&mut self, id: SocketId, nonblocking: bool) -> Result<Option<Accepted>> {
        let listener = self.listener(id)?;
        let Some((accepted, fd)) = listener.ready.pop_front() else { return Ok(None) };
        // A long backlog has more connections than the kernel has room for tokens.
        if !self.has_token(id)? {
            self.return_token(id);
        }
        self.admit_waiting(id);
        fcntl(
            &fd,
            FcntlArg::F_SETFL(if nonblocking { OFlag::O_NONBLOCK } else { OFlag::empty() }),
        )?;
        let remote = self.socket(accepted)?.remote.clone().unwrap_or(Address::Unnamed);
        Ok(Some(Accepted { fd, remote, id: accepted }))
    }

    /// Queues a connection again, when the accepting process had no free descriptor for it.
    pub fn put_back(&mut self, id: SocketId, accepted: Accepted) {
        if let Ok(listener) = self.listener(id) {
            listener.ready.push_front((accepted.id, accepted.fd));
            self.write_token(id);
        }
    }

    /// Writes the token for a connection that is about to be queued. If the guest has closed the
    /// listener and the thread has not seen it yet, removes the listener and returns false.
    pub(super) fn write_token(&mut self, id: SocketId) -> bool {
        let end = self.sockets.get(&id).and_then(|socket| socket.end.as_ref());
        let is_open =
            end.is_some_and(|end| matches!(host::send(end, &[0]), Ok(_) | Err(Errno::EAGAIN)));
        if !is_open {
            self.remove(id);
        }
        is_open
    }

    pub(super) fn enqueue(
        &mut self,
        listener: SocketId,
        id: SocketId,
        guest_end: OwnedFd,
    ) -> Result<()> {
        self.listener(listener)?.ready.push_back((id, guest_end));
        Ok(())
    }

    /// Has a client wait for room in the backlog.
    pub(super) fn wait_for_room(&mut self, listener: SocketId, client: SocketId) -> Result<()> {
        let mut waiting = std::mem::take(&mut self.listener(listener)?.waiting);
        if waiting.len() == waiting.capacity() {
            waiting.retain(|id| self.sockets.contains_key(id));
        }
        if !waiting.contains(&client) {
            waiting.push_back(client);
        }
        self.listener(listener)?.waiting = waiting;
        Ok(())
    }

    fn admit_waiting(&mut self, id: SocketId) {
        while let Ok(listener) = self.listener(id)
            && !listener.is_full()
            && let Some(client) = listener.waiting.pop_front()
        {
            self.try_again(client);
        }
    }

    fn try_again(&mut self, client: SocketId) {
        match self.sockets.get(&client).map(|socket| &socket.state) {
            Some(State::Connecting) => self.find_server(client),
            _ => self.wake(client),
        }
    }

    /// Ends listening after `shutdown`, which wakes whoever waits in `accept`.
    pub(super) fn stop_listening(&mut self, id: SocketId) {
        let Ok(socket) = self.socket(id) else { return };
        if let State::Listening(listener) = std::mem::replace(&mut socket.state, State::Failed) {
            self.finish(id, State::Failed);
            self.reset_backlog(listener);
        }
    }

    /// Resets the connections of a listener that is gone.
    pub(super) fn reset_backlog(&mut self, listener: Listener) {
        for (id, _guest_end) in listener.ready {
            if let Ok(socket) = self.socket(id) {
                socket.options.reset_on_close();
            }
        }
        listener.waiting.into_iter().for_each(|client| self.try_again(client));
    }
}
