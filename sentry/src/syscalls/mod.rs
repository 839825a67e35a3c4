//! The handlers, a file to a subject. Each decodes, calls on `vfs`, `netstack` or the sentry's own
//! state, and encodes.

#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "handlers of older spellings"))]

mod arguments;
pub mod attributes;
mod call;
pub mod clocks;
pub mod control;
pub mod directories;
pub mod events;
pub mod exec;
pub mod futex;
pub mod identity;
pub mod inotify;
pub mod legacy;
pub mod locks;
pub mod messages;
pub mod names;
pub mod net;
pub mod open;
pub mod posix_queues;
pub mod processes;
pub mod scheduling;
pub mod semaphores;
pub mod shared_memory;
pub mod signals;
pub mod status;
pub mod sync;
pub mod system;
mod targets;
pub mod xattrs;

pub use arguments::Argument;
pub use call::{Call, Services};
