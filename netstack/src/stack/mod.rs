//! The guest's sockets.
//!
//! The descriptor that the guest holds is one end of a unix socket pair, so reading, writing and
//! polling need no help. The stack holds the other end, keeps the addresses and options, and one
//! thread moves the data.
//!
//! One lock guards all of it, and nothing blocks under it. Messages to the gateway and wake-ups
//! are collected, and sent when the lock has been released.

mod close_tracker;
mod connection;
mod counters;
mod datagram;
mod end;
mod link;
mod listener;
mod mailbox;
mod netlink;
mod network;
mod options;
mod packets;
mod poller;
mod ports;
mod socket;
mod tables;
mod tcp;
mod udp;
mod unix;

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use nix::Result;
use nix::errno::Errno;
use nix::sys::epoll::EpollFlags;
use rustc_hash::FxHashMap;

pub use self::datagram::{Arrival, Inbox, MAX_DATAGRAM};
pub use self::listener::Accepted;
pub use self::mailbox::{Control, Envelope, Marks};
pub use self::network::{Network, StackGuard};
use self::poller::{Poller, Token};
pub use self::socket::{Description, Handled, Kind, Peer, SocketId};
use self::socket::{Socket, State};
pub use self::tables::TABLES;
use crate::protocol::{Config, FromGateway, ToGateway, Traffic};

/// How far a call that may have to wait has come.
#[derive(Debug, PartialEq, Eq)]
pub enum Progress {
    /// It succeeded.
    Done,
    /// It cannot finish yet. A caller that blocks leaves a [`Waiter`] and asks again when woken;
    /// one that does not block gets this error.
    Wait(Errno),
    /// The descriptor cannot be used again, and [`Stack::renew`] must replace it before another
    /// attempt.
    Renew,
}

/// A blocked caller.
pub struct Waiter {
    /// The thread, which waits for one thing at a time.
    pub thread: i32,
    /// Makes it ask again.
    pub waker: std::task::Waker,
}

/// What is left to do once the lock is released.
#[derive(Default)]
struct Deferred {
    messages: Vec<(ToGateway, Option<OwnedFd>)>,
    woken: Vec<Waiter>,
    /// Datagram sockets with a new error, each after the process that used it last.
    failed: Vec<(i32, SocketId)>,
}

/// A request that the gateway has not answered yet.
enum Request {
    Tcp(SocketId),
    Bridge(SocketId),
    Flow,
}

/// Every socket of one sandbox.
pub struct Stack {
    sockets: FxHashMap<SocketId, Socket>,
    connections: FxHashMap<u64, connection::Connection>,
    flows: FxHashMap<u64, udp::Flow>,
    requests: FxHashMap<u64, Request>,
    ports: ports::Ports,
    unix_names: unix::Names,
    close_tracker: close_tracker::CloseTracker,
    truesize_probe: mailbox::TruesizeProbe,
    wire: link::Wire,
    counters: counters::Counters,
    poller: Poller,
    /// The sockets and flows that used up their turn with work left. They are served again after
    /// the others.
    unfinished: VecDeque<Token>,
    deferred: Deferred,
    /// How many threads are sending deferred messages, with the lock released.
    senders: usize,
    /// Room for the largest datagram.
    scratch: Vec<u8>,
    filler_size: usize,
    capture: bool,
    last_id: u64,
}

impl Stack {
    fn new(config: &Config, poller: Poller) -> Result<Stack> {
        Ok(Stack {
            sockets: FxHashMap::default(),
            connections: FxHashMap::default(),
            flows: FxHashMap::default(),
            requests: FxHashMap::default(),
            ports: ports::Ports::default(),
            unix_names: unix::Names::default(),
            close_tracker: close_tracker::CloseTracker::new()?,
            truesize_probe: mailbox::TruesizeProbe::new()?,
            wire: link::Wire::new(config.capture),
            counters: counters::Counters::default(),
            poller,
            unfinished: VecDeque::new(),
            deferred: Deferred::default(),
            senders: 0,
            scratch: vec![0; datagram::MAX_DATAGRAM],
            filler_size: end::filler_size()?,
            capture: config.capture,
            last_id: 0,
        })
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn tell_gateway(&mut self, message: ToGateway) {
        self.deferred.messages.push((message, None));
    }

    fn report_traffic(&mut self, traffic: impl IntoIterator<Item = Traffic>) {
        traffic.into_iter().for_each(|traffic| self.tell_gateway(ToGateway::Ended(traffic)));
    }

    /// Reports on the flows that the end of the run finds open.
    fn report_open_flows(&mut self) {
        let connections = self.connections.values().filter_map(connection::Connection::traffic);
        let open: Vec<_> =
            connections.chain(self.flows.values().map(|flow| flow.traffic)).collect();
        self.report_traffic(open);
    }

    /// A number that changes while data leaves for the host, or `None` if none is left to go.
    fn outbound_progress(&self) -> Option<u64> {
        let may_hold_datagrams = |socket: &Socket| {
            let is_open =
                socket.description.family.is_ip() && !(socket.read_shut && socket.write_shut);
            is_open && matches!(socket.state, State::Datagram(_))
        };
        let has_datagrams = self.flows.values().any(udp::Flow::is_dialling)
            || self.sockets.values().any(may_hold_datagrams);
        let sent = self.connections.values().filter_map(connection::Connection::sent_to_host);
        sent.chain(has_datagrams.then_some(0)).reduce(u64::wrapping_add)
    }

    fn on_event(&mut self, token: Token, events: EpollFlags) {
        match token {
            Token::Socket(id) => self.on_socket_event(id, events),
            Token::Connection(id) => self.on_host_event(id, events),
            Token::Flow(id) => self.on_flow_event(id),
        }
    }

    fn on_socket_event(&mut self, id: SocketId, events: EpollFlags) {
        let Some(socket) = self.sockets.get(&id) else { return };
        match socket.state {
            State::Connected { connection, side } => {
                self.on_guest_event(id, connection, side, events);
            }
            State::Datagram(_) => self.on_datagram_event(id, events),
            _ if events.contains(EpollFlags::EPOLLHUP) && socket.end.is_some() => self.remove(id),
            _ => {}
        }
    }

    fn on_gateway_message(&mut self, message: FromGateway, fd: Option<OwnedFd>) {
        let (id, outcome) = match message {
            FromGateway::Connected { id, site } => (id, Ok(site)),
            FromGateway::Failed { id, errno } => (id, Err(Errno::from_raw(errno))),
            FromGateway::Inbound { port } => {
                return fd.into_iter().for_each(|fd| self.on_inbound(port, fd, false));
            }
            FromGateway::Connect { port } => {
                return fd.into_iter().for_each(|fd| self.on_inbound(port, fd, true));
            }
        };
        // The kernel drops a descriptor in transit only when this process is at its limit of open
        // files.
        let fd = fd.ok_or(Errno::ENFILE);
        match self.requests.remove(&id) {
            Some(Request::Tcp(socket)) => {
                self.on_dialled(socket, id, outcome.and_then(|site| Ok((fd?, site))));
            }
            Some(Request::Bridge(socket)) => self.on_bridged(socket, outcome.map(drop)),
            Some(Request::Flow) => self.on_flow_dialled(id, outcome.and(fd)),
            None => {}
        }
    }
}
