//! A running sandbox: one sentry, one locked overlay, and any number of commands.

mod accounts;
mod broker;
mod builder;
mod checkpoints;
mod command;
mod environment;
pub mod files;
mod git;
mod join;
mod link;
mod notice;
mod port;
mod process;
mod running;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

pub use self::builder::{Builder, Explanation};
use self::checkpoints::Checkpoints;
pub use self::command::Command;
use self::environment::Environment;
use self::join::JoinListener;
pub(crate) use self::join::{Order, Reply};
pub(crate) use self::link::Control;
use self::link::Link;
pub use self::process::{Exit, Output, Process, ProcessEvent};
pub use self::running::Paused;
pub(crate) use self::running::remove_copies;
use crate::audit::{Events, Log, Recorder};
use crate::error::{Error, Result};
use crate::image::Image;
use crate::limits::Limit;
use crate::limits::cgroup::Cgroup;
use crate::network::Uplink;
use crate::overlay::{LockedOverlay, Overlay};
use crate::persist::Copier;
use crate::secrets::SshAgent;

/// A running sandbox. Dropping it kills its processes and keeps its overlay.
pub struct Sandbox {
    join_listener: Option<JoinListener>,
    checkpoints: Option<Unasked>,
    link: Link,
    copier: Option<Copier>,
    uplink: Arc<Uplink>,
    recorder: Arc<Recorder>,
    overlay: LockedOverlay,
    is_resumed: bool,
    folder: PathBuf,
    environment: Environment,
    has_landlock: bool,
    cgroup: Option<Cgroup>,
    warnings: Vec<String>,
    image: Option<Image>,
    /// It serves until it is dropped.
    _ssh_agent: Option<SshAgent>,
}

/// The thread that takes checkpoints, which ends when this is dropped.
struct Unasked(Arc<Checkpoints>, Option<std::thread::JoinHandle<()>>);

impl Drop for Unasked {
    fn drop(&mut self) {
        self.0.commands.close();
    }
}

/// What a sandbox leaves behind.
#[derive(Debug)]
#[non_exhaustive]
pub struct Stopped {
    /// Its changes, to commit, discard or keep.
    pub overlay: LockedOverlay,
    /// What its commands tried and were refused, a line of inert text each.
    pub refusals: Vec<String>,
    /// The network rules that would have allowed some of that.
    pub missing_rules: Vec<String>,
    /// The host's files outside the view that its commands looked for, a line of inert text each.
    pub unseen: Vec<String>,
    /// Its audit log.
    pub log: Log,
    /// The limits that it reached.
    pub limits: Vec<Limit>,
    /// Why it ended badly, if it did. The overlay then holds what had been written out.
    pub failure: Option<Error>,
    /// Whether another process ended it, with [`Overlay::stop`].
    pub was_stopped: bool,
    /// The commands that no checkpoint names yet, if it took checkpoints.
    last_commands: Option<Vec<String>>,
}

impl Stopped {
    /// Ends the history of a sandbox that took [checkpoints](Builder::checkpoints) with one more,
    /// if the project has changed since the last. It is of use if the overlay is kept.
    pub fn checkpoint(&mut self) -> Result<()> {
        let Some(commands) = self.last_commands.take() else { return Ok(()) };
        let when = review::history::When::Worthwhile;
        self.overlay.in_session(commands, |session| session.checkpoint(when, None).map(drop))
    }
}

impl Sandbox {
    /// Starts describing a sandbox.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// The overlay that takes its changes.
    pub fn overlay(&self) -> &Overlay {
        &self.overlay
    }

    /// The stored image that it runs on.
    pub fn image(&self) -> Option<&Image> {
        self.image.as_ref()
    }

    /// Its audit log, which can be read while it grows.
    pub fn log(&self) -> &Log {
        &self.recorder.log
    }

    /// What its commands do and are refused, as it happens.
    pub fn events(&self) -> Result<Events> {
        self.log().events()
    }

    /// Whether the overlay holds earlier runs.
    pub fn is_resumed(&self) -> bool {
        self.is_resumed
    }

    /// Whether Landlock backs the syscall filter. Some kernels are built without it.
    pub fn has_landlock(&self) -> bool {
        self.has_landlock
    }

    /// The variables that commands do not inherit because they look like credentials.
    pub fn withheld_variables(&self) -> &[OsString] {
        &self.environment.withheld
    }

    /// What its settings allow that may come as a surprise, a sentence each.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The limits that it has reached so far.
    pub fn limits_reached(&self) -> Vec<Limit> {
        let by_cgroup =
            (self.cgroup.as_ref().map_or(0, Cgroup::kills) > 0).then_some(Limit::Memory);
        self.link
            .control
            .reached
            .lock()
            .iter()
            .map(|&limit| limit.into())
            .chain(by_cgroup)
            .collect()
    }

    /// A count that rises whenever `limit` kills processes, before their ends are reported.
    pub fn kills(&self, limit: Limit) -> u64 {
        let cgroup = self.cgroup.as_ref().filter(|_| limit == Limit::Memory);
        let kills = self.link.control.kills.lock();
        let counted = kills.iter().find(|(known, _)| limit == *known);
        counted.map_or(0, |(_, count)| *count) + cgroup.map_or(0, Cgroup::kills)
    }

    /// Whether its sentry has died.
    pub fn has_ended(&self) -> bool {
        self.link.control.has_ended()
    }

    /// Starts a command. If it cannot be executed, waiting for it says so.
    pub fn spawn(&self, command: Command) -> Result<Process> {
        let control = Arc::clone(&self.link.control);
        Process::start(control, command, &self.environment.variables, &self.folder)
    }

    /// Kills every process of the sandbox and waits until the overlay is written out.
    pub async fn stop(mut self) -> Stopped {
        self.checkpoints.iter().for_each(|unasked| unasked.0.commands.close());
        let closed = self.link.close().await;
        // First, since a client may hold the history.
        self.join_listener.take().into_iter().for_each(JoinListener::close);
        let last_commands = self.checkpoints.as_mut().map(|Unasked(checkpoints, thread)| {
            _ = thread.take().map(std::thread::JoinHandle::join);
            checkpoints.commands.take_ended()
        });
        let limits = self.limits_reached();
        let copied = self.copier.map_or(Ok(()), |copier| copier.finish(&mut self.overlay));
        limits.iter().for_each(|&limit| self.recorder.take_limit(limit));
        let failure = closed.and(copied).err().or_else(|| self.uplink.failure());
        let failure = failure.or(self.recorder.finish());
        // Warn if the project was moved or replaced during the run.
        self.overlay.check_project(false).unwrap_or_else(|error| tracing::warn!("{error}"));
        let [hidden, unseen] = self.recorder.refused_files();
        Stopped {
            overlay: self.overlay,
            refusals: [self.uplink.refusals(), hidden, self.recorder.refused_calls()].concat(),
            missing_rules: self.uplink.missing_rules(),
            unseen,
            log: self.recorder.log.clone(),
            limits,
            failure,
            was_stopped: self.link.control.was_asked_to_end(),
            last_commands,
        }
    }
}
