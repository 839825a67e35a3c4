//! Plain values of the Linux system call interface: guest addresses, numbers and results.

mod arguments;
mod exit;
pub mod numbers;
mod syscall;

pub use arguments::{Address, AtFlags, Fd, GuestPath, Mode, Pointer};
pub use exit::Exit;
pub use syscall::*;
