//! Run any command in an unprivileged sandbox, then review and commit what it changed.
//!
//! A [`Sandbox`] runs commands over a copy-on-write [`Overlay`] of the host's files, which lives
//! in a [`State`] folder. The `usrun` command and its server are built on this library.
//!
//! | To | Use |
//! |---|---|
//! | Choose what commands see, reach and may use | [`Builder`], [`Network`], [`Limits`] |
//! | Run on a container image | [`Builder::image`], [`mod@image`] |
//! | Apply the user's policy files and profiles | [`Policy`], [`Spec`] |
//! | Run a command, feed it, read it and signal it | [`Command`], [`Sandbox::spawn`], [`Process`] |
//! | Read and write files as commands see them | [`files`] |
//! | Reach a port inside | [`Sandbox::connect`] |
//! | Run a command in another process's sandbox | [`Overlay::join`] |
//! | Follow what commands do and are refused | [`Sandbox::events`], [`Builder::ask`] |
//! | Read the changes, also while it runs | [`Overlay::changes`], [`Changes`] |
//! | Take checkpoints, and rewind to one | [`Builder::checkpoints`], [`Overlay::checkpoint`], [`Overlay::rewind`] |
//! | Commit or fork while it runs | [`Overlay::pause`] |
//! | Commit, fork or discard them | [`Sandbox::stop`], [`LockedOverlay`] |
//!
//! Each sandbox has a process of its own, the *sentry*. Either call [`init`] first in `main`, so
//! that your program can be it, or name an installed `usrun` of the same version with
//! [`Builder::sentry`]. The `async` calls need a tokio runtime with I/O and time enabled. The
//! others block, so run those that go through an overlay's files in `spawn_blocking`.
//!
//! The default features `cli` and `server` build the command. A program that only uses the library
//! can turn them off, and add `pull` if it fetches images.
//!
//! The crate's `examples` folder has two whole programs.
//!
//! ```no_run
//! use usrun::{Command, CommitOptions, Sandbox};
//!
//! # async fn example() -> usrun::Result<()> {
//! let sandbox = Sandbox::builder().sentry("/usr/bin/usrun").start().await?;
//! let make = sandbox.spawn(Command::new(["make", "test"]).pipe_stderr())?;
//! let output = make.output(1 << 20).await?;
//! let stopped = sandbox.stop().await;
//! if output.exit.is_success() {
//!     stopped.overlay.changes()?.write_patch(std::io::stdout())?;
//!     stopped.overlay.commit(&CommitOptions::default(), |_progress| {})?;
//! }
//! stopped.overlay.discard()?;
//! # Ok(())
//! # }
//! ```

// The command line and the server name the library as any other program does.
extern crate self as usrun;

mod ask;
mod audit;
mod caches;
pub mod changes;
// Its unit tests are the binary's: see `main.rs`.
#[cfg(all(feature = "cli", not(test)))]
#[doc(hidden)]
pub mod cli;
mod commits;
mod diagnostics;
mod error;
mod folders;
mod gc;
mod history;
pub mod host;
pub mod image;
mod limits;
mod lock;
mod mirror;
mod network;
mod overlay;
mod persist;
pub mod policy;
mod reserve;
mod sandbox;
mod secrets;
#[cfg(not(test))]
mod server;
pub mod spec;
mod state;
mod syscalls;
pub mod text;
mod threads;
mod touched;
mod view;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

pub use ask::{Answer, Question};
pub use audit::{Event, Events, Log, LogReader, record};
pub use changes::Changes;
pub use commits::{CommitOptions, Undone};
pub use diagnostics::init_diagnostics;
pub use error::{Context, Error, Result};
pub use gc::{Collected, Usage};
pub use history::{Checkpoint, Rewound};
pub use limits::{Limit, Limits};
pub use mirror::Mirror;
pub use network::Network;
pub use overlay::{LockedOverlay, Overlay};
pub use policy::Policy;
pub use review::{
    Change, ChangeKind, Committed, Conflict, Error as ReviewError, Forecast, Hold, Mark, Progress,
    Remark, RemarkKind, Report, Version,
};
pub use sandbox::{
    Builder, Command, Exit, Explanation, Output, Paused, Process, ProcessEvent, Sandbox, Stopped,
    files,
};
pub use spec::{Setting, Spec};
pub use state::State;
pub use syscalls::{Syscall, syscalls};
pub use vfs::{Kind, StoreError};

pub use self::image::User;

/// Lets this program serve as its own sandboxes' sentry. Call it first in `main`: in a process
/// that was started as a sentry, it never returns.
pub fn init() {
    sentry::main_if_sentry(|| init_diagnostics(std::io::stderr));
    IS_INITIALISED.store(true, Relaxed);
}

static IS_INITIALISED: AtomicBool = AtomicBool::new(false);

/// Whether this program can serve as a sentry.
fn is_initialised() -> bool {
    IS_INITIALISED.load(Relaxed)
}
