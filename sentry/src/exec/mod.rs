//! Starting programs. The kernel only ever executes the stub, which then maps the real program.
//!
//! 1. `execve` arrives, and [`prepare`] finds every error that Linux would report.
//! 2. An `execveat` of the stub is injected in its place.
//! 3. At the exec event the tracer checks that the stub is what started.
//! 4. The stub asks for its plan and descriptors, maps the program, and jumps.

#[path = "../../stub/abi.rs"]
pub mod abi;
mod commands;
#[doc(hidden)]
pub mod elf;
mod launch_block;
mod pending;
mod program;
#[doc(hidden)]
pub mod script;
mod stub;

pub use commands::Commands;
pub use pending::{PendingExec, load};
pub use program::prepare;
pub use stub::Stub;
