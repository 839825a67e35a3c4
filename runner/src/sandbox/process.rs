//! The handle of a running command.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use sentry::protocol::{self, CommandId, Event, Request, StartFailure};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::mpsc;

use super::command::{Command, Pipes};
use super::link::Control;
use crate::error::{Context, Error, Result};
use crate::limits::Limit;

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

/// How a command ended, and what it wrote to its pipes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    /// How it ended.
    pub exit: Exit,
    /// The start of its standard output.
    pub stdout: Vec<u8>,
    /// The start of its standard error.
    pub stderr: Vec<u8>,
    /// Whether either was longer than the limit.
    pub is_cut: bool,
}

/// A running command. Dropping this leaves it running, and closes its pipes.
pub struct Process {
    /// Its standard input, if that was piped. Drop it to end the input.
    pub stdin: Option<pipe::Sender>,
    /// Its standard output, if that was piped.
    pub stdout: Option<pipe::Receiver>,
    /// Its standard error, if that was piped.
    pub stderr: Option<pipe::Receiver>,
    id: CommandId,
    program: OsString,
    control: Arc<Control>,
    events: mpsc::UnboundedReceiver<Event>,
    exit: Option<Exit>,
}

impl Process {
    /// Starts `command` in a sandbox with these `variables`, whose commands start in `folder`.
    pub(super) fn start(
        control: Arc<Control>,
        command: Command,
        variables: &BTreeMap<OsString, OsString>,
        folder: &Path,
    ) -> Result<Process> {
        let (settings, stdio, Pipes { stdin, stdout, stderr }) = command.open()?;
        let program = settings.args[0].clone();
        let request = settings.request(variables, folder, &stdio);
        let (id, events) = control.add_command()?;
        tracing::debug!(?id, ?program, terminal = request.terminal, "spawning");
        control.spawn(id, request, &stdio.each_ref().map(AsFd::as_fd))?;
        Ok(Process { stdin, stdout, stderr, id, program, control, events, exit: None })
    }

    /// Whether the sentry has reported `limit` for its sandbox.
    pub fn has_reached(&self, limit: Limit) -> bool {
        self.control.reached.lock().iter().any(|&reached| limit == reached.into())
    }

    /// Waits for the command to end.
    pub async fn wait(&mut self) -> Result<Exit> {
        loop {
            if let ProcessEvent::Exited(exit) = self.next_event().await? {
                return Ok(exit);
            }
        }
    }

    /// Ends its input, reads its piped output until every process has closed that, and waits for
    /// it to end. Of each stream the first `limit` bytes are kept.
    pub async fn output(mut self, limit: u64) -> Result<Output> {
        self.stdin = None;
        let stdout = drain(self.stdout.take(), limit);
        let stderr = drain(self.stderr.take(), limit);
        let (exit, (stdout, cut_out), (stderr, cut_err)) =
            tokio::try_join!(self.wait(), stdout, stderr)?;
        Ok(Output { exit, stdout, stderr, is_cut: cut_out || cut_err })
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

/// The first `limit` bytes of a stream, and whether it had more.
async fn drain(stream: Option<pipe::Receiver>, limit: u64) -> Result<(Vec<u8>, bool)> {
    let (Some(mut stream), mut kept) = (stream, Vec::new()) else { return Ok(Default::default()) };
    (&mut stream).take(limit).read_to_end(&mut kept).await.to("read a command's output")?;
    let rest = tokio::io::copy(&mut stream, &mut tokio::io::sink()).await;
    Ok((kept, rest.to("read a command's output")? > 0))
}
