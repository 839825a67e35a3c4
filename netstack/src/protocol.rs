//! What the stack, inside the sentry, and the gateway, inside the runner, say to each other.
//! A message may have one descriptor travelling beside it.

use serde::{Deserialize, Serialize};

/// The guest's `/etc/resolv.conf`.
pub const RESOLV_CONF: &str = "nameserver 10.0.2.3\noptions edns0\n";

/// What the stack needs to know of the policy. Every decision is the gateway's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Config {
    /// Send every packet to the gateway, for a capture file.
    pub capture: bool,
}

/// A request or report from the stack.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ToGateway {
    /// One IP packet, for the capture file.
    Packet(Vec<u8>),
}

/// An answer or request from the gateway.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum FromGateway {
    /// A connection to a published port, whose socket travels beside the message.
    Inbound {
        /// The guest's port.
        port: u16,
    },
}
