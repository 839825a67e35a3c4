//! The sockets, DNS and gateway of the usrun sandbox.
//!
//! Two halves run in two processes. [`Network`], in the sentry, holds the guest's sockets and can
//! open none on the host. [`Gateway`], in the runner, applies the [`Policy`], answers DNS, dials,
//! and hands connected sockets over.

mod address;
mod gateway;
mod host;
mod interfaces;
mod policy;
mod protocol;
mod site;
mod stack;

pub use address::{Address, Family, SocketFile};
pub use gateway::{
    Activity, Flow, Gateway, GatewayError, Interceptor, Overseer, Proxies, ProxyError, Reason,
    Refusal, Refusals, Refuser, Verdict, authority,
};
pub use interfaces::{INTERFACES, Interface, RESOLV_CONF};
pub use policy::{HostEntry, Policy, Publication, Rule, RuleError, is_public};
pub use protocol::{Config, FromGateway, ToGateway, Traffic, Transport};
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
