//! Which socket holds which IP address and port.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use nix::Result;
use nix::errno::Errno;
use rustc_hash::FxHashMap;

use super::Stack;
use super::socket::{Socket, SocketId, State};
use crate::address::{Address, Family};
use crate::interfaces::{is_broadcast, is_local, source_for};
use crate::protocol::Transport;

pub(super) const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;

/// A socket's claim to a port.
#[derive(Clone, Copy)]
pub(super) struct Binding {
    pub address: SocketAddr,
    pub transport: Transport,
    /// The guest asked for it, so it outlasts a connection.
    pub is_explicit: bool,
    v6_only: bool,
}

impl Binding {
    fn covers(&self, address: IpAddr) -> bool {
        match self.address.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address.is_ipv4(),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address.is_ipv6() || !self.v6_only,
            own => own == address,
        }
    }

    fn overlaps(&self, other: &Binding) -> bool {
        self.covers(other.address.ip()) || other.covers(self.address.ip())
    }
}

#[derive(Default)]
pub(super) struct Ports {
    holders: FxHashMap<(Transport, u16), Vec<SocketId>>,
    last_ephemeral: u16,
}

impl Ports {
    pub fn free_port(&mut self, transport: Transport) -> Option<u16> {
        EPHEMERAL.clone().find_map(|_| {
            let next = self.last_ephemeral + 1;
            let port = if EPHEMERAL.contains(&next) { next } else { *EPHEMERAL.start() };
            self.last_ephemeral = port;
            (!self.holders.contains_key(&(transport, port))).then_some(port)
        })
    }
}

fn may_share(transport: Transport, holder: &Socket, newcomer: &Socket) -> bool {
    let both = |name| [holder, newcomer].iter().all(|s| s.options.is_set(libc::SOL_SOCKET, name));
    let is_listening = matches!(holder.state, State::Listening(_));
    both(libc::SO_REUSEPORT)
        || both(libc::SO_REUSEADDR) && !(transport == Transport::Tcp && is_listening)
}

impl Stack {
    pub(super) fn bind_ip(&mut self, id: SocketId, address: SocketAddr) -> Result<()> {
        let socket = self.socket(id)?;
        let ip = address.ip();
        let is_group = ip.is_multicast() || is_broadcast(ip);
        let binds_freely = socket.options.is_set(libc::IPPROTO_IP, libc::IP_FREEBIND);
        if !(ip.is_unspecified() || is_local(ip) || is_group || binds_freely) {
            return Err(Errno::EADDRNOTAVAIL);
        }
        let is_fresh =
            matches!(socket.state, State::Unconnected | State::Failed | State::Datagram(_));
        if socket.binding.is_some() || !is_fresh || ip.is_ipv4() && socket.is_v6_only() {
            return Err(Errno::EINVAL);
        }
        self.claim(id, address, true)
    }

    /// Gives the socket a port on every address, unless it has one.
    pub(super) fn ensure_bound(&mut self, id: SocketId) -> Result<Binding> {
        let socket = self.socket(id)?;
        if socket.binding.is_none() {
            let any = socket.description.family.unbound().ip().ok_or(Errno::EINVAL)?;
            self.claim(id, any, false)?;
        }
        self.socket(id)?.binding.ok_or(Errno::EINVAL)
    }

    fn claim(&mut self, id: SocketId, mut address: SocketAddr, is_explicit: bool) -> Result<()> {
        let socket = self.socket(id)?;
        let transport = socket.description.transport().ok_or(Errno::EINVAL)?;
        let v6_only = socket.is_v6_only();
        if address.port() == 0 {
            let exhausted = if is_explicit { Errno::EADDRINUSE } else { Errno::EADDRNOTAVAIL };
            address.set_port(self.ports.free_port(transport).ok_or(exhausted)?);
        }
        let binding = Binding { address, transport, is_explicit, v6_only };
        self.check_free(id, &binding)?;
        self.record_binding(id, binding)
    }

    pub(super) fn record_binding(&mut self, id: SocketId, binding: Binding) -> Result<()> {
        let socket = self.socket(id)?;
        socket.binding = Some(binding);
        socket.local = Some(Address::Ip(binding.address));
        self.ports.holders.entry((binding.transport, binding.address.port())).or_default().push(id);
        Ok(())
    }

    /// Fails if another socket keeps this one from holding the binding.
    pub(super) fn check_free(&mut self, id: SocketId, binding: &Binding) -> Result<()> {
        let is_taken = |stack: &Stack| {
            let Some(newcomer) = stack.sockets.get(&id) else { return false };
            stack.holders(binding.transport, binding.address.port()).any(|(other, holder, held)| {
                other != id
                    && held.overlaps(binding)
                    && !may_share(binding.transport, holder, newcomer)
            })
        };
        if is_taken(self) {
            // The holder may have been closed a moment ago.
            self.sweep();
        }
        if is_taken(self) { Err(Errno::EADDRINUSE) } else { Ok(()) }
    }

    pub(super) fn release_port(&mut self, id: SocketId) {
        let Some(binding) = self.sockets.get_mut(&id).and_then(|s| s.binding.take()) else {
            return;
        };
        let key = (binding.transport, binding.address.port());
        if let Some(holders) = self.ports.holders.get_mut(&key) {
            holders.retain(|&holder| holder != id);
            if holders.is_empty() {
                self.ports.holders.remove(&key);
            }
        }
    }

    fn holders(
        &self,
        transport: Transport,
        port: u16,
    ) -> impl Iterator<Item = (SocketId, &Socket, Binding)> {
        self.ports.holders.get(&(transport, port)).into_iter().flatten().filter_map(|&id| {
            let socket = self.sockets.get(&id)?;
            Some((id, socket, socket.binding?))
        })
    }

    /// Every socket that would take a packet from `source` to `destination`, with a score that is
    /// higher for a more specific binding.
    pub(super) fn receivers(
        &self,
        transport: Transport,
        source: SocketAddr,
        destination: SocketAddr,
    ) -> impl Iterator<Item = (SocketId, u8)> {
        self.holders(transport, destination.port()).filter_map(move |(id, socket, binding)| {
            let wanted = match (&socket.state, &socket.remote) {
                (State::Listening(_), _) | (State::Datagram(_), None) => true,
                (State::Datagram(_), Some(remote)) => remote.ip() == Some(source),
                _ => false,
            };
            let exactness = 4 * u8::from(socket.remote.is_some())
                + 2 * u8::from(!binding.address.ip().is_unspecified())
                + u8::from(binding.address.is_ipv4());
            (wanted && binding.covers(destination.ip())).then_some((id, exactness))
        })
    }

    /// The socket that takes a packet. Among equally exact ones, the source port chooses.
    pub(super) fn receiver(
        &self,
        transport: Transport,
        source: SocketAddr,
        destination: SocketAddr,
    ) -> Option<SocketId> {
        let all = || self.receivers(transport, source, destination);
        let best = all().map(|(_, exactness)| exactness).max()?;
        let equals = || all().filter(|&(_, exactness)| exactness == best).map(|(id, _)| id);
        equals().nth(usize::from(source.port()) % equals().count())
    }

    /// Binds the socket if need be, and gives the two addresses of a flow to `destination`.
    pub(super) fn route(
        &mut self,
        id: SocketId,
        mut destination: SocketAddr,
    ) -> Result<(SocketAddr, SocketAddr)> {
        match destination.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => destination.set_ip(Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => destination.set_ip(Ipv6Addr::LOCALHOST.into()),
            _ => {}
        }
        if destination.is_ipv4() && self.socket(id)?.is_v6_only() {
            return Err(Errno::ENETUNREACH);
        }
        let mut source = self.ensure_bound(id)?.address;
        if source.ip().is_unspecified() || source.ip().is_multicast() || is_broadcast(source.ip()) {
            source.set_ip(source_for(destination.ip()));
        }
        if source.is_ipv4() != destination.is_ipv4() {
            return Err(Errno::ENETUNREACH);
        }
        Ok((source, destination))
    }
}

impl Socket {
    fn is_v6_only(&self) -> bool {
        self.description.family == Family::Inet6
            && self.options.is_set(libc::IPPROTO_IPV6, libc::IPV6_V6ONLY)
    }
}
