//! All that differs between processor architectures. Each has a folder with the same items.
//!
//! The table's rows for an architecture's own syscalls are in `table`, beside the common ones.

#[cfg(not(all(
    target_os = "linux",
    target_endian = "little",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!("usrun runs only on Linux, on x86-64 and arm64");

#[cfg(target_arch = "aarch64")]
mod aarch64;
mod labels;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
pub use aarch64::*;
pub use labels::{GuestMemory, Shortcut};
#[cfg(target_arch = "x86_64")]
pub use x86_64::*;
