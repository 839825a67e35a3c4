//! How TCP connections begin: to a listener of the guest, out through the gateway, or in from a
//! published port.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

use nix::Result;
use nix::errno::Errno;

use super::connection::Endpoint;
use super::poller::{Interest, Token};
use super::socket::{Kind, Socket, SocketId, State, kernel_pair};
use super::{Progress, Request, Stack, end};
use crate::address::Address;
use crate::interfaces::{INTERFACES, is_broadcast, is_local};
use crate::protocol::{ToGateway, Transport};
use crate::site::Inspector;

/// The most requests that may wait for the gateway.
pub(super) const MAX_REQUESTS: usize = 16384;

impl Stack {
    pub(super) fn connect_tcp(&mut self, id: SocketId, address: &Address) -> Result<Progress> {
        let Some(destination) = address.ip() else { return Ok(Progress::Done) };
        if destination.ip().is_multicast() || is_broadcast(destination.ip()) {
            return Err(Errno::ENETUNREACH);
        }
        let (source, destination) = self.route(id, destination)?;
        let socket = self.socket(id)?;
        socket.local = Some(Address::Ip(source));
        socket.remote = Some(Address::Ip(destination));
        socket.state = State::Connecting;
        self.find_server(id);
        // As on Linux, even the loopback makes a caller that does not block ask for the outcome.
        Ok(Progress::Wait(Errno::EINPROGRESS))
    }

    /// The two addresses of a socket that is connecting.
    fn attempt(&self, id: SocketId) -> Option<(SocketAddr, SocketAddr)> {
        let socket = self.sockets.get(&id).filter(|s| matches!(s.state, State::Connecting))?;
        Some((socket.local.as_ref()?.ip()?, socket.remote.as_ref()?.ip()?))
    }

    pub(super) fn find_server(&mut self, id: SocketId) {
        let Some((client, server)) = self.attempt(id) else { return };
        if let Err(error) = self.reach(id, client, server) {
            self.fail_connect(id, error);
        }
    }

    fn reach(&mut self, id: SocketId, client: SocketAddr, server: SocketAddr) -> Result<()> {
        while is_local(server.ip())
            && let Some(listener) = self.receiver(Transport::Tcp, client, server)
        {
            if self.listener(listener)?.is_full() {
                return self.wait_for_room(listener, id);
            }
            if self.write_token(listener) {
                let accepted = self.make_accepted(listener, client, server)?;
                return self.complete(id, Endpoint::Guest(accepted), client, server);
            }
        }
        // A loopback port on which the guest does not listen leads to the host's, if a rule allows
        // that.
        if server.port() == 0 || is_local(server.ip()) && !server.ip().is_loopback() {
            return Err(Errno::ECONNREFUSED);
        }
        if self.requests.len() >= MAX_REQUESTS {
            return Err(Errno::ENOBUFS);
        }
        let request = self.next_id();
        let pid = self.socket(id)?.last_pid;
        self.requests.insert(request, Request::Tcp(id));
        self.tell_gateway(ToGateway::Dial {
            id: request,
            transport: Transport::Tcp,
            address: server,
            pid,
        });
        Ok(())
    }

    fn complete(
        &mut self,
        id: SocketId,
        other: Endpoint,
        client: SocketAddr,
        server: SocketAddr,
    ) -> Result<()> {
        let accepted = if let Endpoint::Guest(accepted) = other { Some(accepted) } else { None };
        let end = self.sockets.get(&id).and_then(|socket| socket.end.as_ref());
        let result = end
            .ok_or(Errno::ECONNRESET)
            .and_then(|end| end::drain(end, self.filler_size, &mut self.scratch))
            .and_then(|()| self.establish([Endpoint::Guest(id), other], client, server));
        if let (Err(_), Some(accepted)) = (result, accepted) {
            self.finish(accepted, State::Finished { was_reset: true });
        }
        result?;
        self.socket(id)?.owes_connect_result = true;
        self.wake(id);
        Ok(())
    }

    /// Makes the server's socket of a connection and queues it for `accept`.
    fn make_accepted(
        &mut self,
        listener: SocketId,
        client: SocketAddr,
        server: SocketAddr,
    ) -> Result<SocketId> {
        let parent = self.socket(listener)?;
        let description = parent.description;
        let options = parent.options.clone();
        let (guest_end, end) = kernel_pair(Kind::Stream, false)?;
        end::mark(&guest_end)?;
        options.apply_to(&guest_end)?;
        let id = self.register(&guest_end)?;
        self.poller.watch(&end, Token::Socket(id), Interest::HangUp)?;
        let mut socket = Socket::new(description, State::Unconnected, Some(end));
        socket.options = options;
        socket.local = Some(Address::Ip(server));
        socket.remote = Some(Address::Ip(client));
        self.enqueue(listener, id, guest_end)?;
        self.sockets.insert(id, socket);
        Ok(id)
    }

    pub(super) fn on_dialled(
        &mut self,
        id: SocketId,
        dial: u64,
        outcome: Result<(OwnedFd, Option<String>)>,
    ) {
        let Some((client, server)) = self.attempt(id) else { return };
        let result = outcome.and_then(|(fd, site)| {
            self.complete(
                id,
                Endpoint::Host(fd, site.map(Inspector::new), Some(dial)),
                client,
                server,
            )
        });
        if let Err(error) = result {
            self.capture_refusal(client, server);
            self.fail_connect(id, error);
        }
    }

    /// Closes the stack's end with the bytes of [`end::fill`] unread, so the guest's end polls as
    /// an error and a hang-up.
    pub(super) fn fail_connect(&mut self, id: SocketId, error: Errno) {
        let Ok(socket) = self.socket(id) else { return };
        socket.error = Some(error);
        socket.remote = None;
        self.finish(id, State::Failed);
    }

    /// Takes in a connection to a published port. Servers for development often listen on the
    /// loopback alone, so each of the guest's addresses is tried.
    pub(super) fn on_inbound(&mut self, port: u16, fd: OwnedFd, confirms: bool) {
        let addresses =
            INTERFACES.iter().flat_map(|i| [IpAddr::from(i.v4.addr()), i.v6.addr().into()]);
        let source_port = self.ports.free_port(Transport::Tcp).unwrap_or(u16::MAX);
        for address in addresses {
            let client = (address, source_port).into();
            let server = (address, port).into();
            if let Some(listener) = self.receiver(Transport::Tcp, client, server)
                && self.listener(listener).is_ok_and(|listener| listener.has_room_for_inbound())
                && self.write_token(listener)
                && let Ok(id) = self.make_accepted(listener, client, server)
            {
                if confirms {
                    _ = crate::host::send(&fd, &[0]);
                }
                if self
                    .establish(
                        [Endpoint::Host(fd, None, None), Endpoint::Guest(id)],
                        client,
                        server,
                    )
                    .is_err()
                {
                    self.finish(id, State::Finished { was_reset: true });
                }
                return;
            }
        }
        end::reset_host_socket(fd);
    }
}
