//! The sockets and TCP stack of the usrun sandbox.
//!
//! [`Network`] runs in the sentry. It holds the guest's sockets and can open none on the host. For
//! anything outside it sends a [`ToGateway`] message to the runner, whose gateway applies the
//! rules, dials, and hands a connected socket back.

mod address;
mod host;
mod interfaces;
mod protocol;
mod site;
mod stack;

pub use address::{Address, Family, SocketFile};
pub use interfaces::{GATEWAY_V4, GATEWAY_V6, INTERFACES, Interface, RESOLV_CONF};
pub use protocol::{Config, DRAIN_TIMEOUT, FromGateway, ToGateway, Traffic, Transport};
pub use site::{Inspector, Violation};
pub use stack::{
    Accepted, Arrival, Control, Description, Envelope, Handled, Inbox, Kind, MAX_DATAGRAM, Marks,
    Network, Peer, Progress, SocketId, Stack, StackGuard, TABLES, Waiter,
};

/// Property tests use a fixed seed, so that a failure can be repeated.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases: 1024,
        rng_seed: proptest::test_runner::RngSeed::Fixed(0x7573_7275),
        failure_persistence: None,
        ..Default::default()
    }
}
