//! The part of rtnetlink that lists interfaces, addresses and routes. Nothing can be changed.

use std::net::IpAddr;

use ipnet::IpNet;
use nix::Result;
use nix::errno::Errno;

use super::Stack;
use super::mailbox::Envelope;
use super::socket::SocketId;
use crate::address::{Address, Family};
use crate::interfaces::{GATEWAY_V4, GATEWAY_V6, INTERFACES, Interface};

const HEADER_SIZE: usize = 16;
const LINK_HEADER_SIZE: usize = 16;
const ERROR: u16 = 2;
const DONE: u16 = 3;
const FLAG_MULTI: u16 = 0x2;
const FLAG_ACK: u16 = 0x4;
const FLAG_DUMP: u16 = 0x300;
const OPERATIONAL_UP: u8 = 6;
const PERMANENT: u8 = 0x80;

/// One request of the guest.
struct Request<'a> {
    header: &'a [u8; HEADER_SIZE],
    body: &'a [u8],
    /// The guest's netlink port.
    port: u32,
}

impl Request<'_> {
    fn half(&self, offset: usize) -> u16 {
        u16::from_ne_bytes([self.header[offset], self.header[offset + 1]])
    }

    fn reply(&self, kind: u16, flags: u16, body: &[u8]) -> Vec<u8> {
        let length = u32::try_from(HEADER_SIZE + body.len()).unwrap_or(u32::MAX).to_ne_bytes();
        let sequence = &self.header[8..12];
        [
            &length,
            &kind.to_ne_bytes()[..],
            &flags.to_ne_bytes(),
            sequence,
            &self.port.to_ne_bytes(),
            body,
        ]
        .concat()
    }

    fn acknowledge(&self, error: i32) -> Vec<u8> {
        self.reply(ERROR, 0, &[&(-error).to_ne_bytes()[..], self.header].concat())
    }

    /// The datagrams that answer the request.
    fn answer(&self) -> Vec<Vec<u8>> {
        let kind = self.half(4);
        let flags = self.half(6);
        // Types come in fours: new, delete, get and set.
        if kind % 4 != 2 || kind < libc::RTM_NEWLINK {
            return vec![self.acknowledge(libc::EPERM)];
        }
        if flags & FLAG_DUMP != 0 {
            let entries = dump(kind, self.body.first().copied().unwrap_or(0));
            let list: Vec<u8> =
                entries.iter().flat_map(|e| self.reply(kind - 2, FLAG_MULTI, e)).collect();
            let done = self.reply(DONE, FLAG_MULTI, &[0; 4]);
            return if list.is_empty() { vec![done] } else { vec![list, done] };
        }
        if kind != libc::RTM_GETLINK {
            return vec![self.acknowledge(libc::EOPNOTSUPP)];
        }
        let Some(interface) = INTERFACES.iter().find(|interface| self.names(interface)) else {
            return vec![self.acknowledge(libc::ENODEV)];
        };
        let mut answers = vec![self.reply(libc::RTM_NEWLINK, 0, &link(interface))];
        answers.extend((flags & FLAG_ACK != 0).then(|| self.acknowledge(0)));
        answers
    }

    fn names(&self, interface: &Interface) -> bool {
        let by_name = attribute(libc::IFLA_IFNAME, &label(interface));
        let mut attributes =
            self.body.get(LINK_HEADER_SIZE..).unwrap_or_default().windows(by_name.len());
        self.body.get(4..8) == Some(&index(interface)) || attributes.any(|bytes| bytes == by_name)
    }
}

fn attribute(kind: u16, data: &[u8]) -> Vec<u8> {
    let length = u16::try_from(4 + data.len()).unwrap_or(u16::MAX);
    let mut bytes = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), data].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn index(interface: &Interface) -> [u8; 4] {
    u32::from(interface.index).to_ne_bytes()
}

fn label(interface: &Interface) -> Vec<u8> {
    [interface.name.as_bytes(), &[0]].concat()
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    }
}

fn family_of(address: IpAddr) -> u8 {
    let family = if address.is_ipv4() { Family::Inet } else { Family::Inet6 };
    family.number().to_le_bytes()[0]
}

fn link(interface: &Interface) -> Vec<u8> {
    let broadcast = if interface.is_loopback() { [0; 6] } else { [0xff; 6] };
    [
        &[0, 0][..],
        &interface.hardware_type.to_ne_bytes(),
        &index(interface),
        &(interface.flags | libc::IFF_LOWER_UP).to_ne_bytes(),
        &[0; 4],
        &attribute(libc::IFLA_IFNAME, &label(interface)),
        &attribute(libc::IFLA_MTU, &interface.mtu.to_ne_bytes()),
        &attribute(libc::IFLA_TXQLEN, &1000_u32.to_ne_bytes()),
        &attribute(libc::IFLA_OPERSTATE, &[OPERATIONAL_UP]),
        &attribute(libc::IFLA_ADDRESS, &interface.hardware_address),
        &attribute(libc::IFLA_BROADCAST, &broadcast),
    ]
    .concat()
}

fn address(interface: &Interface, net: IpNet) -> Vec<u8> {
    let scope = if interface.is_loopback() { libc::RT_SCOPE_HOST } else { libc::RT_SCOPE_UNIVERSE };
    let mut entry =
        [[family_of(net.addr()), net.prefix_len(), PERMANENT, scope], index(interface)].concat();
    entry.extend(attribute(libc::IFA_ADDRESS, &octets(net.addr())));
    if net.addr().is_ipv4() {
        entry.extend(attribute(libc::IFA_LOCAL, &octets(net.addr())));
        if !interface.is_loopback() {
            entry.extend(attribute(libc::IFA_BROADCAST, &octets(net.broadcast())));
        }
        entry.extend(attribute(libc::IFA_LABEL, &label(interface)));
    }
    entry
}

fn default_route(gateway: IpAddr) -> Vec<u8> {
    let table = libc::RT_TABLE_MAIN;
    let origin = libc::RTPROT_STATIC;
    [
        &[family_of(gateway), 0, 0, 0, table, origin, libc::RT_SCOPE_UNIVERSE, libc::RTN_UNICAST][..],
        &[0; 4],
        &attribute(libc::RTA_GATEWAY, &octets(gateway)),
        &attribute(libc::RTA_OIF, &index(Interface::towards(gateway))),
    ]
    .concat()
}

/// The entries of a table, each of which begins with its family.
fn dump(kind: u16, family: u8) -> Vec<Vec<u8>> {
    let mut entries: Vec<Vec<u8>> = match kind {
        libc::RTM_GETLINK => return INTERFACES.iter().map(link).collect(),
        libc::RTM_GETADDR => {
            let v4 = INTERFACES.iter().map(|interface| address(interface, interface.v4.into()));
            v4.chain(INTERFACES.iter().map(|interface| address(interface, interface.v6.into())))
                .collect()
        }
        libc::RTM_GETROUTE => {
            vec![default_route(GATEWAY_V4.into()), default_route(GATEWAY_V6.into())]
        }
        _ => Vec::new(),
    };
    entries.retain(|entry| family == 0 || entry[0] == family);
    entries
}

/// The answers to every request in a datagram.
fn answers(mut bytes: &[u8], port: u32) -> Vec<Vec<u8>> {
    let mut answers = Vec::new();
    while let Some(header) = bytes.first_chunk::<HEADER_SIZE>() {
        let length = u32::from_ne_bytes([header[0], header[1], header[2], header[3]]) as usize;
        let Some(body) = bytes.get(HEADER_SIZE..length) else { break };
        answers.extend(Request { header, body, port }.answer());
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
    }
    answers
}

impl Stack {
    /// A netlink port is only copied into the answers here, so they need not be unique.
    pub(super) fn bind_netlink(&mut self, id: SocketId, port: u32, pid: i32) -> Result<()> {
        let port = if port == 0 { pid.unsigned_abs() } else { port };
        self.socket(id)?.local.get_or_insert(Address::Netlink(port));
        Ok(())
    }

    pub(super) fn answer_netlink(&mut self, id: SocketId, request: &[u8]) -> Result<()> {
        let pid = self.mailbox(id)?.owner.as_ref().map_or(1, |owner| owner.pid);
        self.bind_netlink(id, 0, pid)?;
        let Address::Netlink(port) = self.local_address(id)? else { return Err(Errno::EINVAL) };
        for answer in answers(request, port) {
            self.send_from_kernel(id, &answer)?;
        }
        Ok(())
    }

    /// Gives a netlink socket a message whose sender is the kernel.
    pub fn send_from_kernel(&mut self, id: SocketId, message: &[u8]) -> Result<()> {
        if self.describe(id)?.family != crate::Family::Netlink {
            return Err(Errno::EINVAL);
        }
        let envelope = Envelope::from(Address::Netlink(0));
        self.deliver(id, message, &[], envelope).map_err(|_| Errno::ENOBUFS)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn every_answer_is_a_whole_message(length in 0_u32..64, kind in 0_u16..40, rest: Vec<u8>) {
            let request = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &rest].concat();
            for answer in answers(&request, 7) {
                prop_assert!(answer.len() > HEADER_SIZE && answer.len() % 4 == 0);
                prop_assert_eq!(&answer[12..16], &7_u32.to_ne_bytes());
            }
        }
    }
}
