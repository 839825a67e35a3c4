//! IP packets for what crosses no wire: echo messages, and the capture's record of datagrams and
//! of refused connections.

use std::net::{IpAddr, SocketAddr};

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    Icmpv4Packet, Icmpv6Packet, IpProtocol, IpRepr, TcpPacket, TcpSeqNumber, UdpPacket, UdpRepr,
};

use super::Stack;
use crate::protocol::{ToGateway, Transport};

const ECHO_HEADER: usize = 8;
const TCP_HEADER: u8 = 20;

/// The types of an echo request and its reply.
const V4: (u8, u8) = (8, 0);
const V6: (u8, u8) = (128, 129);

fn echo_types(address: IpAddr) -> (u8, u8) {
    if address.is_ipv4() { V4 } else { V6 }
}

pub(super) fn is_echo_request(message: &[u8], destination: IpAddr) -> bool {
    message.len() >= ECHO_HEADER && message[..2] == [echo_types(destination).0, 0]
}

pub(super) fn make_echo_reply(request: &mut [u8], destination: IpAddr) {
    if let Some(kind) = request.first_mut() {
        *kind = echo_types(destination).1;
    }
}

/// An echo request of ICMP as one of ICMPv6, or the reverse. The kernel fills the checksum in.
pub(super) fn in_other_version(request: &[u8]) -> Vec<u8> {
    match request {
        [kind, rest @ ..] => [&[if *kind == V4.0 { V6.0 } else { V4.0 }], rest].concat(),
        [] => Vec::new(),
    }
}

/// Sets the identifier and the checksum of an echo message.
pub(super) fn finish_echo(
    message: &mut [u8],
    identifier: u16,
    source: IpAddr,
    destination: IpAddr,
) {
    if message.len() < ECHO_HEADER {
        return;
    }
    message[4..6].copy_from_slice(&identifier.to_be_bytes());
    match (source, destination) {
        (IpAddr::V6(source), IpAddr::V6(destination)) => {
            Icmpv6Packet::new_unchecked(message).fill_checksum(&source, &destination);
        }
        _ => Icmpv4Packet::new_unchecked(message).fill_checksum(),
    }
}

impl Stack {
    fn capture_packet(
        &mut self,
        source: SocketAddr,
        destination: SocketAddr,
        protocol: IpProtocol,
        payload: &[u8],
    ) {
        let header =
            IpRepr::new(source.ip().into(), destination.ip().into(), protocol, payload.len(), 64);
        let mut packet = vec![0; header.header_len()];
        header.emit(&mut packet[..], &ChecksumCapabilities::default());
        packet.extend_from_slice(payload);
        self.tell_gateway(ToGateway::Packet(packet));
    }

    pub(super) fn capture_datagram(
        &mut self,
        transport: Transport,
        source: SocketAddr,
        destination: SocketAddr,
        payload: &[u8],
    ) {
        // A host with the other version of IP can send a little more than fits.
        if !self.capture || payload.len() > 65507 {
            return;
        }
        if transport == Transport::Ping {
            let protocol = if source.is_ipv4() { IpProtocol::Icmp } else { IpProtocol::Icmpv6 };
            return self.capture_packet(source, destination, protocol, payload);
        }
        let header = UdpRepr { src_port: source.port(), dst_port: destination.port() };
        let mut datagram = vec![0; header.header_len() + payload.len()];
        header.emit(
            &mut UdpPacket::new_unchecked(&mut datagram[..]),
            &source.ip().into(),
            &destination.ip().into(),
            payload.len(),
            |room| room.copy_from_slice(payload),
            &ChecksumCapabilities::default(),
        );
        self.capture_packet(source, destination, IpProtocol::Udp, &datagram);
    }

    /// Records a SYN and the reset that answers it.
    pub(super) fn capture_refusal(&mut self, client: SocketAddr, server: SocketAddr) {
        if !self.capture {
            return;
        }
        for (source, destination, is_answer) in [(client, server, false), (server, client, true)] {
            let mut segment = TcpPacket::new_unchecked([0; TCP_HEADER as usize]);
            segment.set_src_port(source.port());
            segment.set_dst_port(destination.port());
            segment.set_header_len(TCP_HEADER);
            segment.set_syn(!is_answer);
            segment.set_rst(is_answer);
            segment.set_ack(is_answer);
            segment.set_ack_number(TcpSeqNumber(is_answer.into()));
            segment.fill_checksum(&source.ip().into(), &destination.ip().into());
            self.capture_packet(source, destination, IpProtocol::Tcp, &segment.into_inner());
        }
    }
}
