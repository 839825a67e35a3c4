//! Where UDP datagrams and pings go: to a socket of the guest, or into a *flow*, a connected
//! socket of the host that the gateway opened for one destination.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use nix::Result;
use nix::errno::Errno;

use super::mailbox::{Envelope, Marks};
use super::poller::{Interest, Token};
use super::socket::SocketId;
use super::tcp::MAX_REQUESTS;
use super::{Request, Stack, packets};
use crate::address::Address;
use crate::host;
use crate::interfaces::{is_broadcast, is_local};
use crate::protocol::{ToGateway, Traffic, Transport};

/// The most destinations that one socket hears replies from; the oldest is dropped first.
const MAX_FLOWS_OF_SOCKET: usize = 256;
/// How many bytes may wait while a flow is dialled.
const MAX_EARLY_BYTES: usize = 128 << 10;
/// Linux's `UDP_MAX_SEGMENTS`.
const MAX_SEGMENTS: usize = 128;
const BURST: usize = 64;

pub(super) struct Flow {
    /// Gone if the guest closed the socket while the flow was being dialled.
    socket: Option<SocketId>,
    transport: Transport,
    local: SocketAddr,
    remote: SocketAddr,
    fd: Option<OwnedFd>,
    early: Vec<Vec<u8>>,
    pub traffic: Traffic,
}

impl Flow {
    pub fn is_dialling(&self) -> bool {
        self.fd.is_none()
    }
}

fn envelope(source: SocketAddr, destination: SocketAddr, marks: Marks) -> Envelope {
    Envelope { destination: Some(destination.ip()), marks, ..Envelope::from(Address::Ip(source)) }
}

/// A ping socket of the host may be of the other version of IP, and then wants that one's request.
fn transmit(fd: &OwnedFd, transport: Transport, payload: &[u8]) -> Result<usize> {
    match host::send(fd, payload) {
        Err(Errno::EINVAL) if transport == Transport::Ping => {
            host::send(fd, &packets::in_other_version(payload))
        }
        result => result,
    }
}

impl Stack {
    pub(super) fn check_broadcast(&mut self, id: SocketId, destination: SocketAddr) -> Result<()> {
        let allowed = self.socket(id)?.options.is_set(libc::SOL_SOCKET, libc::SO_BROADCAST);
        if is_broadcast(destination.ip()) && !allowed { Err(Errno::EACCES) } else { Ok(()) }
    }

    fn note_datagram(
        &mut self,
        transport: Transport,
        from: SocketAddr,
        to: SocketAddr,
        payload: &[u8],
    ) {
        self.counters.datagram(transport, from.ip(), to.ip(), payload.len());
        self.capture_datagram(transport, from, to, payload);
    }

    pub(super) fn send_ip(
        &mut self,
        id: SocketId,
        payload: &[u8],
        destination: SocketAddr,
        marks: Marks,
    ) -> Result<()> {
        if payload.len() > if destination.is_ipv4() { 65507 } else { 65527 } {
            return Err(Errno::EMSGSIZE);
        }
        self.check_broadcast(id, destination)?;
        let (source, mut destination) = self.route(id, destination)?;
        let socket = self.socket(id)?;
        let marks = socket.options.complete_marks(marks, destination.is_ipv4());
        if socket.description.transport() == Some(Transport::Ping) {
            destination.set_port(0);
            return self.send_ping(id, payload, source, destination);
        }
        if destination.port() == 0 {
            return Err(Errno::EINVAL);
        }
        match marks.segment_size.map(usize::from).filter(|&size| size > 0 && size < payload.len()) {
            Some(size) if payload.len() > size * MAX_SEGMENTS => Err(Errno::EINVAL),
            Some(size) => payload
                .chunks(size)
                .try_for_each(|segment| self.send_udp(id, segment, source, destination, marks)),
            None => self.send_udp(id, payload, source, destination, marks),
        }
    }

    fn send_udp(
        &mut self,
        id: SocketId,
        payload: &[u8],
        source: SocketAddr,
        destination: SocketAddr,
        marks: Marks,
    ) -> Result<()> {
        self.note_datagram(Transport::Udp, source, destination, payload);
        let envelope = envelope(source, destination, marks);
        let ip = destination.ip();
        if ip.is_multicast() || is_broadcast(ip) {
            let receivers: Vec<_> = self.receivers(Transport::Udp, source, destination).collect();
            for (receiver, _) in receivers {
                if !ip.is_multicast() || self.socket(receiver)?.options.has_joined(ip) {
                    let _ = self.deliver(receiver, payload, &[], envelope.clone());
                }
            }
            return Ok(());
        }
        let receiver = self.receiver(Transport::Udp, source, destination).filter(|_| is_local(ip));
        // A full mailbox drops the datagram, as UDP may.
        if receiver
            .is_some_and(|to| self.deliver(to, payload, &[], envelope) != Err(Errno::ECONNREFUSED))
        {
            Ok(())
        } else if is_local(ip) && !ip.is_loopback() {
            self.report_unreachable(id, destination, Errno::ECONNREFUSED);
            Ok(())
        } else {
            self.send_out(id, Transport::Udp, payload, source, destination)
        }
    }

    fn send_ping(
        &mut self,
        id: SocketId,
        request: &[u8],
        source: SocketAddr,
        destination: SocketAddr,
    ) -> Result<()> {
        let mut message = request.to_vec();
        if !packets::is_echo_request(&message, destination.ip()) {
            return Err(Errno::EINVAL);
        }
        packets::finish_echo(&mut message, source.port(), source.ip(), destination.ip());
        self.note_datagram(Transport::Ping, source, destination, &message);
        if !is_local(destination.ip()) {
            return self.send_out(id, Transport::Ping, &message, source, destination);
        }
        self.take_reply(id, Transport::Ping, &mut message, destination, source);
        Ok(())
    }

    fn take_reply(
        &mut self,
        id: SocketId,
        transport: Transport,
        payload: &mut [u8],
        remote: SocketAddr,
        local: SocketAddr,
    ) {
        if transport == Transport::Ping {
            // The host's kernel chose an identifier of its own, and perhaps the other version.
            packets::make_echo_reply(payload, remote.ip());
            packets::finish_echo(payload, local.port(), remote.ip(), local.ip());
        }
        self.note_datagram(transport, remote, local, payload);
        let peer = self.socket(id).ok().and_then(|socket| socket.remote.as_ref()?.ip());
        if transport == Transport::Ping || peer.is_none_or(|peer| peer == remote) {
            let _ = self.deliver(id, payload, &[], envelope(remote, local, Marks::default()));
        }
    }

    /// As on Linux, only a connected socket learns that its datagram was turned down.
    fn report_unreachable(&mut self, id: SocketId, destination: SocketAddr, error: Errno) {
        if self.socket(id).is_ok_and(|socket| socket.remote == Some(Address::Ip(destination))) {
            self.report(id, error);
        }
    }

    fn send_out(
        &mut self,
        id: SocketId,
        transport: Transport,
        payload: &[u8],
        local: SocketAddr,
        remote: SocketAddr,
    ) -> Result<()> {
        let known =
            self.mailbox(id)?.flows.iter().find(|(to, _)| *to == remote).map(|&(_, flow)| flow);
        let flow = match known {
            Some(flow) => flow,
            None => self.open_flow(id, transport, local, remote)?,
        };
        let Some(flow) = self.flows.get_mut(&flow) else { return Ok(()) };
        if let Some(fd) = &flow.fd {
            match transmit(fd, transport, payload) {
                Ok(count) => flow.traffic.sent += count as u64,
                Err(error @ (Errno::ECONNREFUSED | Errno::EHOSTUNREACH)) => {
                    self.report_unreachable(id, remote, error);
                }
                Err(_) => {}
            }
        } else if flow.early.iter().map(|early| early.len().max(512)).sum::<usize>()
            < MAX_EARLY_BYTES
        {
            flow.early.push(payload.to_vec());
        }
        Ok(())
    }

    fn open_flow(
        &mut self,
        id: SocketId,
        transport: Transport,
        local: SocketAddr,
        remote: SocketAddr,
    ) -> Result<u64> {
        if self.requests.len() >= MAX_REQUESTS / 16 {
            return Err(Errno::ENOBUFS);
        }
        let flow = self.next_id();
        let pid = self.socket(id)?.last_pid;
        let flows = &mut self.mailbox(id)?.flows;
        flows.push_back((remote, flow));
        if flows.len() > MAX_FLOWS_OF_SOCKET
            && let Some((_, oldest)) = flows.pop_front()
        {
            self.close_flow(oldest);
        }
        let traffic = Traffic { dial: Some(flow), port: remote.port(), sent: 0, received: 0 };
        self.flows.insert(
            flow,
            Flow {
                socket: Some(id),
                transport,
                local,
                remote,
                fd: None,
                early: Vec::new(),
                traffic,
            },
        );
        self.requests.insert(flow, Request::Flow);
        self.tell_gateway(ToGateway::Dial { id: flow, transport, address: remote, pid });
        Ok(flow)
    }

    /// Ends a flow, though not before it has sent what waits for the dial.
    pub(super) fn close_flow(&mut self, id: u64) {
        match self.flows.get_mut(&id) {
            Some(flow) if flow.fd.is_none() => flow.socket = None,
            _ => {
                let flow = self.flows.remove(&id);
                self.report_traffic(flow.map(|flow| flow.traffic));
            }
        }
    }

    pub(super) fn on_flow_dialled(&mut self, id: u64, outcome: Result<OwnedFd>) {
        let Some(mut flow) = self.flows.remove(&id) else { return };
        let outcome = outcome.and_then(|fd| {
            for payload in std::mem::take(&mut flow.early) {
                flow.traffic.sent += transmit(&fd, flow.transport, &payload).unwrap_or(0) as u64;
            }
            self.poller.watch(&fd, Token::Flow(id), Interest::Input).map(|()| fd)
        });
        let Some(socket) = flow.socket else { return self.report_traffic([flow.traffic]) };
        match outcome {
            Ok(fd) => drop(self.flows.insert(id, Flow { fd: Some(fd), ..flow })),
            Err(error) => {
                if let Ok(mailbox) = self.mailbox(socket) {
                    mailbox.flows.retain(|&(_, flow)| flow != id);
                }
                self.report_unreachable(socket, flow.remote, error);
            }
        }
    }

    pub(super) fn on_flow_event(&mut self, id: u64) {
        for _ in 0..BURST {
            let Some(&Flow {
                socket: Some(socket),
                transport,
                local,
                remote,
                fd: Some(ref fd),
                ..
            }) = self.flows.get(&id)
            else {
                return;
            };
            match host::receive(fd, &mut self.scratch) {
                Ok(length) => {
                    self.flows.entry(id).and_modify(|flow| flow.traffic.received += length as u64);
                    let mut payload = self.scratch[..length].to_vec();
                    self.take_reply(socket, transport, &mut payload, remote, local);
                }
                Err(Errno::EAGAIN) => return,
                Err(error) => self.report_unreachable(socket, remote, error),
            }
        }
        self.unfinished.push_back(Token::Flow(id));
    }
}
