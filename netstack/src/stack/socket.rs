//! The record of one socket, how it is created and removed, and the calls that all kinds share.

use std::mem;
use std::os::fd::OwnedFd;

use nix::Result;
use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, Shutdown, SockFlag, SockType, sockopt};

use super::listener::Listener;
use super::mailbox::Mailbox;
use super::options::Options;
use super::poller::{Interest, Token};
use super::ports::Binding;
use super::{Progress, Stack, Waiter, end};
use crate::address::{Address, Family};
use crate::host;
use crate::protocol::Transport;

/// The most sockets that a sandbox may have.
const MAX_SOCKETS: usize = 65536;
/// `SOCK_PACKET`, the highest type that Linux knows.
const LAST_TYPE: i32 = 10;

/// The inode of the guest's end of a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SocketId(pub u64);

/// How a socket carries data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// A stream of bytes.
    Stream,
    /// Messages, without a connection.
    Datagram,
    /// Messages over a connection.
    Sequenced,
}

/// What a socket was made as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Description {
    /// Its address family.
    pub family: Family,
    /// How it carries data.
    pub kind: Kind,
    /// Its `SOCK_*` value.
    pub type_number: i32,
    /// Its protocol, never the wildcard where there is a choice.
    pub protocol: i32,
}

impl Description {
    /// Checks the arguments of `socket`, whose type comes without flags.
    pub fn new(domain: i32, type_number: i32, protocol: i32) -> Result<Description> {
        use Family::{Inet, Inet6, Netlink, Unix};
        use libc::{IPPROTO_ICMP, IPPROTO_ICMPV6, IPPROTO_TCP, IPPROTO_UDP};
        use libc::{SOCK_DGRAM, SOCK_RAW, SOCK_SEQPACKET, SOCK_STREAM};
        let family = Family::from_number(domain).ok_or(Errno::EAFNOSUPPORT)?;
        let (kind, protocol) = match (family, type_number, protocol) {
            _ if !(0..=LAST_TYPE).contains(&type_number) => return Err(Errno::EINVAL),
            (Unix, SOCK_STREAM, 0 | 1) => (Kind::Stream, 0),
            (Unix, SOCK_DGRAM | SOCK_RAW, 0 | 1) => (Kind::Datagram, 0),
            (Unix, SOCK_SEQPACKET, 0 | 1) => (Kind::Sequenced, 0),
            (Inet | Inet6, SOCK_STREAM, 0 | IPPROTO_TCP) => (Kind::Stream, IPPROTO_TCP),
            (Inet | Inet6, SOCK_DGRAM, 0 | IPPROTO_UDP) => (Kind::Datagram, IPPROTO_UDP),
            (Inet, SOCK_DGRAM, IPPROTO_ICMP) | (Inet6, SOCK_DGRAM, IPPROTO_ICMPV6) => {
                (Kind::Datagram, protocol)
            }
            (Inet | Inet6, SOCK_RAW, 1..) => return Err(Errno::EPERM),
            (Netlink, SOCK_DGRAM | SOCK_RAW, libc::NETLINK_ROUTE) => (Kind::Datagram, protocol),
            (Unix, _, ..=-1 | 2..) | (_, SOCK_STREAM | SOCK_DGRAM | SOCK_RAW, _) => {
                return Err(Errno::EPROTONOSUPPORT);
            }
            _ => return Err(Errno::ESOCKTNOSUPPORT),
        };
        Ok(Description { family, kind, type_number, protocol })
    }

    pub(super) fn transport(&self) -> Option<Transport> {
        self.family.is_ip().then_some(match self.protocol {
            libc::IPPROTO_TCP => Transport::Tcp,
            libc::IPPROTO_UDP => Transport::Udp,
            _ => Transport::Ping,
        })
    }
}

/// A process, as the other end of a unix socket sees it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Peer {
    /// Its process id.
    pub pid: i32,
    /// Its effective user.
    pub uid: u32,
    /// Its effective group.
    pub gid: u32,
    /// Its other groups.
    pub groups: std::sync::Arc<[u32]>,
}

impl Peer {
    /// The `struct ucred`.
    pub fn encode(&self) -> Vec<u8> {
        [self.pid.to_ne_bytes(), self.uid.to_ne_bytes(), self.gid.to_ne_bytes()].concat()
    }
}

pub(super) enum State {
    Unconnected,
    Listening(Listener),
    /// Waits for the gateway, or for room in a listener's backlog.
    Connecting,
    /// An attempt to connect failed, and the stack's end was closed to say so.
    Failed,
    /// The stack's end belongs to this side of a TCP connection.
    Connected {
        connection: u64,
        side: usize,
    },
    /// The TCP connection is over.
    Finished {
        was_reset: bool,
    },
    /// A unix socket whose other end is its peer's descriptor. The kernel does the rest.
    Paired,
    Datagram(Box<Mailbox>),
}

pub(super) struct Socket {
    pub description: Description,
    pub state: State,
    /// The stack's end of the pair, until it is given to a connection or a peer.
    pub end: Option<OwnedFd>,
    pub local: Option<Address>,
    pub remote: Option<Address>,
    pub binding: Option<Binding>,
    pub peer: Option<Peer>,
    pub options: Options,
    /// The pending error, reported once.
    pub error: Option<Errno>,
    /// `connect` has begun and has not yet returned its success.
    pub owes_connect_result: bool,
    /// The process that last connected it or sent through it, for the audit log.
    pub last_pid: i32,
    pub read_shut: bool,
    pub write_shut: bool,
    pub waiters: Vec<Waiter>,
}

impl Socket {
    pub fn new(description: Description, state: State, end: Option<OwnedFd>) -> Socket {
        Socket {
            description,
            state,
            end,
            local: None,
            remote: None,
            binding: None,
            peer: None,
            options: Options::default(),
            error: None,
            owes_connect_result: false,
            last_pid: 0,
            read_shut: false,
            write_shut: false,
            waiters: Vec::new(),
        }
    }

    /// Whether the socket has a peer, or had one and may still hold its data.
    fn was_connected(&self) -> bool {
        matches!(self.state, State::Connected { .. } | State::Finished { .. } | State::Paired)
    }
}

/// Makes the kernel's pair behind a socket. It is never `SOCK_DGRAM`, from which `sendmsg` could
/// reach a name on the host.
pub(super) fn kernel_pair(kind: Kind, nonblocking: bool) -> Result<(OwnedFd, OwnedFd)> {
    let kind = if kind == Kind::Stream { SockType::Stream } else { SockType::SeqPacket };
    let mut flags = SockFlag::SOCK_CLOEXEC;
    flags.set(SockFlag::SOCK_NONBLOCK, nonblocking);
    socket::socketpair(AddressFamily::Unix, kind, None, flags)
        .map_err(|error| if error == Errno::EMFILE { Errno::ENFILE } else { error })
}

impl Stack {
    /// Makes a socket and returns the guest's end.
    pub fn open(&mut self, description: Description, nonblocking: bool) -> Result<OwnedFd> {
        Ok(self.open_with_id(description, nonblocking)?.1)
    }

    /// The descriptors that are lacking may be those of sockets whose close is yet to be noticed.
    pub(super) fn new_pair(&mut self, kind: Kind, nonblocking: bool) -> Result<(OwnedFd, OwnedFd)> {
        match kernel_pair(kind, nonblocking) {
            Err(Errno::ENFILE) => {
                self.sweep();
                kernel_pair(kind, nonblocking)
            }
            made => made,
        }
    }

    fn open_with_id(
        &mut self,
        description: Description,
        nonblocking: bool,
    ) -> Result<(SocketId, OwnedFd)> {
        let (guest_end, end) = self.new_pair(description.kind, nonblocking)?;
        let (state, interest) = if description.kind == Kind::Datagram {
            socket::setsockopt(&end, sockopt::ReceiveTimestamp, &true)?;
            (State::Datagram(Box::default()), Interest::Input)
        } else {
            (State::Unconnected, Interest::HangUp)
        };
        if description.transport() == Some(Transport::Tcp) {
            end::fill(&guest_end, self.filler_size)?;
        }
        let id = self.register(&guest_end)?;
        self.poller.watch(&end, Token::Socket(id), interest)?;
        self.sockets.insert(id, Socket::new(description, state, Some(end)));
        Ok((id, guest_end))
    }

    /// Makes a fresh socket with the options and port of one whose `connect` failed.
    pub fn renew(&mut self, id: SocketId, nonblocking: bool) -> Result<(SocketId, OwnedFd)> {
        let description = self.describe(id)?;
        let (new_id, guest_end) = self.open_with_id(description, nonblocking)?;
        let old = self.socket(id)?;
        let options = old.options.clone();
        let binding = old.binding;
        options.apply_to(&guest_end)?;
        self.socket(new_id)?.options = options;
        self.release_port(id);
        if let Some(binding) = binding {
            self.record_binding(new_id, binding)?;
        }
        Ok((new_id, guest_end))
    }

    /// Gives a new guest's end its id.
    pub(super) fn register(&mut self, guest_end: &OwnedFd) -> Result<SocketId> {
        if self.close_tracker.is_due(self.sockets.len()) || self.sockets.len() >= MAX_SOCKETS {
            self.sweep();
        }
        if self.sockets.len() >= MAX_SOCKETS {
            return Err(Errno::ENFILE);
        }
        let id = SocketId(nix::sys::stat::fstat(guest_end)?.st_ino);
        self.close_tracker.register(guest_end, id)?;
        Ok(id)
    }

    /// Forgets every socket that the guest has closed, whether or not the thread has noticed.
    pub(super) fn sweep(&mut self) {
        match self.close_tracker.open_sockets() {
            Ok(open) => {
                let closed = self.sockets.keys().filter(|id| !open.contains(id));
                for id in closed.copied().collect::<Vec<_>>() {
                    match self.sockets.get(&id).map(|socket| &socket.state) {
                        Some(State::Connected { .. }) => self.release_port(id),
                        Some(State::Datagram(_)) => self.close_datagram_socket(id),
                        _ => self.remove(id),
                    }
                }
            }
            Err(error) => tracing::warn!(%error, "cannot tell which sockets are open"),
        }
        self.close_tracker.schedule(self.sockets.len());
    }

    pub(super) fn remove(&mut self, id: SocketId) {
        self.release_port(id);
        self.wake(id);
        let Some(socket) = self.sockets.remove(&id) else { return };
        self.unix_names.release(socket.local.as_ref(), socket.description.kind, id);
        match socket.state {
            State::Listening(listener) => self.reset_backlog(listener),
            State::Datagram(mailbox) => self.discard_mailbox(*mailbox),
            _ => {}
        }
    }

    pub(super) fn socket(&mut self, id: SocketId) -> Result<&mut Socket> {
        self.sockets.get_mut(&id).ok_or(Errno::ENOTSOCK)
    }

    /// What the socket was made as, or ENOTSOCK.
    pub fn describe(&self, id: SocketId) -> Result<Description> {
        self.sockets.get(&id).map(|socket| socket.description).ok_or(Errno::ENOTSOCK)
    }

    /// Has the waiter woken when the call that gave [`Progress::Wait`] is worth repeating.
    pub fn wait(&mut self, id: SocketId, waiter: Waiter) {
        match self.sockets.get_mut(&id) {
            Some(socket) => {
                socket.waiters.retain(|other| other.thread != waiter.thread);
                socket.waiters.push(waiter);
            }
            None => self.deferred.woken.push(waiter),
        }
    }

    pub(super) fn wake(&mut self, id: SocketId) {
        if let Some(socket) = self.sockets.get_mut(&id) {
            self.deferred.woken.append(&mut socket.waiters);
        }
    }

    /// Gives the socket an address. A path must have been looked up.
    pub fn bind(&mut self, id: SocketId, address: Address, pid: i32) -> Result<()> {
        match (self.describe(id)?.family, address) {
            (Family::Unix, address) => self.bind_unix(id, address),
            (Family::Netlink, Address::Netlink(port)) => self.bind_netlink(id, port, pid),
            (_, Address::Ip(address)) => self.bind_ip(id, address),
            _ => Err(Errno::EAFNOSUPPORT),
        }
    }

    /// Starts to connect, or tells how an earlier attempt went. A path must have been looked up.
    pub fn connect(&mut self, id: SocketId, address: Address, caller: &Peer) -> Result<Progress> {
        let socket = self.socket(id)?;
        socket.last_pid = caller.pid;
        match socket.state {
            State::Datagram(_) => self.associate(id, address, caller).map(|()| Progress::Done),
            State::Connecting => Ok(Progress::Wait(Errno::EALREADY)),
            State::Failed => socket.error.take().map_or(Ok(Progress::Renew), Err),
            _ if mem::take(&mut socket.owes_connect_result) => Ok(Progress::Done),
            State::Unconnected if socket.description.family == Family::Unix => {
                self.connect_unix(id, address, caller)
            }
            State::Unconnected => self.connect_tcp(id, &address),
            _ => Err(Errno::EISCONN),
        }
    }

    /// Shuts directions down. Returns whether the kernel must do so itself, on the guest's end.
    pub fn shut_down(&mut self, id: SocketId, read: bool, write: bool) -> Result<Handled> {
        let socket = self.socket(id)?;
        let is_ip = socket.description.family.is_ip();
        match socket.state {
            State::Paired => return Ok(Handled::ByKernel),
            State::Listening(_) if read => self.stop_listening(id),
            State::Listening(_) => {}
            State::Connecting if is_ip => self.fail_connect(id, Errno::ECONNRESET),
            State::Connected { connection, side } => {
                socket.read_shut |= read;
                socket.write_shut |= write;
                self.shut_down_side(connection, side, read, write);
            }
            State::Datagram(_) => {
                socket.read_shut |= read;
                socket.write_shut |= write;
                socket.end.iter().for_each(|end| shut_down_guest(end, read, write));
                let lacks_peer = is_ip && socket.remote.is_none();
                self.wake(id);
                if lacks_peer {
                    return Err(Errno::ENOTCONN);
                }
            }
            // On Linux the connection would still be closing at this point, so the first shutdown
            // succeeds.
            State::Finished { was_reset: false } if !socket.write_shut => socket.write_shut = write,
            _ if is_ip => return Err(Errno::ENOTCONN),
            _ => {}
        }
        Ok(Handled::Here)
    }

    /// The socket's own address.
    pub fn local_address(&mut self, id: SocketId) -> Result<Address> {
        let socket = self.socket(id)?;
        Ok(socket.local.clone().unwrap_or_else(|| socket.description.family.unbound()))
    }

    /// The address of the socket's peer.
    pub fn remote_address(&mut self, id: SocketId) -> Result<Address> {
        let socket = self.socket(id)?;
        match socket.state {
            _ if socket.description.family == Family::Netlink => Ok(Address::Netlink(0)),
            State::Connecting | State::Finished { was_reset: true } => Err(Errno::ENOTCONN),
            _ => socket.remote.clone().ok_or(Errno::ENOTCONN),
        }
    }

    /// Whether the stack addresses and routes each message of this socket.
    pub fn is_routed(&self, id: SocketId) -> bool {
        self.sockets.get(&id).is_some_and(|socket| matches!(socket.state, State::Datagram(_)))
    }

    /// Fails as a transfer on a socket without a peer does, which the kernel's pair would allow.
    pub fn check_connected(&mut self, id: SocketId, sending: bool) -> Result<()> {
        let socket = self.socket(id)?;
        if socket.was_connected() || matches!(socket.state, State::Connecting) {
            return Ok(());
        }
        let Description { family, kind, .. } = socket.description;
        Err(socket.error.take().unwrap_or(match (family, kind, sending) {
            (Family::Unix, Kind::Stream, false) => Errno::EINVAL,
            (Family::Inet | Family::Inet6, _, true) => Errno::EPIPE,
            _ => Errno::ENOTCONN,
        }))
    }
}

/// Who carries a call out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handled {
    /// The stack has.
    Here,
    /// The kernel must, on the guest's end.
    ByKernel,
}

/// Shuts down directions of the guest's end from the stack's end, where they are reversed.
pub(super) fn shut_down_guest(end: &OwnedFd, read: bool, write: bool) {
    if read {
        host::shut_down(end, Shutdown::Write);
    }
    if write {
        host::shut_down(end, Shutdown::Read);
    }
}
