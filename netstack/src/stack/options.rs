//! Socket options: which exist, what they hold, and which the kernel applies to the guest's end.
//!
//! Most TCP and IP options tune a network that the sandbox does not have. They are checked, kept
//! and read back. One that promises something that cannot be given fails with ENOPROTOOPT.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::time::Duration;

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOL_NETLINK, SOL_SOCKET};
use nix::Result;
use nix::errno::Errno;
use nix::sys::socket::{setsockopt, sockopt};
use nix::sys::time::TimeVal;

use super::Stack;
use super::mailbox::Marks;
use super::socket::{Description, Handled, Kind, Peer, SocketId, State};
use crate::address::Family;
use crate::protocol::Transport;

const MAX_GROUPS: usize = 20;
const ICMP6_FILTER: i32 = 1;
const TCP_INFO_SIZE: usize = 232;
const MSS: i32 = 65440;

/// Who answers for an option.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Handling {
    /// The stack alone.
    Stack,
    /// The kernel alone, on the guest's end.
    Kernel,
    /// The kernel, and the stack is told what is set.
    Both,
}

/// Who implements an option. Those left to the kernel change nothing but how the guest's own end
/// blocks, buffers and reads, whatever their value and whichever socket they land on.
fn handling(description: Description, level: i32, name: i32) -> Handling {
    let is_unix = description.family == Family::Unix;
    match (level, name) {
        (SOL_SOCKET, libc::SO_RCVTIMEO | libc::SO_SNDTIMEO) => Handling::Both,
        (SOL_SOCKET, libc::SO_PASSCRED) if is_unix => Handling::Both,
        (SOL_SOCKET, libc::SO_RCVLOWAT | libc::SO_PEEK_OFF | libc::SO_COOKIE) => Handling::Kernel,
        (SOL_SOCKET, libc::SO_TIMESTAMP | libc::SO_TIMESTAMPNS) => Handling::Kernel,
        (SOL_SOCKET, libc::SO_SNDBUF | libc::SO_RCVBUF) if is_unix => Handling::Kernel,
        _ => Handling::Stack,
    }
}

enum Shape {
    Flag {
        default: bool,
    },
    Number {
        default: i32,
        range: RangeInclusive<i32>,
    },
    /// A size, which Linux bounds and doubles.
    Buffer {
        default: i32,
        least: i32,
    },
    /// Bytes that are kept as they come.
    Bytes {
        default: &'static [u8],
        sizes: RangeInclusive<usize>,
    },
}

fn shape(description: Description, level: i32, name: i32) -> Result<Shape> {
    use libc::*;
    let off = Shape::Flag { default: false };
    let number = |default, range| Shape::Number { default, range };
    let bytes = |default: &'static [u8], sizes| Shape::Bytes { default, sizes };
    let Description { family, protocol, .. } = description;
    let has_level = match level {
        SOL_SOCKET => true,
        IPPROTO_IP => family.is_ip(),
        IPPROTO_IPV6 => family == Family::Inet6,
        IPPROTO_TCP | IPPROTO_UDP | IPPROTO_ICMPV6 => family.is_ip() && protocol == level,
        SOL_NETLINK => family == Family::Netlink,
        _ => false,
    };
    if !has_level {
        return Err(if family == Family::Unix { Errno::EOPNOTSUPP } else { Errno::ENOPROTOOPT });
    }
    Ok(match (level, name) {
        (SOL_SOCKET, SO_REUSEADDR | SO_REUSEPORT | SO_KEEPALIVE | SO_BROADCAST | SO_OOBINLINE)
        | (SOL_SOCKET, SO_DONTROUTE | SO_NO_CHECK | SO_PASSCRED | SO_DEBUG)
        | (IPPROTO_TCP, TCP_NODELAY | TCP_CORK)
        | (IPPROTO_IP, IP_RECVERR | IP_PKTINFO | IP_RECVTTL | IP_RECVTOS | IP_RETOPTS)
        | (IPPROTO_IP, IP_FREEBIND | IP_BIND_ADDRESS_NO_PORT)
        | (IPPROTO_IPV6, IPV6_V6ONLY | IPV6_RECVERR | IPV6_RECVPKTINFO | IPV6_RECVHOPLIMIT)
        | (IPPROTO_IPV6, IPV6_RECVTCLASS | IPV6_DONTFRAG | IPV6_FLOWINFO_SEND)
        | (SOL_NETLINK, NETLINK_EXT_ACK | NETLINK_CAP_ACK | NETLINK_GET_STRICT_CHK)
        | (SOL_NETLINK, NETLINK_NO_ENOBUFS) => off,
        (IPPROTO_TCP, TCP_QUICKACK)
        | (IPPROTO_IP, IP_MULTICAST_LOOP | IP_MULTICAST_ALL)
        | (IPPROTO_IPV6, IPV6_MULTICAST_LOOP | IPV6_MULTICAST_ALL) => Shape::Flag { default: true },
        (SOL_SOCKET, SO_SNDBUF) => Shape::Buffer { default: 212_992, least: 4608 },
        (SOL_SOCKET, SO_RCVBUF) => Shape::Buffer { default: 212_992, least: 2304 },
        (SOL_SOCKET, SO_PRIORITY) => number(0, 0..=6),
        (SOL_SOCKET, SO_LINGER) => bytes(&[0; 8], 8..=8),
        (SOL_SOCKET, SO_RCVTIMEO | SO_SNDTIMEO) => bytes(&[0; 16], 16..=16),
        (IPPROTO_UDP, UDP_SEGMENT) => number(0, 0..=65535),
        (IPPROTO_TCP, TCP_KEEPIDLE) => number(7200, 1..=32767),
        (IPPROTO_TCP, TCP_KEEPINTVL) => number(75, 1..=32767),
        (IPPROTO_TCP, TCP_KEEPCNT) => number(9, 1..=127),
        (IPPROTO_TCP, TCP_SYNCNT) => number(6, 1..=127),
        (IPPROTO_TCP, TCP_MAXSEG) => number(MSS, 0..=32767),
        (IPPROTO_TCP, TCP_LINGER2) => number(60, i32::MIN..=i32::MAX),
        (IPPROTO_TCP, TCP_USER_TIMEOUT | TCP_DEFER_ACCEPT | TCP_WINDOW_CLAMP)
        | (IPPROTO_TCP, TCP_NOTSENT_LOWAT | TCP_FASTOPEN)
        | (IPPROTO_IPV6, IPV6_MULTICAST_IF) => number(0, 0..=i32::MAX),
        (IPPROTO_TCP, TCP_CONGESTION) => bytes(b"reno\0\0\0\0\0\0\0\0\0\0\0\0", 1..=16),
        (IPPROTO_IP, IP_TOS) | (IPPROTO_IPV6, IPV6_TCLASS) => number(0, -1..=255),
        (IPPROTO_IP, IP_TTL) | (IPPROTO_IPV6, IPV6_UNICAST_HOPS) => number(64, -1..=255),
        (IPPROTO_IP, IP_MULTICAST_TTL) | (IPPROTO_IPV6, IPV6_MULTICAST_HOPS) => number(1, -1..=255),
        (IPPROTO_IP, IP_MTU_DISCOVER) | (IPPROTO_IPV6, IPV6_MTU_DISCOVER) => number(1, 0..=5),
        (IPPROTO_IP, IP_MULTICAST_IF) => bytes(&[0; 4], 4..=12),
        (IPPROTO_IP, IP_OPTIONS) => bytes(&[], 0..=0),
        (IPPROTO_ICMPV6, self::ICMP6_FILTER) => bytes(&[0; 32], 32..=32),
        _ => return Err(Errno::ENOPROTOOPT),
    })
}

fn int(value: impl Into<i32>) -> Vec<u8> {
    value.into().to_ne_bytes().to_vec()
}

/// The options that have been set on a socket.
#[derive(Clone, Default)]
pub(super) struct Options {
    values: Vec<(i32, i32, Vec<u8>)>,
    groups: Vec<IpAddr>,
}

impl Options {
    fn get(&self, level: i32, name: i32) -> Option<&[u8]> {
        self.values
            .iter()
            .find(|entry| (entry.0, entry.1) == (level, name))
            .map(|entry| &entry.2[..])
    }

    fn put(&mut self, level: i32, name: i32, value: Vec<u8>) {
        self.values.retain(|entry| (entry.0, entry.1) != (level, name));
        self.values.push((level, name, value));
    }

    fn number(&self, level: i32, name: i32) -> Option<i32> {
        self.get(level, name)?.first_chunk().copied().map(i32::from_ne_bytes)
    }

    pub fn is_set(&self, level: i32, name: i32) -> bool {
        self.number(level, name).is_some_and(|value| value != 0)
    }

    pub fn receive_buffer(&self) -> Option<usize> {
        usize::try_from(self.number(SOL_SOCKET, libc::SO_RCVBUF)?).ok()
    }

    pub fn resets_on_close(&self) -> bool {
        let lingers = self.is_set(SOL_SOCKET, libc::SO_LINGER);
        lingers && self.get(SOL_SOCKET, libc::SO_LINGER).is_some_and(|value| value[4..] == [0; 4])
    }

    pub fn reset_on_close(&mut self) {
        self.put(SOL_SOCKET, libc::SO_LINGER, [int(1), int(0)].concat());
    }

    pub fn has_joined(&self, group: IpAddr) -> bool {
        self.groups.contains(&group)
    }

    /// Fills in what the message itself did not choose.
    pub fn complete_marks(&self, marks: Marks, is_ipv4: bool) -> Marks {
        let (level, hops, class) = match is_ipv4 {
            true => (IPPROTO_IP, libc::IP_TTL, libc::IP_TOS),
            false => (IPPROTO_IPV6, libc::IPV6_UNICAST_HOPS, libc::IPV6_TCLASS),
        };
        let byte = |name| self.number(level, name).and_then(|value| u8::try_from(value).ok());
        Marks {
            hop_limit: marks.hop_limit.or(byte(hops)),
            traffic_class: marks.traffic_class.or(byte(class)),
            segment_size: marks
                .segment_size
                .or_else(|| self.number(libc::SOL_UDP, libc::UDP_SEGMENT)?.try_into().ok()),
        }
    }

    fn timeout(&self, name: i32) -> Option<TimeVal> {
        let (seconds, micros) = self.get(SOL_SOCKET, name)?.split_first_chunk()?;
        let micros = i64::from_ne_bytes(*micros.first_chunk()?);
        Some(TimeVal::new(i64::from_ne_bytes(*seconds), micros))
    }

    /// What an accepted unix socket takes from its listener.
    pub fn inherited_by_unix(&self) -> Options {
        let values = self.values.iter().filter(|entry| entry.1 == libc::SO_PASSCRED);
        Options { values: values.cloned().collect(), groups: Vec::new() }
    }

    /// Sets on a new guest's end what the kernel had on the socket that these came from.
    pub fn apply_to(&self, guest_end: &OwnedFd) -> Result<()> {
        if let Some(timeout) = self.timeout(libc::SO_RCVTIMEO) {
            setsockopt(guest_end, sockopt::ReceiveTimeout, &timeout)?;
        }
        if let Some(timeout) = self.timeout(libc::SO_SNDTIMEO) {
            setsockopt(guest_end, sockopt::SendTimeout, &timeout)?;
        }
        if self.is_set(SOL_SOCKET, libc::SO_PASSCRED) {
            setsockopt(guest_end, sockopt::PassCred, &true)?;
        }
        Ok(())
    }

    fn change_membership(&mut self, group: Option<IpAddr>, join: bool) -> Result<()> {
        let group = group.filter(IpAddr::is_multicast).ok_or(Errno::EINVAL)?;
        match (join, self.has_joined(group)) {
            (true, false) if self.groups.len() >= MAX_GROUPS => return Err(Errno::ENOBUFS),
            (true, false) => self.groups.push(group),
            // The same group may be joined on each interface.
            (true, true) => {}
            (false, true) => self.groups.retain(|&joined| joined != group),
            (false, false) => return Err(Errno::EADDRNOTAVAIL),
        }
        Ok(())
    }
}

/// Checks a value and gives the form in which it is read back.
fn normalise(shape: Shape, level: i32, value: &[u8]) -> Result<Vec<u8>> {
    let number = match (value.first_chunk(), value.first()) {
        (Some(&bytes), _) => Ok(i32::from_ne_bytes(bytes)),
        (None, Some(&byte)) if level == IPPROTO_IP => Ok(byte.into()),
        _ => Err(Errno::EINVAL),
    };
    match shape {
        Shape::Flag { .. } => Ok(int(number? != 0)),
        Shape::Number { range, .. } if !range.contains(&number?) => Err(Errno::EINVAL),
        Shape::Number { default, .. } => Ok(int(if number? == -1 { default } else { number? })),
        Shape::Buffer { least, .. } => Ok(int((2 * number?.clamp(0, 4 << 20)).max(least))),
        Shape::Bytes { sizes, .. } if value.len() < *sizes.start() => Err(Errno::EINVAL),
        Shape::Bytes { sizes, .. } => Ok(value[..value.len().min(*sizes.end())].to_vec()),
    }
}

impl Stack {
    /// Sets an option, unless or before the kernel has to.
    pub fn set_option(
        &mut self,
        id: SocketId,
        level: i32,
        name: i32,
        value: &[u8],
    ) -> Result<Handled> {
        let socket = self.socket(id)?;
        let handling = match socket.state {
            // Any earlier, a larger buffer would make the socket writable while it connects.
            State::Connected { .. } if (level, name) == (SOL_SOCKET, libc::SO_SNDBUF) => {
                Handling::Both
            }
            _ => handling(socket.description, level, name),
        };
        if handling != Handling::Kernel {
            self.record_option(id, level, name, value)?;
        }
        Ok(if handling == Handling::Stack { Handled::Here } else { Handled::ByKernel })
    }

    fn record_option(&mut self, id: SocketId, level: i32, name: i32, value: &[u8]) -> Result<()> {
        let socket = self.socket(id)?;
        let Description { family, kind, .. } = socket.description;
        let is_ip_datagram = family.is_ip() && kind == Kind::Datagram;
        match (level, name) {
            (IPPROTO_IP, libc::IP_ADD_MEMBERSHIP | libc::IP_DROP_MEMBERSHIP) if is_ip_datagram => {
                let group = value.first_chunk::<4>().copied().map(IpAddr::from);
                return socket.options.change_membership(group, name == libc::IP_ADD_MEMBERSHIP);
            }
            (IPPROTO_IPV6, libc::IPV6_ADD_MEMBERSHIP | libc::IPV6_DROP_MEMBERSHIP)
                if is_ip_datagram =>
            {
                let group = value.first_chunk::<16>().copied().map(IpAddr::from);
                return socket.options.change_membership(group, name == libc::IPV6_ADD_MEMBERSHIP);
            }
            // The interfaces never change, so no multicast group ever gets a message.
            (SOL_NETLINK, libc::NETLINK_ADD_MEMBERSHIP | libc::NETLINK_DROP_MEMBERSHIP)
                if family == Family::Netlink =>
            {
                return Ok(());
            }
            (IPPROTO_IPV6, libc::IPV6_V6ONLY) if socket.binding.is_some() => {
                return Err(Errno::EINVAL);
            }
            (SOL_SOCKET, libc::SO_MARK | libc::SO_SNDBUFFORCE | libc::SO_RCVBUFFORCE) => {
                return Err(Errno::EPERM);
            }
            _ => {}
        }
        let value = normalise(shape(socket.description, level, name)?, level, value)?;
        if level == SOL_SOCKET && matches!(name, libc::SO_RCVTIMEO | libc::SO_SNDTIMEO) {
            let micros = value.last_chunk().copied().map_or(0, i64::from_ne_bytes);
            if !(0..1_000_000).contains(&micros) {
                return Err(Errno::EDOM);
            }
        }
        socket.options.put(level, name, value);
        if (level, name) == (SOL_SOCKET, libc::SO_RCVBUF)
            && let State::Connected { connection, side } = socket.state
            && let Some(bytes) = socket.options.receive_buffer()
        {
            self.set_buffer_size(connection, side, bytes);
        }
        Ok(())
    }

    /// Reads an option. `None` means that the kernel has the answer, on the guest's end.
    pub fn option(&mut self, id: SocketId, level: i32, name: i32) -> Result<Option<Vec<u8>>> {
        let socket = self.socket(id)?;
        let description = socket.description;
        if handling(description, level, name) != Handling::Stack {
            return Ok(None);
        }
        let is_tcp = description.transport() == Some(Transport::Tcp);
        Ok(Some(match (level, name) {
            (SOL_SOCKET, libc::SO_DOMAIN) => int(description.family.number()),
            (SOL_SOCKET, libc::SO_TYPE) => int(description.type_number),
            (SOL_SOCKET, libc::SO_PROTOCOL) => int(description.protocol),
            (SOL_SOCKET, libc::SO_ACCEPTCONN) => int(matches!(socket.state, State::Listening(_))),
            (SOL_SOCKET, libc::SO_ERROR) => match socket.state {
                State::Paired | State::Finished { .. } => return Ok(None),
                _ => int(socket.error.take().map_or(0, |error| error as i32)),
            },
            (SOL_SOCKET, libc::SO_PEERCRED) => {
                let nobody = Peer { uid: u32::MAX, gid: u32::MAX, ..Peer::default() };
                socket.peer.as_ref().unwrap_or(&nobody).encode()
            }
            (SOL_SOCKET, libc::SO_PEERGROUPS) => {
                let groups = &socket.peer.as_ref().ok_or(Errno::ENODATA)?.groups;
                groups.iter().flat_map(|group| group.to_ne_bytes()).collect()
            }
            (SOL_SOCKET, libc::SO_SNDLOWAT) => int(1),
            (SOL_SOCKET, libc::SO_MARK) => int(0),
            (SOL_SOCKET, libc::SO_BINDTODEVICE) => Vec::new(),
            (IPPROTO_IP, libc::IP_MTU) | (IPPROTO_IPV6, libc::IPV6_MTU)
                if description.family.is_ip() =>
            {
                socket.remote.as_ref().map(|_| int(65535)).ok_or(Errno::ENOTCONN)?
            }
            (IPPROTO_TCP, libc::TCP_INFO) if is_tcp => {
                // There is no loss and no delay to report, only the state and the segment sizes.
                let mut info = vec![0; TCP_INFO_SIZE];
                info[0] = socket.state.tcp_number();
                info[16..24].copy_from_slice(&[int(MSS), int(MSS)].concat());
                info
            }
            _ => match (shape(description, level, name)?, socket.options.get(level, name)) {
                (_, Some(value)) => value.to_vec(),
                (Shape::Flag { default }, None) => int(default),
                (Shape::Number { default, .. } | Shape::Buffer { default, .. }, None) => {
                    int(default)
                }
                (Shape::Bytes { default, .. }, None) => default.to_vec(),
            },
        }))
    }

    /// How long a call may wait, under `SO_RCVTIMEO` or `SO_SNDTIMEO`.
    pub fn timeout(&self, id: SocketId, name: i32) -> Option<Duration> {
        let value = self.sockets.get(&id)?.options.timeout(name)?;
        let Ok(seconds) = u64::try_from(value.tv_sec()) else { return Some(Duration::ZERO) };
        let timeout =
            Duration::from_secs(seconds) + Duration::from_micros(value.tv_usec().unsigned_abs());
        (!timeout.is_zero()).then_some(timeout)
    }
}

impl State {
    /// Linux's number for the nearest TCP state.
    pub(super) fn tcp_number(&self) -> u8 {
        match self {
            State::Connected { .. } => 1,
            State::Connecting => 2,
            State::Listening(_) => 10,
            _ => 7,
        }
    }
}
