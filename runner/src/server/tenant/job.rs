//! A tenant's command: a task owns its process, and requests reach that through the [`Job`].

use std::io::{self, ErrorKind};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::sync::{Mutex, mpsc};
use usrun::{Command, Context, Error, Exit, Limit};

use super::output::{Ending, Killer, Output, Overflow, Stream};
use super::terminal::{Terminal, TerminalSize};
use super::{CountedProcess, Slot, Tenant, new_id};
use crate::server::problem::{Outcome, Problem};

const PIECE_SIZE: usize = 32 << 10;
const MAX_WAITING_SIGNALS: usize = 16;
/// More than a pseudo-terminal holds. It cannot say how much it does.
const TERMINAL_CAPACITY: u64 = 128 << 10;

pub(in crate::server) struct Options {
    pub(in crate::server) stdin: Vec<u8>,
    pub(in crate::server) keeps_stdin_open: bool,
    pub(in crate::server) timeout: Duration,
    pub(in crate::server) overflow: Overflow,
    pub(in crate::server) terminal: Option<TerminalSize>,
}

pub(in crate::server) struct Job {
    pub(in crate::server) id: String,
    pub(in crate::server) args: Vec<String>,
    pub(in crate::server) output: Output,
    pub(super) slot: Arc<Slot>,
    stdin: Arc<Mutex<Option<Sender>>>,
    signals: mpsc::Sender<i32>,
    /// None once it has ended, too.
    terminal: parking_lot::Mutex<Option<Terminal>>,
}

impl Job {
    /// `command` is `args` with its variables and folder.
    pub(in crate::server) async fn start(
        tenant: &Arc<Tenant>,
        slot: Arc<Slot>,
        (args, command): (Vec<String>, Command),
        options: Options,
    ) -> Outcome<Arc<Job>> {
        tenant.check_not_draining()?;
        tenant.check_storage().await?;
        let permit = tenant.command_permit()?;
        let no_terminal = |error| {
            let cause = usrun::text::reason(&error);
            Problem::quota(format!("the server can open no more terminals ({cause}); let one end"))
        };
        let (terminal, command) = match options.terminal {
            Some(size) => Terminal::open(size, command)
                .map(|(terminal, command)| (Some(terminal), command))
                .map_err(no_terminal)?,
            None => (None, command.pipe_stdin().pipe_stdout().pipe_stderr()),
        };
        let ends = terminal.as_ref().map(Terminal::ends).transpose().map_err(no_terminal)?;
        let mut counted = Arc::clone(tenant).spawn(Arc::clone(&slot), command, permit).await?;
        if ends.is_some() {
            (counted.process.stdin, counted.process.stdout) = ends.unzip();
        }
        let (signals, received) = mpsc::channel(MAX_WAITING_SIGNALS);
        let stdin = Arc::new(Mutex::new(counted.process.stdin.take()));
        // Taken before anyone can know of the job, so that this input comes first.
        let mut locked_stdin = Arc::clone(&stdin).lock_owned().await;
        let output = Output::new(options.overflow);
        let job = Arc::new(Job {
            id: new_id(),
            args,
            output,
            slot,
            stdin,
            signals,
            terminal: terminal.into(),
        });
        tenant.add_job(Arc::clone(&job));

        let feeder = Arc::clone(&job);
        let watcher = Arc::clone(&job);
        tokio::spawn(async move {
            _ = feeder.write(&mut locked_stdin, &options.stdin, !options.keeps_stdin_open).await;
        });
        tokio::spawn(async move { watcher.watch(counted, received, options.timeout).await });
        Ok(job)
    }

    fn over() -> Problem {
        Problem::conflict("the command has ended")
    }

    /// Signals its process group.
    pub(in crate::server) async fn signal(&self, signal: i32) -> Outcome<()> {
        self.signals.send(signal).await.map_err(|_| Job::over())
    }

    pub(in crate::server) fn kill(&self) {
        _ = self.signals.try_send(libc::SIGKILL);
    }

    pub(in crate::server) fn resize(&self, size: TerminalSize) -> Outcome<()> {
        match &*self.terminal.lock() {
            Some(terminal) => Ok(terminal.resize(size).to("resize the terminal")?),
            None if self.output.ending().is_some() => Err(Job::over()),
            None => Err(Problem::conflict("it has no terminal; start it with `terminal`")),
        }
    }

    /// Returns when the pipe has taken all of `bytes`.
    pub(in crate::server) async fn feed(&self, bytes: &[u8], closes: bool) -> Outcome<()> {
        self.write(&mut *self.stdin.lock().await, bytes, closes).await
    }

    async fn write(&self, stdin: &mut Option<Sender>, bytes: &[u8], closes: bool) -> Outcome<()> {
        let closed = || Problem::conflict("the command's input is closed");
        let pipe = stdin.as_mut().ok_or_else(closed)?;
        let written = tokio::select! {
            biased;
            written = pipe.write_all(bytes) => written.map_err(|_| closed()),
            () = self.output.ended() => Err(Job::over()),
        };
        stdin.take_if(|_| closes || written.is_err());
        written
    }

    async fn watch(
        &self,
        mut counted: CountedProcess,
        mut signals: mpsc::Receiver<i32>,
        timeout: Duration,
    ) {
        let process = &mut counted.process;
        let mut pipes =
            [(Stream::Out, process.stdout.take()), (Stream::Err, process.stderr.take())];
        let mut deadline = pin!(tokio::time::sleep(timeout));
        let mut timed_out = false;
        let mut last_signal = None;
        let [stdout, stderr] = &mut pipes;
        let exit = {
            let mut relay = pin!(join(self.relay(stdout), self.relay(stderr)).fuse());
            loop {
                tokio::select! {
                    exit = process.wait() => break exit,
                    _ = &mut relay => {}
                    Some(signal) = signals.recv() => {
                        last_signal = Some(signal);
                        _ = process.signal_group(signal);
                    }
                    () = &mut deadline, if !timed_out => {
                        timed_out = true;
                        _ = process.signal_group(libc::SIGKILL);
                    }
                }
            }
        };
        for (stream, pipe) in pipes {
            let Some(mut pipe) = pipe else { continue };
            _ = self.take_rest(stream, &pipe);
            // What it left running must neither block nor get SIGPIPE.
            tokio::spawn(async move { tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await });
        }
        let mut ending = ending(exit, timed_out);
        ending.killed_by = self.killer(&ending, &counted, last_signal);
        drop((counted, signals, self.terminal.lock().take()));
        self.output.finish(ending);
        *self.stdin.lock().await = None;
    }

    fn killer(
        &self,
        ending: &Ending,
        counted: &CountedProcess,
        sent: Option<i32>,
    ) -> Option<Killer> {
        let own = ending.signal.map(i32::from);
        let signal = own.or(ending.code.map(|code| i32::from(code) - 128));
        let before = counted.kills;
        let now = self.slot.kills().filter(|now| now.run == before.run);
        match (signal, now) {
            _ if ending.timed_out => Some(Killer::Timeout),
            _ if own.is_some() && own == sent => Some(Killer::Request),
            (_, None) => ending.code.is_none().then_some(Killer::Stop),
            (Some(libc::SIGKILL), Some(now)) if now.disk > before.disk => Some(Killer::Disk),
            (Some(libc::SIGKILL), Some(now)) if now.memory > before.memory => Some(Killer::Memory),
            (Some(libc::SIGXFSZ), _) => {
                counted.process.has_reached(Limit::Disk).then_some(Killer::Disk)
            }
            _ => None,
        }
    }

    /// It is safe to cancel.
    async fn relay(&self, (stream, pipe): &mut (Stream, Option<Receiver>)) {
        let mut buffer = Vec::with_capacity(PIECE_SIZE);
        while let Some(open) = pipe {
            self.output.room().await;
            buffer.clear();
            match open.read_buf(&mut buffer).await {
                Ok(1..) => self.output.push(*stream, &buffer),
                _ => *pipe = None,
            }
        }
    }

    /// Takes what is in the pipe now. Its end may never come, since a child can hold it open.
    fn take_rest(&self, stream: Stream, pipe: &Receiver) -> io::Result<()> {
        let has_terminal = self.terminal.lock().is_some();
        let mut left =
            if has_terminal { TERMINAL_CAPACITY } else { rustix::io::ioctl_fionread(pipe)? };
        let mut piece = vec![0; PIECE_SIZE];
        while left > 0
            && let length @ 1.. = rustix::io::read(pipe, &mut piece[..])?
        {
            self.output.push(stream, &piece[..length]);
            left = left.saturating_sub(length as u64);
        }
        Ok(())
    }
}

fn ending(exit: usrun::Result<Exit>, timed_out: bool) -> Ending {
    let blank = Ending::default();
    match exit {
        Ok(Exit::Code(code)) => Ending { code: Some(code), ..blank },
        Ok(Exit::Signal(signal)) => Ending { signal: Some(signal), timed_out, ..blank },
        Err(Error::NotStarted { program, source }) => Ending {
            code: Some(if source.kind() == ErrorKind::NotFound { 127 } else { 126 }),
            error: Some(format!("{}: {}", program.display(), usrun::text::reason(&source))),
            ..blank
        },
        Err(error) => Ending { error: Some(error.to_string()), ..blank },
    }
}
