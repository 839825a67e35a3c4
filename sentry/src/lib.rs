//! The process that serves the syscalls of a usrun sandbox.

mod channel;
mod host;
mod launch;
pub mod protocol;

pub use channel::Channel;
pub use launch::launch;
