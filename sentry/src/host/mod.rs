//! The calls to the host kernel that safe Rust cannot make. All of the crate's `unsafe` is here.

#![allow(unsafe_code)]

mod descriptors;
mod first_child;
mod listener;
mod processes;
pub mod ptrace;

pub use descriptors::*;
pub use first_child::*;
pub use listener::*;
pub use processes::*;
