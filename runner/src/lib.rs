//! Run any command in an unprivileged sandbox, then review and commit what it changed.
//!
//! A [`Sandbox`] runs commands over a copy-on-write [`Overlay`] of the host's files, which lives
//! in a [`State`] folder. The `usrun` command is built on this library.
//!
//! ```no_run
//! use usrun::{Command, CommitOptions, Sandbox};
//!
//! # async fn example() -> usrun::Result<()> {
//! let sandbox = Sandbox::builder().sentry("/usr/bin/usrun").start().await?;
//! let exit = sandbox.spawn(Command::new(["make", "test"]))?.wait().await?;
//! let stopped = sandbox.stop().await;
//! if exit.is_success() {
//!     stopped.overlay.changes()?.write_patch(std::io::stdout())?;
//!     stopped.overlay.commit(&CommitOptions::default(), |_progress| {})?;
//! }
//! stopped.overlay.discard()?;
//! # Ok(())
//! # }
//! ```

mod ask;
mod audit;
mod changes;
#[doc(hidden)]
pub mod cli;
mod commits;
mod error;
mod gc;
mod host;
mod limits;
mod lock;
mod network;
mod overlay;
mod persist;
mod policy;
mod sandbox;
mod secrets;
mod state;
mod text;
mod threads;

pub use ask::{Answer, Question};
pub use audit::{Event, Events, Log, LogReader};
pub use changes::Changes;
pub use commits::{CommitOptions, Undone};
pub use error::{Error, Result};
pub use gc::Collected;
pub use limits::{Limit, Limits};
pub use network::Network;
pub use overlay::{LockedOverlay, Overlay};
pub use sandbox::{Builder, Command, Exit, Output, Process, ProcessEvent, Sandbox, Stopped};
pub use state::State;
pub use vfs::Kind;
pub use vfs::review::{
    Change, ChangeKind, Committed, Conflict, Error as ReviewError, Hold, Mark, Progress, Version,
};

/// Lets this program serve as its own sandboxes' sentry. Call it first in `main`: in a process
/// that was started as a sentry, it never returns.
pub fn init() {
    sentry::main_if_sentry(cli::diagnostics::init);
}
