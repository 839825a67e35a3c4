//! What the stack, inside the sentry, and the gateway, inside the runner, say to each other.
//! A message may have one descriptor travelling beside it.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// How long the end of a run waits for a peer that has stopped reading the guest's last data.
pub const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// What the stack needs to know of the policy. Every decision is the gateway's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Config {
    /// Send every packet to the gateway, for a capture file.
    pub capture: bool,
    /// The paths at which the guest finds unix sockets of the host.
    pub host_sockets: Vec<Vec<u8>>,
    /// The guest's `/etc/hosts`, where the host's own will not do.
    pub hosts_file: Option<String>,
    /// The paths and texts of the files that tell the guest which authorities to trust.
    pub trust_files: Vec<(String, String)>,
}

/// The protocol of a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Transport {
    /// TCP.
    Tcp,
    /// UDP.
    Udp,
    /// ICMP echo, which has no port.
    Ping,
}

/// How much a flow between the guest and the outside has carried.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    /// The request that opened it, unless it came in through a published port.
    pub dial: Option<u64>,
    /// The server's port.
    pub port: u16,
    /// The bytes that left the sandbox.
    pub sent: u64,
    /// The bytes that reached the guest's socket.
    pub received: u64,
}

/// A request or report from the stack.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToGateway {
    /// Asks for a connected socket.
    Dial {
        /// Repeated in the answer.
        id: u64,
        /// The kind of socket.
        transport: Transport,
        /// The destination as the guest sees it.
        address: SocketAddr,
        /// The process that asks.
        pid: i32,
    },
    /// Asks to join the stream beside the message to a unix socket of the host.
    Bridge {
        /// Repeated in the answer.
        id: u64,
        /// An index into [`Config::host_sockets`].
        index: usize,
    },
    /// A flow was ended because the guest asked for a site other than the one that it had dialled.
    WrongSite {
        /// The name that was dialled.
        site: String,
        /// The port that was dialled.
        port: u16,
        /// The name that the guest then asked for, if it could be read.
        named: Option<String>,
    },
    /// A flow has ended, or the run has.
    Ended(Traffic),
    /// One IP packet, for the capture file.
    Packet(Vec<u8>),
}

/// An answer or request from the gateway.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FromGateway {
    /// A request succeeded. After a dial, the socket travels beside the message.
    Connected {
        /// The request's.
        id: u64,
        /// The only name that TLS and HTTP may ask for on this connection.
        site: Option<String>,
    },
    /// A request failed or was refused.
    Failed {
        /// The request's.
        id: u64,
        /// What the guest is told.
        errno: i32,
    },
    /// A connection to a published port, whose socket travels beside the message.
    Inbound {
        /// The guest's port.
        port: u16,
    },
    /// The same from the runner itself, which is sent one byte first if the port takes it.
    Connect {
        /// The guest's port.
        port: u16,
    },
}
