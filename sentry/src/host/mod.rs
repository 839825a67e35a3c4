//! The calls to the host kernel that safe Rust cannot make, and the sentry's own use of host files
//! and threads. All of the crate's `unsafe` is here, but for the register access in `arch`.

#![allow(unsafe_code)]

mod descriptors;
mod features;
mod files;
mod first_child;
mod memory;
mod processes;
pub mod ptrace;
pub mod seccomp;
mod wakeup;

pub use descriptors::*;
pub use features::Features;
pub use files::*;
pub use first_child::*;
pub use memory::*;
pub use processes::*;
pub use wakeup::Wakeup;
