//! Plain values of the Linux system call interface: guest addresses, numbers and results.

mod arguments;
pub mod dirents;
mod exit;
pub mod numbers;
mod syscall;

pub use arguments::{Address, AtFlags, F_GETSIG, F_SETSIG, Fd, GuestPath, Mode, Pointer};
pub use exit::Exit;
pub use syscall::*;

/// The smallest page of any kernel. Memory that is readable at all is so up to a multiple of this.
pub const MIN_PAGE_SIZE: usize = 4096;
