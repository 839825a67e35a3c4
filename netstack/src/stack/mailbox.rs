//! The datagrams that wait for one socket.
//!
//! Their payloads wait in the kernel, where the guest can poll for them and `read` them unseen.
//! Their envelopes wait here. How much memory the kernel still charges to the stack's end tells
//! how many have been read, which keeps the two in step.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

use nix::Result;
use nix::errno::Errno;
use rustc_hash::FxHashMap;

use super::options::Options;
use super::socket::{Kind, Peer, SocketId, kernel_pair};
use crate::address::{Address, as_ipv6};
use crate::host;
use crate::interfaces::Interface;

/// What the sender of an IP datagram may choose for it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Marks {
    /// The time to live.
    pub hop_limit: Option<u8>,
    /// The type of service.
    pub traffic_class: Option<u8>,
    /// The size of the UDP datagrams that it is to be cut into, unless this is 0.
    pub segment_size: Option<u16>,
}

/// What is known of a datagram besides its payload.
#[derive(Clone, Debug)]
pub struct Envelope {
    /// The sender's address.
    pub source: Address,
    /// The sending process, for a unix socket.
    pub sender: Option<Peer>,
    pub(super) destination: Option<IpAddr>,
    pub(super) marks: Marks,
}

/// One ancillary message.
#[derive(Debug, PartialEq, Eq)]
pub struct Control {
    /// `cmsg_level`.
    pub level: i32,
    /// `cmsg_type`.
    pub kind: i32,
    /// The payload.
    pub data: Vec<u8>,
}

impl Envelope {
    pub(super) fn from(source: Address) -> Envelope {
        Envelope { source, sender: None, destination: None, marks: Marks::default() }
    }

    /// The ancillary messages that a socket with these options has asked for, in Linux's order.
    pub(super) fn controls(&self, options: &Options) -> Vec<Control> {
        use libc::{IPPROTO_IP, IPPROTO_IPV6};
        let Some(destination) = self.destination else { return Vec::new() };
        let index = i32::from(Interface::towards(destination).index).to_ne_bytes();
        let hops = i32::from(self.marks.hop_limit.unwrap_or(64)).to_ne_bytes();
        let class = self.marks.traffic_class.unwrap_or(0);
        let mut controls = Vec::new();
        let mut offer = |level, option, kind, data: &[&[u8]]| {
            if options.is_set(level, option) {
                controls.push(Control { level, kind, data: data.concat() });
            }
        };
        let mapped = as_ipv6(destination).octets();
        offer(IPPROTO_IPV6, libc::IPV6_RECVPKTINFO, libc::IPV6_PKTINFO, &[&mapped, &index]);
        if let IpAddr::V4(address) = destination {
            let address = address.octets();
            offer(IPPROTO_IP, libc::IP_PKTINFO, libc::IP_PKTINFO, &[&index, &address, &address]);
            offer(IPPROTO_IP, libc::IP_RECVTTL, libc::IP_TTL, &[&hops]);
            offer(IPPROTO_IP, libc::IP_RECVTOS, libc::IP_TOS, &[&[class]]);
        } else {
            offer(IPPROTO_IPV6, libc::IPV6_RECVHOPLIMIT, libc::IPV6_HOPLIMIT, &[&hops]);
            let class = i32::from(class).to_ne_bytes();
            offer(IPPROTO_IPV6, libc::IPV6_RECVTCLASS, libc::IPV6_TCLASS, &[&class]);
        }
        controls
    }
}

/// Measures the memory that the kernel charges for a datagram, its `skb->truesize`, on a private
/// socket pair.
pub(super) struct TruesizeProbe {
    pair: (OwnedFd, OwnedFd),
    known: FxHashMap<usize, usize>,
}

impl TruesizeProbe {
    const MAX_KNOWN: usize = 4096;

    pub fn new() -> Result<TruesizeProbe> {
        Ok(TruesizeProbe { pair: kernel_pair(Kind::Datagram, true)?, known: FxHashMap::default() })
    }

    fn measure(&mut self, payload: &[u8]) -> Result<usize> {
        if let Some(&truesize) = self.known.get(&payload.len()) {
            return Ok(truesize);
        }
        host::send(&self.pair.0, payload)?;
        let truesize = host::charged(&self.pair.0);
        host::receive(&self.pair.1, &mut [0])?;
        if self.known.len() >= TruesizeProbe::MAX_KNOWN {
            self.known.clear();
        }
        self.known.insert(payload.len(), truesize?);
        truesize
    }
}

/// A datagram that the guest wrote and that its receiver has no room for yet.
pub(super) struct PendingDatagram {
    pub payload: Vec<u8>,
    pub files: Vec<OwnedFd>,
    pub destination: Option<Address>,
}

#[derive(Default)]
pub(super) struct Mailbox {
    envelopes: VecDeque<(Envelope, usize)>,
    truesize: usize,
    /// The thread that is receiving. Others wait, so that each knows which envelope is its own.
    pub reader: Option<i32>,
    /// The destination of the next datagram that the guest writes, if not the peer.
    pub next_destination: Option<Address>,
    pub held: Option<PendingDatagram>,
    /// The guest has closed the socket, which stays only for what is held.
    pub is_closed: bool,
    /// The unix socket that this one is connected to.
    pub partner: Option<SocketId>,
    /// The process that last connected or sent.
    pub owner: Option<Peer>,
    /// The senders that wait for room here.
    pub blocked: Vec<SocketId>,
    /// The flows through the gateway, oldest first.
    pub flows: VecDeque<(SocketAddr, u64)>,
}

impl Mailbox {
    /// Queues a datagram. EAGAIN means that the mailbox is full.
    pub fn deliver(
        &mut self,
        end: &OwnedFd,
        truesize_probe: &mut TruesizeProbe,
        payload: &[u8],
        files: &[OwnedFd],
        envelope: Envelope,
    ) -> Result<()> {
        let truesize = truesize_probe.measure(payload)?;
        self.forget_read(end);
        host::send_datagram(end, payload, files)
            .map_err(|error| if error == Errno::ECONNRESET { Errno::EPIPE } else { error })?;
        self.truesize += truesize;
        self.envelopes.push_back((envelope, truesize));
        Ok(())
    }

    /// The envelopes of the datagrams that the guest has not read.
    pub fn unread(&mut self, end: &OwnedFd) -> impl Iterator<Item = &Envelope> {
        self.forget_read(end);
        self.envelopes.iter().map(|(envelope, _)| envelope)
    }

    fn forget_read(&mut self, end: &OwnedFd) {
        if self.envelopes.is_empty() {
            return;
        }
        // While the kernel frees a datagram, it charges one byte for it.
        const FREEING_SLACK: usize = 64;
        let charged = host::charged(end).unwrap_or(0).saturating_sub(FREEING_SLACK);
        while let Some(&(_, truesize)) = self.envelopes.front()
            && self.truesize - truesize >= charged
        {
            self.truesize -= truesize;
            self.envelopes.pop_front();
        }
    }
}
