//! A pair of smoltcp sockets, and the wire between them.
//!
//! Every TCP connection has both of its ends here: two of the guest's sockets, or one and the
//! stand-in for a remote host. Each is alone in its socket set and gets packets only from its
//! partner, so the cost of a packet does not grow with the number of connections. The wire loses
//! nothing and has no delay, so no timer is ever needed and the clock stands still.

use std::collections::VecDeque;
use std::net::SocketAddr;

use memmap2::MmapMut;
use nix::Result;
use nix::errno::Errno;
use self_cell::{MutBorrow, self_cell};
use smoltcp::iface::{self, Interface, PollResult, SocketSet};
use smoltcp::phy::{self, Checksum, ChecksumCapabilities, DeviceCapabilities, Medium};
use smoltcp::socket::{Socket, tcp};
use smoltcp::time::Instant;
use smoltcp::wire::HardwareAddress;

const MTU: usize = 65535;
/// What one packet holds with either version of IP. The window then needs no scaling, whose
/// rounding could make a receiver drop a byte that no timer would send again.
pub(super) const BUFFER_SIZE: usize = 65440;
const SPARE_LINKS: usize = 16;
const NOW: Instant = Instant::ZERO;

/// The two sockets of a connection: the one that connected, then the one that accepted.
pub(super) struct Sockets<'a>([SocketSet<'a>; 2]);

impl<'a> Sockets<'a> {
    pub fn side(&mut self, side: usize) -> &mut tcp::Socket<'a> {
        let (_, Socket::Tcp(socket)) =
            self.0[side].iter_mut().next().expect("a set has its socket");
        socket
    }
}

self_cell! {
    /// The sockets with their buffers, which are mapped so that only used pages take memory.
    pub(super) struct Link {
        owner: MutBorrow<MmapMut>,
        #[not_covariant]
        dependent: Sockets,
    }
}

impl Link {
    fn allocate() -> Result<Link> {
        let pages = MmapMut::map_anon(4 * BUFFER_SIZE).map_err(|_| Errno::ENOBUFS)?;
        Ok(Link::new(MutBorrow::new(pages), |pages| {
            let halves = pages.borrow_mut().split_at_mut(2 * BUFFER_SIZE);
            Sockets([halves.0, halves.1].map(|half| {
                let (input, output) = half.split_at_mut(BUFFER_SIZE);
                let mut socket =
                    tcp::Socket::new(tcp::SocketBuffer::new(input), tcp::SocketBuffer::new(output));
                socket.set_nagle_enabled(false);
                socket.set_ack_delay(None);
                let mut set = SocketSet::new(Vec::with_capacity(1));
                set.add(socket);
                set
            }))
        }))
    }
}

/// The packets on their way, and the buffers that carried earlier ones.
#[derive(Default)]
struct PacketQueues {
    inbound: VecDeque<Packet>,
    outbound: Outbound,
}

#[derive(Default)]
struct Outbound {
    packets: VecDeque<Packet>,
    spare: Vec<Vec<u8>>,
    captured: Option<Vec<Vec<u8>>>,
}

struct Packet {
    buffer: Vec<u8>,
    length: usize,
}

impl phy::RxToken for &Packet {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.buffer[..self.length])
    }
}

impl phy::TxToken for &mut Outbound {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, write: F) -> R {
        let mut buffer = self.spare.pop().unwrap_or_else(|| vec![0; MTU]);
        let result = write(&mut buffer[..length]);
        if let Some(captured) = &mut self.captured {
            captured.push(buffer[..length].to_vec());
        }
        self.packets.push_back(Packet { buffer, length });
        result
    }
}

impl phy::Device for PacketQueues {
    type RxToken<'a> = &'a Packet;
    type TxToken<'a> = &'a mut Outbound;

    fn receive(&mut self, _: Instant) -> Option<(&Packet, &mut Outbound)> {
        Some((self.inbound.front()?, &mut self.outbound))
    }

    fn transmit(&mut self, _: Instant) -> Option<&mut Outbound> {
        Some(&mut self.outbound)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = MTU;
        capabilities.checksum = ChecksumCapabilities::ignored();
        if self.outbound.captured.is_some() {
            capabilities.checksum.ipv4 = Checksum::Tx;
            capabilities.checksum.tcp = Checksum::Tx;
        }
        capabilities
    }
}

/// Carries packets for one link at a time.
pub(super) struct Wire {
    interface: Interface,
    queues: PacketQueues,
    spare: Vec<Link>,
}

impl Wire {
    pub fn new(capture: bool) -> Wire {
        let mut queues = PacketQueues::default();
        queues.outbound.captured = capture.then(Vec::new);
        let mut interface =
            Interface::new(iface::Config::new(HardwareAddress::Ip), &mut queues, NOW);
        interface.set_any_ip(true);
        Wire { interface, queues, spare: Vec::new() }
    }

    /// Makes a link and carries out its handshake.
    pub fn connect(&mut self, client: SocketAddr, server: SocketAddr) -> Result<Link> {
        let mut link = self.spare.pop().map_or_else(Link::allocate, Ok)?;
        link.with_dependent_mut(|_, sockets| {
            sockets.side(1).listen(server).map_err(|_| Errno::ECONNREFUSED)?;
            let context = self.interface.context();
            sockets.side(0).connect(context, server, client).map_err(|_| Errno::ENETUNREACH)?;
            self.exchange(sockets);
            if sockets.side(1).may_send() { Ok(()) } else { Err(Errno::ENETUNREACH) }
        })?;
        Ok(link)
    }

    /// Passes packets between the two sockets until neither sends any. Returns whether either sent
    /// one.
    pub fn exchange(&mut self, sockets: &mut Sockets) -> bool {
        let mut turns = 0;
        let mut silent = 0;
        while silent < 2 {
            let set = &mut sockets.0[turns % 2];
            while !self.queues.inbound.is_empty() {
                self.interface.poll_ingress_single(NOW, &mut self.queues, set);
                self.queues
                    .outbound
                    .spare
                    .extend(self.queues.inbound.pop_front().map(|p| p.buffer));
            }
            while self.interface.poll_egress(NOW, &mut self.queues, set) != PollResult::None {}
            std::mem::swap(&mut self.queues.inbound, &mut self.queues.outbound.packets);
            silent = if self.queues.inbound.is_empty() { silent + 1 } else { 0 };
            turns += 1;
        }
        turns > 2
    }

    /// Keeps the link of a finished connection for the next, which saves mapping its pages.
    pub fn recycle(&mut self, mut link: Link) {
        if self.spare.len() < SPARE_LINKS {
            link.with_dependent_mut(|_, sockets| {
                (0..2).for_each(|side| sockets.side(side).abort())
            });
            self.spare.push(link);
        }
    }

    pub fn take_captured(&mut self) -> impl Iterator<Item = Vec<u8>> {
        self.queues.outbound.captured.iter_mut().flat_map(|packets| packets.drain(..))
    }
}
