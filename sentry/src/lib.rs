//! The process that serves the syscalls of a usrun sandbox.
//!
//! The guest's filter passes a narrow set of calls to the host kernel and sends the rest here.
//! [`table`] says which is which. Four kinds of thread do the work:
//!
//! - *receivers* take calls from the seccomp listener and run their handlers (`syscalls/`);
//! - the *tracer*, the main thread, follows forks, execs, signals and exits with ptrace;
//! - *control* reads the runner's requests;
//! - *housekeeping* sends audit notes, writes out the journal and forgets descriptors that were closed.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("usrun runs only on Linux on x86-64");

mod abi;
mod audit;
mod boot;
mod call;
mod confine;
mod control;
mod devfs;
mod exec;
mod features;
mod files;
mod host;
mod housekeeping;
mod ipc;
mod launch;
mod limits;
mod procfs;
pub mod protocol;
mod receiver;
mod sandbox;
mod stand_ins;
mod strace;
mod syscalls;
pub mod table;
mod tasks;
mod tether;
mod tracer;

pub use launch::{launch, main_if_sentry};
pub use protocol::Channel;
