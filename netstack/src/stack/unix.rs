//! Unix sockets: the sandbox's own names, and connections.
//!
//! To connect, the stack gives its end of the client's pair to whoever accepts. From then on the
//! kernel alone carries the data and the descriptors.

use std::collections::HashMap;
use std::os::fd::OwnedFd;

use nix::Result;
use nix::errno::Errno;

use super::socket::{Description, Kind, Peer, Socket, SocketId, State};
use super::{Progress, Request, Stack};
use crate::address::{Address, Family, SocketFile};
use crate::protocol::ToGateway;

#[derive(PartialEq, Eq, Hash)]
enum Name {
    /// Each kind of socket has an abstract namespace of its own.
    Abstract(Box<[u8]>, Kind),
    File(SocketFile),
}

impl Name {
    fn of(address: &Address, kind: Kind) -> Result<Name> {
        match address {
            Address::Abstract(name) => Ok(Name::Abstract(name.clone(), kind)),
            Address::Path(_, Some(file)) => Ok(Name::File(*file)),
            _ => Err(Errno::EINVAL),
        }
    }
}

#[derive(Default)]
pub(super) struct Names(HashMap<Name, SocketId>);

impl Names {
    pub fn release(&mut self, address: Option<&Address>, kind: Kind, id: SocketId) {
        if let Some(Ok(name)) = address.map(|address| Name::of(address, kind))
            && self.0.get(&name) == Some(&id)
        {
            self.0.remove(&name);
        }
    }
}

impl Stack {
    /// Makes two connected sockets.
    pub fn open_pair(
        &mut self,
        description: Description,
        nonblocking: bool,
        caller: &Peer,
    ) -> Result<[OwnedFd; 2]> {
        if description.family != Family::Unix {
            return Err(Errno::EOPNOTSUPP);
        }
        let ends: [OwnedFd; 2] = self.new_pair(description.kind, nonblocking)?.into();
        for end in &ends {
            let id = self.register(end)?;
            let mut socket = Socket::new(description, State::Paired, None);
            socket.remote = Some(Address::Unnamed);
            socket.peer = Some(caller.clone());
            self.sockets.insert(id, socket);
        }
        Ok(ends)
    }

    pub(super) fn bind_unix(&mut self, id: SocketId, address: Address) -> Result<()> {
        let socket = self.socket(id)?;
        let kind = socket.description.kind;
        let address = match (address, &socket.local) {
            (Address::Unnamed, Some(_)) => return Ok(()),
            (_, Some(_)) => return Err(Errno::EINVAL),
            (Address::Unnamed, None) => self.automatic_name(kind),
            (address, None) => address,
        };
        let name = Name::of(&address, kind)?;
        if matches!(name, Name::Abstract(..)) && self.unix_names.0.contains_key(&name) {
            // The holder may have been closed a moment ago.
            self.sweep();
            if self.unix_names.0.contains_key(&name) {
                return Err(Errno::EADDRINUSE);
            }
        }
        self.socket(id)?.local = Some(address);
        self.unix_names.0.insert(name, id);
        Ok(())
    }

    /// Five hex digits, as Linux chooses them. There are more of those than sockets.
    fn automatic_name(&mut self, kind: Kind) -> Address {
        loop {
            let name: Box<[u8]> = format!("{:05x}", self.next_id() % (1 << 20)).as_bytes().into();
            if !self.unix_names.0.contains_key(&Name::Abstract(name.clone(), kind)) {
                return Address::Abstract(name);
            }
        }
    }

    /// The socket that is bound to an address.
    pub(super) fn find_unix(&self, address: &Address, kind: Kind) -> Result<SocketId> {
        let id = *self.unix_names.0.get(&Name::of(address, kind)?).ok_or(Errno::ECONNREFUSED)?;
        if self.describe(id)?.kind == kind { Ok(id) } else { Err(Errno::EPROTOTYPE) }
    }

    pub(super) fn connect_unix(
        &mut self,
        id: SocketId,
        address: Address,
        caller: &Peer,
    ) -> Result<Progress> {
        let description = self.describe(id)?;
        if let Address::Path(_, Some(SocketFile::Host(index))) = address {
            return self.bridge(id, index, address);
        }
        let server = self.find_unix(&address, description.kind)?;
        if self.listener(server).map_err(|_| Errno::ECONNREFUSED)?.is_full() {
            self.wait_for_room(server, id)?;
            return Ok(Progress::Wait(Errno::EAGAIN));
        }
        if !self.write_token(server) {
            return Err(Errno::ECONNREFUSED);
        }
        let listening = self.socket(server)?;
        let name = listening.local.clone();
        let owner = listening.peer.clone();
        let mut accepted = Socket::new(description, State::Paired, None);
        accepted.options = listening.options.inherited_by_unix();
        accepted.local = name.clone();
        accepted.peer = Some(caller.clone());

        let client = self.socket(id)?;
        accepted.remote = Some(client.local.clone().unwrap_or(Address::Unnamed));
        let end = client.end.take().ok_or(Errno::EISCONN)?;
        client.state = State::Paired;
        client.remote = name;
        client.peer = owner;
        self.poller.forget(&end);
        accepted.options.apply_to(&end)?;
        let accepted_id = self.register(&end)?;
        self.sockets.insert(accepted_id, accepted);
        self.enqueue(server, accepted_id, end)?;
        Ok(Progress::Done)
    }

    /// Has the gateway relay between the stack's end and a socket of the host. Only bytes pass,
    /// so the guest cannot be sent a descriptor of the host.
    fn bridge(&mut self, id: SocketId, index: usize, address: Address) -> Result<Progress> {
        let request = self.next_id();
        let socket = self.socket(id)?;
        if socket.description.kind != Kind::Stream {
            return Err(Errno::EPROTOTYPE);
        }
        let end =
            socket.end.as_ref().ok_or(Errno::EISCONN)?.try_clone().map_err(|_| Errno::ENFILE)?;
        socket.state = State::Connecting;
        socket.remote = Some(address);
        self.requests.insert(request, Request::Bridge(id));
        self.deferred.messages.push((ToGateway::Bridge { id: request, index }, Some(end)));
        Ok(Progress::Wait(Errno::EALREADY))
    }

    pub(super) fn on_bridged(&mut self, id: SocketId, outcome: Result<()>) {
        let Some(socket) = self.sockets.get_mut(&id) else { return };
        socket.end.iter().for_each(|end| self.poller.forget(end));
        socket.owes_connect_result = outcome.is_ok();
        match outcome {
            Ok(()) => self.finish(id, State::Paired),
            Err(error) => self.fail_connect(id, error),
        }
    }
}
