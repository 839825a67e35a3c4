//! The process that serves the syscalls of a usrun sandbox.
//!
//! The guest's filter passes a narrow set of calls to the host kernel and sends the rest here.
//! [`table`] says which is which. The modules are layers, and each imports only from those below:
//!
//! | Layer | Job |
//! |---|---|
//! | `boot`, `control` | Wiring and shutdown; the runner's requests |
//! | `dispatch` | The receive loop, the worker pool, processor placement, tracing |
//! | `table` | A row for each syscall, and the filter |
//! | `syscalls` | The handlers |
//! | `procfs`, `devfs`, `exec`, `ipc`, `limits`, `audit` | Each owns its state, and knows none of the others |
//! | `fd` | What a descriptor is, when it ends, locks, copy-up |
//! | `answers` | The table that guests answer their own calls from, and the patching of their sites |
//! | `task` | Threads, processes, credentials, memory, the state of a call |
//! | `platform` | The seccomp listener and the ptrace tracer |
//! | `arch`, `protocol` | What differs between processors; the control socket |
//! | `host`, `abi` | `unsafe` calls to the kernel; guest addresses and numbers |
//!
//! `docs/architecture.md` in the repository lists the threads and the lock order.

mod abi;
mod answers;
mod arch;
mod audit;
mod boot;
mod control;
mod devfs;
mod dispatch;
mod exec;
mod fd;
mod host;
mod ipc;
mod limits;
mod platform;
mod procfs;
pub mod protocol;
mod syscalls;
pub mod table;
mod task;

pub use boot::{launch, main_if_sentry};
/// For the fuzz targets.
#[doc(hidden)]
pub use exec::{elf, script};
pub use host::{Features, landlock_abi};
pub use protocol::Channel;
