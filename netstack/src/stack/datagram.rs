//! What UDP, ping, unix datagram and netlink sockets have in common: the stack takes each message
//! from its sender, addresses it, and puts it into the receiver's mailbox.

use std::mem;
use std::os::fd::OwnedFd;

use nix::Result;
use nix::errno::Errno;
use nix::sys::epoll::EpollFlags;

use super::mailbox::{Control, Envelope, Mailbox, Marks, PendingDatagram};
use super::poller::{Interest, Token};
use super::socket::{Kind, Peer, SocketId, State};
use super::{Progress, Stack};
use crate::address::{Address, Family};
use crate::host;

/// The largest message that a unix socket with Linux's default buffer takes.
pub const MAX_DATAGRAM: usize = 212_960;
/// How many messages a socket sends before the others have their turn.
const BURST: usize = 64;
/// More messages than the guest's end can hold.
const WHOLE_QUEUE: usize = 4096;

/// A datagram that is next to be read: its envelope, and the ancillary messages that go with it.
pub type Arrival = (Envelope, Vec<Control>);

/// What a thread that wants to receive finds.
#[derive(Debug)]
pub enum Inbox {
    /// These are reserved for it, to read from the guest's end.
    Ready(Vec<Arrival>),
    /// Another thread is in the middle of receiving.
    Busy,
    /// Nothing has come.
    Empty,
    /// Nothing has come, and reading is shut down.
    Ended,
}

impl Stack {
    pub(super) fn mailbox(&mut self, id: SocketId) -> Result<&mut Mailbox> {
        match &mut self.socket(id)?.state {
            State::Datagram(mailbox) => Ok(mailbox),
            _ => Err(Errno::EOPNOTSUPP),
        }
    }

    /// Sets or clears the peer.
    pub(super) fn associate(
        &mut self,
        id: SocketId,
        address: Address,
        caller: &Peer,
    ) -> Result<()> {
        self.forward_written(id, WHOLE_QUEUE);
        let (local, remote, partner) = match (self.describe(id)?.family, address) {
            (_, Address::Unspecified) => {
                let bound = self.socket(id)?.binding.map(|binding| Address::Ip(binding.address));
                (bound, None, None)
            }
            (Family::Netlink, _) => (None, Some(Address::Netlink(0)), None),
            (_, Address::Ip(destination)) => {
                let (source, destination) = self.route(id, destination)?;
                self.check_broadcast(id, destination)?;
                (Some(Address::Ip(source)), Some(Address::Ip(destination)), None)
            }
            (_, address) => {
                let partner = self.find_unix(&address, Kind::Datagram)?;
                (None, self.socket(partner)?.local.clone(), Some(partner))
            }
        };
        let socket = self.socket(id)?;
        socket.local = local.or(socket.local.take());
        socket.remote = remote;
        let mailbox = self.mailbox(id)?;
        mailbox.partner = partner;
        mailbox.owner = Some(caller.clone());
        Ok(())
    }

    /// Sends a datagram, to the peer unless there is a destination.
    pub fn send(
        &mut self,
        id: SocketId,
        payload: &[u8],
        destination: Option<&Address>,
        marks: Marks,
        caller: &Peer,
    ) -> Result<Progress> {
        self.socket(id)?.last_pid = caller.pid;
        if self.prepare_send(id, caller)? != Progress::Done {
            return Ok(Progress::Wait(Errno::EAGAIN));
        }
        match self.dispatch(id, payload, &[], destination, marks) {
            Err(Errno::EAGAIN) => Ok(Progress::Wait(Errno::EAGAIN)),
            result => result.map(|()| Progress::Done),
        }
    }

    /// Lets what the guest wrote earlier go first.
    fn prepare_send(&mut self, id: SocketId, caller: &Peer) -> Result<Progress> {
        self.forward_written(id, WHOLE_QUEUE);
        let socket = self.socket(id)?;
        if let Some(error) = socket.error.take() {
            return Err(error);
        }
        if socket.write_shut {
            return Err(Errno::EPIPE);
        }
        let mailbox = self.mailbox(id)?;
        mailbox.owner = Some(caller.clone());
        Ok(if mailbox.held.is_some() { Progress::Wait(Errno::EAGAIN) } else { Progress::Done })
    }

    /// Addresses the next datagram that the guest writes. Descriptors can only be sent that way.
    pub fn begin_addressed_write(
        &mut self,
        id: SocketId,
        destination: Option<Address>,
        caller: &Peer,
    ) -> Result<Progress> {
        let progress = self.prepare_send(id, caller)?;
        if progress == Progress::Done {
            self.unix_receiver(id, destination.as_ref())?;
            self.mailbox(id)?.next_destination = destination;
        }
        Ok(progress)
    }

    /// Follows [`Stack::begin_addressed_write`] when the guest's write has returned.
    pub fn end_addressed_write(&mut self, id: SocketId) {
        self.forward_written(id, WHOLE_QUEUE);
        if let Ok(mailbox) = self.mailbox(id) {
            mailbox.next_destination = None;
        }
    }

    fn dispatch(
        &mut self,
        id: SocketId,
        payload: &[u8],
        files: &[OwnedFd],
        destination: Option<&Address>,
        marks: Marks,
    ) -> Result<()> {
        let socket = self.socket(id)?;
        match socket.description.family {
            Family::Unix => self.send_unix(id, payload, files, destination),
            Family::Netlink => self.answer_netlink(id, payload),
            Family::Inet | Family::Inet6 => {
                let destination = destination
                    .and_then(Address::ip)
                    .or(socket.remote.as_ref().and_then(Address::ip));
                self.send_ip(id, payload, destination.ok_or(Errno::EDESTADDRREQ)?, marks)
            }
        }
    }

    fn unix_receiver(&mut self, id: SocketId, destination: Option<&Address>) -> Result<SocketId> {
        let receiver = match destination {
            Some(address) => self.find_unix(address, Kind::Datagram)?,
            None => self.mailbox(id)?.partner.ok_or(Errno::ENOTCONN)?,
        };
        match self.mailbox(receiver).map_err(|_| Errno::ECONNREFUSED)?.partner {
            Some(partner) if partner != id => Err(Errno::EPERM),
            _ => Ok(receiver),
        }
    }

    fn send_unix(
        &mut self,
        id: SocketId,
        payload: &[u8],
        files: &[OwnedFd],
        destination: Option<&Address>,
    ) -> Result<()> {
        let receiver = self.unix_receiver(id, destination)?;
        let mut envelope = Envelope::from(self.local_address(id)?);
        envelope.sender = self.mailbox(id)?.owner.clone();
        let result = self.deliver(receiver, payload, files, envelope);
        if result == Err(Errno::EAGAIN) {
            let blocked = &mut self.mailbox(receiver)?.blocked;
            if !blocked.contains(&id) {
                blocked.push(id);
            }
            self.watch_mailbox(receiver, Interest::InputAndRoom);
        }
        result
    }

    fn watch_mailbox(&self, id: SocketId, interest: Interest) {
        if let Some(end) = self.sockets.get(&id).and_then(|socket| socket.end.as_ref()) {
            self.poller.rewatch(end, Token::Socket(id), interest);
        }
    }

    /// Puts a datagram into a mailbox. EAGAIN: it is full. ECONNREFUSED: the socket is closed.
    pub(super) fn deliver(
        &mut self,
        id: SocketId,
        payload: &[u8],
        files: &[OwnedFd],
        envelope: Envelope,
    ) -> Result<()> {
        let socket = self.sockets.get_mut(&id).ok_or(Errno::ECONNREFUSED)?;
        let (State::Datagram(mailbox), Some(end)) = (&mut socket.state, &socket.end) else {
            return Err(Errno::ECONNREFUSED);
        };
        match mailbox.deliver(end, &mut self.truesize_probe, payload, files, envelope) {
            Err(Errno::EPIPE) if !socket.read_shut => return Err(Errno::ECONNREFUSED),
            result => result?,
        }
        self.wake(id);
        Ok(())
    }

    pub(super) fn on_datagram_event(&mut self, id: SocketId, events: EpollFlags) {
        let Ok(socket) = self.socket(id) else { return };
        let hung_up =
            events.contains(EpollFlags::EPOLLHUP) && !(socket.read_shut && socket.write_shut);
        if hung_up || self.mailbox(id).is_ok_and(|mailbox| mailbox.is_closed) {
            return self.close_datagram_socket(id);
        }
        if events.contains(EpollFlags::EPOLLOUT)
            && let Ok(mailbox) = self.mailbox(id)
        {
            let blocked = mem::take(&mut mailbox.blocked);
            self.watch_mailbox(id, Interest::Input);
            self.unblock(blocked);
        }
        self.forward_written(id, BURST);
    }

    fn unblock(&mut self, senders: Vec<SocketId>) {
        for sender in senders {
            self.wake(sender);
            self.unfinished.push_back(Token::Socket(sender));
        }
    }

    /// Removes a socket that the guest has closed, once all that it wrote has been passed on.
    pub(super) fn close_datagram_socket(&mut self, id: SocketId) {
        self.forward_written(id, WHOLE_QUEUE);
        match self.mailbox(id) {
            Ok(mailbox) if mailbox.held.is_some() => {
                mailbox.is_closed = true;
                let blocked = mem::take(&mut mailbox.blocked);
                self.unblock(blocked);
            }
            _ => self.remove(id),
        }
    }

    pub(super) fn discard_mailbox(&mut self, mailbox: Mailbox) {
        self.unblock(mailbox.blocked);
        mailbox.flows.into_iter().for_each(|(_, flow)| self.close_flow(flow));
    }

    /// Sends on what the guest wrote to its descriptor.
    fn forward_written(&mut self, id: SocketId, limit: usize) {
        for _ in 0..limit {
            let Some(held) = self.next_written(id) else { return };
            let PendingDatagram { payload, files, destination } = &held;
            match self.dispatch(id, payload, files, destination.as_ref(), Marks::default()) {
                Err(Errno::EAGAIN) => {
                    if let Ok(mailbox) = self.mailbox(id) {
                        mailbox.held = Some(held);
                    }
                    return;
                }
                Err(error) => self.report(id, error),
                Ok(()) => {}
            }
        }
        self.unfinished.push_back(Token::Socket(id));
    }

    fn next_written(&mut self, id: SocketId) -> Option<PendingDatagram> {
        let socket = self.sockets.get_mut(&id)?;
        let (State::Datagram(mailbox), Some(end)) = (&mut socket.state, &socket.end) else {
            return None;
        };
        if mailbox.held.is_some() {
            return mailbox.held.take();
        }
        let mut received = host::receive_datagram(end, &mut self.scratch);
        if received.as_ref().is_err_and(|error| *error == Errno::ECONNRESET) {
            // The guest closed with datagrams unread, which is reported ahead of what it wrote.
            received = host::receive_datagram(end, &mut self.scratch);
        }
        let (length, files) = received.ok()??;
        Some(PendingDatagram {
            payload: self.scratch[..length].to_vec(),
            files,
            destination: mailbox.next_destination.take(),
        })
    }

    /// Leaves an error for the socket's next call.
    pub(super) fn report(&mut self, id: SocketId, error: Errno) {
        let Ok(socket) = self.socket(id) else { return };
        let (is_new, pid) = (socket.error.replace(error).is_none(), socket.last_pid);
        if is_new {
            self.deferred.failed.push((pid, id));
        }
        self.wake(id);
    }

    /// Whether the socket has an error that no call has taken.
    pub fn has_error(&self, id: SocketId) -> bool {
        self.sockets.get(&id).is_some_and(|socket| socket.error.is_some())
    }

    /// Takes the socket's error, for a call that the kernel would answer without it.
    pub fn take_error(&mut self, id: SocketId) -> Option<Errno> {
        self.socket(id).ok()?.error.take()
    }

    /// Reserves the next datagrams, at most `limit`, for a thread to read from the guest's end.
    pub fn begin_receive(&mut self, id: SocketId, thread: i32, limit: usize) -> Result<Inbox> {
        let socket = self.socket(id)?;
        let (State::Datagram(mailbox), Some(end)) = (&mut socket.state, &socket.end) else {
            return Err(Errno::EOPNOTSUPP);
        };
        if let Some(error) = socket.error.take() {
            return Err(error);
        }
        if mailbox.reader.is_some_and(|reader| reader != thread) {
            return Ok(Inbox::Busy);
        }
        let open = |envelope: &Envelope| (envelope.clone(), envelope.controls(&socket.options));
        let arrivals: Vec<Arrival> = mailbox.unread(end).take(limit).map(open).collect();
        if arrivals.is_empty() {
            return Ok(if socket.read_shut { Inbox::Ended } else { Inbox::Empty });
        }
        mailbox.reader = Some(thread);
        Ok(Inbox::Ready(arrivals))
    }

    /// Follows [`Stack::begin_receive`], whatever became of the read.
    pub fn end_receive(&mut self, id: SocketId) {
        if let Ok(mailbox) = self.mailbox(id) {
            mailbox.reader = None;
            self.wake(id);
        }
    }
}
