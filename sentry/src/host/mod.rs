//! The calls to the host kernel that safe Rust cannot make. All of the crate's `unsafe` is here.

#![allow(unsafe_code)]

mod descriptors;

pub use descriptors::*;
