//! The socket calls, served by `netstack`.
//!
//! Every socket that a guest can hold is an end of a unix stream or sequenced pair, from which no
//! address can be reached. That is why a call on one is safe to continue in the kernel whatever
//! the guest does to its memory and descriptors meanwhile.

mod accept;
mod addresses;
pub mod holders;
mod interfaces;
mod message;
mod options;
mod receive;
mod send;
mod setup;
mod socket;

pub use accept::{accept, accept4};
pub use addresses::{getpeername, getsockname};
pub use interfaces::interface_ioctl;
pub use options::{getsockopt, setsockopt};
pub use receive::{recvfrom, recvmmsg, recvmsg};
pub use send::{sendmmsg, sendmsg, sendto};
pub use setup::{bind, connect, listen, shutdown, socket, socketpair};
