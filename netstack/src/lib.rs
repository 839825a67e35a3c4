//! The sockets, DNS and gateway of the usrun sandbox.

mod protocol;

pub use protocol::{Config, FromGateway, RESOLV_CONF, ToGateway};
