//! The control socket between the runner and the sentry, and its messages.
//!
//! The two ends may be different builds of usrun, so they first compare their [`VERSION`]. The
//! runner treats what it receives as untrusted: the sentry is the part that the guest talks to.

mod audit;
mod broker;
mod channel;
#[path = "../../stub/file_record.rs"]
pub mod file_record;
mod handshake;
mod messages;
mod runner;

pub use audit::{AuditEvent, FileUse, Note, Refused};
pub(crate) use broker::Broker;
pub use channel::Channel;
pub use handshake::{HandshakeError, VERSION};
pub use messages::*;
pub(crate) use runner::Runner;

pub use crate::abi::Exit;
