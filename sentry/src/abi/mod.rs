//! Plain values of the Linux system call interface.

mod exit;
pub mod numbers;

pub use exit::Exit;
