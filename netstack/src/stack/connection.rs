//! An established TCP connection: moves bytes between two descriptors and their smoltcp sockets,
//! and passes on the end of a stream or a reset only after the bytes that came before it.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use nix::Result;
use nix::sys::epoll::EpollFlags;
use nix::sys::socket::Shutdown;
use smoltcp::socket::tcp;

use super::Stack;
use super::counters::{Count, Counters};
use super::end::{End, Input};
use super::link::{Link, Sockets, Wire};
use super::poller::{Interest, Token};
use super::socket::{SocketId, State, shut_down_guest};
use crate::host;
use crate::protocol::{ToGateway, Traffic};
use crate::site::{Inspector, Violation};

/// How many buffers a connection moves before the others have their turn.
const ROUNDS: usize = 8;
/// How many bytes may be sent to a closed socket before the sender is reset without first getting
/// what that socket had sent.
const MAX_UNDELIVERED: usize = 4 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Ending {
    Finish,
    Reset,
}

/// Holds back what the guest sends to a host until it is known to be meant for that host.
struct SiteFilter {
    inspector: Inspector,
    cleared: Vec<u8>,
}

/// One side of a connection.
pub(super) struct Side {
    /// `None` once this side has closed.
    end: Option<End>,
    socket: Option<SocketId>,
    /// It is the guest's, or was until that closed it.
    is_guest: bool,
    /// How the descriptor's stream ended.
    ending: Option<Ending>,
    /// The descriptor has been told that the other side's stream ended.
    eof_delivered: bool,
    /// The guest has shut down reading, so what arrives is dropped without complaint.
    read_shut: bool,
    /// The other side is gone, and the guest's writes have been made to fail.
    writes_fail: bool,
    /// What the descriptor has taken.
    delivered: Count,
    /// The bytes that could not be delivered.
    undelivered: usize,
    /// The close is to be a reset, as `SO_LINGER` can ask.
    abortive: bool,
    was_reset: bool,
    /// The guest is known to have closed its descriptor.
    closed: bool,
    site_filter: Option<SiteFilter>,
    violation: Option<Violation>,
}

impl Side {
    fn new(end: End, socket: Option<SocketId>, inspector: Option<Inspector>) -> Side {
        Side {
            end: Some(end),
            socket,
            ending: None,
            is_guest: socket.is_some(),
            eof_delivered: false,
            read_shut: false,
            writes_fail: false,
            delivered: Count::default(),
            undelivered: 0,
            abortive: false,
            was_reset: false,
            closed: false,
            site_filter: inspector.map(|inspector| SiteFilter { inspector, cleared: Vec::new() }),
            violation: None,
        }
    }

    /// Moves bytes from the descriptor into the socket.
    fn read_descriptor(&mut self, tcp: &mut tcp::Socket) {
        let Some(end) = &mut self.end else { return };
        if self.ending.is_some() || !end.may_have_input() || !tcp.can_send() {
            return;
        }
        let input = tcp.send(|room| match end.read(room) {
            Input::Bytes(count) => (count, Input::Bytes(count)),
            other => (0, other),
        });
        match input {
            Ok(Input::Finished) => self.ending = Some(Ending::Finish),
            Ok(Input::Reset) => self.ending = Some(Ending::Reset),
            _ => {}
        }
    }

    /// Moves bytes from the socket to the descriptor. Returns whether any moved.
    fn write_descriptor(&mut self, tcp: &mut tcp::Socket) -> bool {
        let Some(end) = &mut self.end else { return false };
        let mut write = |bytes: &[u8]| {
            end.write(bytes)
                .inspect(|&count| {
                    self.delivered.add(Count { bytes: count as u64, packets: (count > 0).into() })
                })
                .unwrap_or_else(|_| {
                    if !self.read_shut || end.has_hung_up() {
                        self.undelivered += bytes.len();
                    }
                    bytes.len()
                })
        };
        let Some(site_filter) = &mut self.site_filter else {
            let deliver = |bytes: &mut [u8]| {
                let count = write(bytes);
                (count, count > 0)
            };
            return tcp.can_recv() && tcp.recv(deliver) == Ok(true);
        };
        let mut moved = false;
        if site_filter.cleared.is_empty() && tcp.can_recv() {
            let verdict = tcp.recv(|bytes| {
                (bytes.len(), site_filter.inspector.feed(bytes, &mut site_filter.cleared))
            });
            if let Ok(Err(violation)) = verdict {
                self.violation = Some(violation);
                return true;
            }
            moved = true;
        }
        if !site_filter.cleared.is_empty() {
            let count = write(&site_filter.cleared);
            site_filter.cleared.drain(..count);
            moved |= count > 0;
        }
        if site_filter.cleared.is_empty() && site_filter.inspector.is_finished() {
            self.site_filter = None;
        }
        moved
    }

    /// Passes on an end of stream or a reset, and closes the descriptor when no data is left for
    /// it.
    fn propagate_close(&mut self, tcp: &mut tcp::Socket, partner_is_gone: bool) {
        let Some(end) = &mut self.end else {
            if tcp.can_recv() && tcp.is_open() {
                tcp.abort();
            }
            return;
        };
        let was_cut_off = tcp.state() == tcp::State::Closed && self.ending.is_none();
        // Closing with data queued could stall: smoltcp ignores window updates in LAST-ACK.
        let flushed = self.ending.is_some() && tcp.send_queue() == 0;
        let must_reset =
            self.ending == Some(Ending::Reset) || self.undelivered > 0 || self.abortive;
        if flushed && must_reset || self.undelivered > MAX_UNDELIVERED || self.violation.is_some() {
            tcp.abort();
            return self.reset();
        }
        if flushed {
            tcp.close();
        }
        if was_cut_off
            && tcp.can_recv()
            && end.is_guest()
            && !std::mem::replace(&mut self.writes_fail, true)
        {
            // A writer that does not read must not block for ever.
            host::shut_down(end.fd(), Shutdown::Read);
        }
        let all_given =
            !tcp.can_recv() && self.site_filter.as_ref().is_none_or(|s| s.cleared.is_empty());
        if all_given && !self.eof_delivered {
            match tcp.recv(|_| (0, ())) {
                Ok(()) => {}
                Err(tcp::RecvError::InvalidState) => return self.reset(),
                Err(tcp::RecvError::Finished) => {
                    host::shut_down(end.fd(), Shutdown::Write);
                    self.eof_delivered = true;
                }
            }
        }
        // A host socket can be closed while its peer is open: the kernel finishes the connection.
        let is_orphan = partner_is_gone && !end.is_guest();
        let is_over = self.eof_delivered && (flushed || !tcp.is_open() || is_orphan);
        if is_over || flushed && end.is_guest() && end.has_hung_up() {
            self.was_reset = was_cut_off;
            self.end.take().into_iter().for_each(End::close);
        }
    }

    fn reset(&mut self) {
        self.was_reset = true;
        self.end.take().into_iter().for_each(End::reset);
    }
}

pub(super) struct Connection {
    link: Link,
    sides: [Side; 2],
    server: SocketAddr,
    /// The side that is a socket of the host, and the request that it answered.
    outside: Option<(usize, Option<u64>)>,
}

impl Connection {
    /// What it has carried, unless it stays inside the sandbox.
    pub fn traffic(&self) -> Option<Traffic> {
        let (host, dial) = self.outside?;
        let sent = self.sides[host].delivered.bytes;
        let received = self.sides[1 - host].delivered.bytes;
        Some(Traffic { dial, port: self.server.port(), sent, received })
    }

    pub fn count_into(&self, counters: &mut Counters) {
        for (to, from) in [(0, 1), (1, 0)].map(|(to, from)| (&self.sides[to], &self.sides[from])) {
            counters.carried(from.is_guest, to.is_guest, to.delivered);
        }
        counters.active_opens += u64::from(self.sides[0].is_guest);
        counters.passive_opens += u64::from(self.sides[1].is_guest);
    }

    /// How much a host's socket has been sent, while the connection has one.
    pub fn sent_to_host(&self) -> Option<u64> {
        let mut ends = self.sides.iter().filter_map(|side| side.end.as_ref());
        ends.find(|end| !end.is_guest()).map(|end| end.written)
    }
}

/// Moves what can move now. Returns whether it stopped only to let others have a turn.
fn pump(sides: &mut [Side; 2], sockets: &mut Sockets, wire: &mut Wire) -> bool {
    let open = |sides: &[Side; 2]| sides.iter().filter(|side| side.end.is_some()).count();
    for _ in 0..ROUNDS {
        let open_before = open(sides);
        (0..2).for_each(|side| sides[side].read_descriptor(sockets.side(side)));
        let mut moved = wire.exchange(sockets);
        for side in 0..2 {
            moved |= sides[side].write_descriptor(sockets.side(side));
            let partner_is_gone = sides[1 - side].end.is_none();
            sides[side].propagate_close(sockets.side(side), partner_is_gone);
        }
        moved |= wire.exchange(sockets);
        if !moved && open(sides) == open_before {
            return false;
        }
    }
    true
}

/// One of the two ends of a new connection.
pub(super) enum Endpoint {
    /// A guest's socket, already drained of the bytes that kept it unwritable while it connected.
    Guest(SocketId),
    /// A socket of the host, the check on what is sent to it, and the request that dialled it.
    Host(OwnedFd, Option<Inspector>, Option<u64>),
}

impl Stack {
    /// Joins a client and a server.
    pub(super) fn establish(
        &mut self,
        endpoints: [Endpoint; 2],
        client: SocketAddr,
        server: SocketAddr,
    ) -> Result<()> {
        let link = self.wire.connect(client, server)?;
        let id = self.next_id();
        let token = Token::Connection(id);
        let mut outside = None;
        for (side, endpoint) in endpoints.iter().enumerate() {
            if let Endpoint::Host(fd, _, dial) = endpoint {
                outside = Some((side, *dial));
                self.poller.watch(fd, token, Interest::Input)?;
            }
        }
        let [first, second] = endpoints;
        let sides = [self.make_side(id, 0, first)?, self.make_side(id, 1, second)?];
        self.connections.insert(id, Connection { link, sides, server, outside });
        Ok(())
    }

    fn make_side(&mut self, connection: u64, side: usize, endpoint: Endpoint) -> Result<Side> {
        match endpoint {
            Endpoint::Host(fd, inspector, _) => {
                Ok(Side::new(End::new(fd, Token::Connection(connection)), None, inspector))
            }
            Endpoint::Guest(id) => {
                let socket = self.socket(id)?;
                let fd = socket.end.take().ok_or(nix::errno::Errno::ECONNRESET)?;
                socket.state = State::Connected { connection, side };
                let room = socket.options.receive_buffer();
                self.poller.rewatch(&fd, Token::Socket(id), Interest::Input);
                let mut end = End::new(fd, Token::Socket(id));
                room.into_iter().for_each(|room| end.set_buffer_size(room));
                Ok(Side::new(end, Some(id), None))
            }
        }
    }

    pub(super) fn on_guest_event(
        &mut self,
        id: SocketId,
        connection: u64,
        side: usize,
        events: EpollFlags,
    ) {
        let (Some(socket), Some(found)) =
            (self.sockets.get(&id), self.connections.get_mut(&connection))
        else {
            return;
        };
        let side = &mut found.sides[side];
        side.end.iter_mut().for_each(|end| end.note(events));
        // Shutting down both directions looks like a close, too.
        let may_be_shut =
            (socket.write_shut || side.writes_fail) && (socket.read_shut || side.eof_delivered);
        if events.contains(EpollFlags::EPOLLHUP) && !may_be_shut {
            side.closed = true;
            side.abortive = socket.options.resets_on_close();
        }
        self.advance(connection);
    }

    pub(super) fn on_host_event(&mut self, connection: u64, events: EpollFlags) {
        let Some(found) = self.connections.get_mut(&connection) else { return };
        let ends = found.sides.iter_mut().filter_map(|side| side.end.as_mut());
        ends.filter(|end| !end.is_guest()).for_each(|end| end.note(events));
        self.advance(connection);
    }

    pub(super) fn shut_down_side(&mut self, connection: u64, side: usize, read: bool, write: bool) {
        let Some(found) = self.connections.get_mut(&connection) else { return };
        let side = &mut found.sides[side];
        side.read_shut |= read;
        if let Some(end) = &mut side.end {
            shut_down_guest(end.fd(), read, write);
            end.note(EpollFlags::EPOLLOUT);
        }
        self.advance(connection);
    }

    pub(super) fn set_buffer_size(&mut self, connection: u64, side: usize, bytes: usize) {
        if let Some(end) =
            self.connections.get_mut(&connection).and_then(|c| c.sides[side].end.as_mut())
        {
            end.set_buffer_size(bytes);
        }
    }

    fn advance(&mut self, id: u64) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        let Connection { link, sides, server, .. } = connection;
        if link.with_dependent_mut(|_, sockets| pump(sides, sockets, &mut self.wire)) {
            self.unfinished.push_back(Token::Connection(id));
        }
        let mut finished = [None; 2];
        for (side, finished) in sides.iter_mut().zip(&mut finished) {
            if let Some(Violation { site, named }) = side.violation.take() {
                let report = ToGateway::WrongSite { site, port: server.port(), named };
                self.deferred.messages.push((report, None));
            }
            match &mut side.end {
                Some(end) => {
                    end.check_marker(&self.close_tracker);
                    end.update_interest(&self.poller);
                }
                None => *finished = side.socket.take().map(|id| (id, side.closed, side.was_reset)),
            }
        }
        if sides.iter().all(|side| side.end.is_none())
            && let Some(connection) = self.connections.remove(&id)
        {
            connection.count_into(&mut self.counters);
            self.report_traffic(connection.traffic());
            self.wire.recycle(connection.link);
        }
        for (socket, closed, was_reset) in finished.into_iter().flatten() {
            if closed {
                self.remove(socket);
            } else {
                self.finish(socket, State::Finished { was_reset });
            }
        }
    }

    /// Leaves a socket that the guest may still hold without its end or an automatic port.
    pub(super) fn finish(&mut self, id: SocketId, state: State) {
        let Ok(socket) = self.socket(id) else { return };
        socket.state = state;
        socket.end = None;
        if socket.binding.is_some_and(|binding| !binding.is_explicit) {
            self.release_port(id);
        }
        self.wake(id);
    }
}
