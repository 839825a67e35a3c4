//! A command to run in a sandbox, and the handle of a running one.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use sentry::protocol::{self, CommandId, Event, Request, StartFailure};
use tokio::sync::mpsc;

use super::link::Control;
use crate::error::{Context, Error, Result};

/// A program with its arguments and descriptors.
#[derive(Debug)]
#[must_use]
pub struct Command {
    pub(super) args: Vec<OsString>,
    pub(super) stdio: [Option<OwnedFd>; 3],
    pub(super) umask: u32,
    pub(crate) ignored_signals: u64,
}

impl Command {
    /// The first of `args` names the program, and is searched in the guest's PATH. Descriptors
    /// 0 to 2 are `/dev/null` unless they are set.
    ///
    /// None may be a socket or a folder. A terminal becomes the command's controlling terminal,
    /// so pass only a pseudo-terminal made for it.
    pub fn new(args: impl IntoIterator<Item = impl Into<OsString>>) -> Command {
        let args = args.into_iter().map(Into::into).collect();
        Command { args, stdio: [None, None, None], umask: 0o022, ignored_signals: 0 }
    }

    /// Sets descriptor 0.
    pub fn stdin(mut self, descriptor: impl Into<OwnedFd>) -> Command {
        self.stdio[0] = Some(descriptor.into());
        self
    }

    /// Sets descriptor 1.
    pub fn stdout(mut self, descriptor: impl Into<OwnedFd>) -> Command {
        self.stdio[1] = Some(descriptor.into());
        self
    }

    /// Sets descriptor 2.
    pub fn stderr(mut self, descriptor: impl Into<OwnedFd>) -> Command {
        self.stdio[2] = Some(descriptor.into());
        self
    }

    /// Sets the file mode creation mask, by default 022.
    pub fn umask(mut self, mask: u32) -> Command {
        self.umask = mask;
        self
    }
}

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// It exited with this status.
    Code(u8),
    /// This signal killed it.
    Signal(u8),
}

impl Exit {
    /// Whether it exited with status 0.
    pub fn is_success(self) -> bool {
        self == Exit::Code(0)
    }

    /// The status as a shell reports it.
    pub fn shell_status(self) -> u8 {
        match self {
            Exit::Code(code) => code,
            Exit::Signal(signal) => signal.saturating_add(128),
        }
    }
}

/// What happened to a command's first process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProcessEvent {
    /// It was stopped, as by Ctrl-Z.
    Stopped,
    /// It ended. Others that it started run on until the sandbox stops.
    Exited(Exit),
}

/// A running command. Dropping this leaves it running.
pub struct Process {
    pub(super) id: CommandId,
    pub(super) program: OsString,
    pub(super) control: Arc<Control>,
    pub(super) events: mpsc::UnboundedReceiver<Event>,
    pub(super) exit: Option<Exit>,
}

impl Process {
    /// Waits for the command to end.
    pub async fn wait(&mut self) -> Result<Exit> {
        loop {
            if let ProcessEvent::Exited(exit) = self.next_event().await? {
                return Ok(exit);
            }
        }
    }

    /// Waits for the command to stop or end. It is safe to cancel.
    pub async fn next_event(&mut self) -> Result<ProcessEvent> {
        let low_byte = |value: i32| value.to_le_bytes()[0];
        let exit = match self.exit {
            Some(exit) => exit,
            None => match self.events.recv().await {
                Some(Event::Stopped(..)) => return Ok(ProcessEvent::Stopped),
                Some(Event::Exited(_, protocol::Exit::Code(code))) => Exit::Code(low_byte(code)),
                Some(Event::Exited(_, protocol::Exit::Signal(n))) => Exit::Signal(low_byte(n)),
                Some(Event::NotStarted(_, failure)) => return self.not_started(failure),
                _ => return Err(self.control.ending()),
            },
        };
        Ok(ProcessEvent::Exited(*self.exit.insert(exit)))
    }

    /// Signals the command's first process.
    pub fn signal(&self, signal: i32) -> Result<()> {
        self.control.send(&Request::Signal { command: self.id, signal, group: false }, &[])
    }

    /// Signals the command's process group, as a terminal would.
    pub fn signal_group(&self, signal: i32) -> Result<()> {
        self.control.send(&Request::Signal { command: self.id, signal, group: true }, &[])
    }

    fn not_started<T>(&self, failure: StartFailure) -> Result<T> {
        let error = io::Error::from_raw_os_error;
        match failure {
            StartFailure::Program(errno) => {
                Err(Error::NotStarted { program: self.program.clone(), source: error(errno) })
            }
            StartFailure::WorkingDirectory(errno) => {
                Err(error(errno)).to("enter the working folder in the sandbox")
            }
            StartFailure::Process(errno) => Err(error(errno)).to("start a process in the sandbox"),
        }
    }
}
