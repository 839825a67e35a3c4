//! The sandbox's threads and processes, and the state that the sentry keeps for them.
//!
//! Only the tracer adds and removes tasks. A task's `alive` lock comes before its other locks,
//! which are leaves.

mod call_state;
mod identity;
mod inspect;
mod locals;
mod mappings;
mod memory;
mod pending_call;
mod registry;
mod thread;
mod traced;

pub use identity::*;
pub use inspect::{Fields, TaskStat};
pub use locals::Locals;
pub use mappings::{Mapping, mappings};
pub use memory::Memory;
pub use pending_call::{InjectedCall, NextStep, Outcome, PendingCall, Platform, Reply, Worker};
pub use registry::{Target, Tasks};
pub use thread::{FsState, Image, Process, Role, Task};
