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
use usrun::{Command, Error, Exit};

use super::output::{Ending, Output, Overflow, Stream};
use super::{CountedProcess, Slot, Tenant, new_id};
use crate::server::problem::{Outcome, Problem};

const PIECE_SIZE: usize = 32 << 10;
const MAX_WAITING_SIGNALS: usize = 16;

pub(in crate::server) struct Options {
    pub(in crate::server) stdin: Vec<u8>,
    pub(in crate::server) keeps_stdin_open: bool,
    pub(in crate::server) timeout: Duration,
    pub(in crate::server) overflow: Overflow,
}

pub(in crate::server) struct Job {
    pub(in crate::server) id: String,
    pub(in crate::server) args: Vec<String>,
    pub(in crate::server) output: Output,
    pub(super) slot: Arc<Slot>,
    stdin: Arc<Mutex<Option<Sender>>>,
    signals: mpsc::Sender<i32>,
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
        let command = command.pipe_stdin().pipe_stdout().pipe_stderr();
        let permit = tenant.command_permit()?;
        let mut counted = Arc::clone(tenant).spawn(Arc::clone(&slot), command, permit).await?;
        let (signals, received) = mpsc::channel(MAX_WAITING_SIGNALS);
        let stdin = Arc::new(Mutex::new(counted.process.stdin.take()));
        // Taken before anyone can know of the job, so that this input comes first.
        let mut locked_stdin = Arc::clone(&stdin).lock_owned().await;
        let output = Output::new(options.overflow);
        let job = Arc::new(Job { id: new_id(), args, output, slot, stdin, signals });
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
        let [stdout, stderr] = &mut pipes;
        let exit = {
            let mut relay = pin!(join(self.relay(stdout), self.relay(stderr)).fuse());
            loop {
                tokio::select! {
                    exit = process.wait() => break exit,
                    _ = &mut relay => {}
                    Some(signal) = signals.recv() => drop(process.signal_group(signal)),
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
        drop((counted, signals));
        self.output.finish(ending(exit, timed_out));
        *self.stdin.lock().await = None;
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
        let waiting = usize::try_from(rustix::io::ioctl_fionread(pipe)?).unwrap_or_default();
        let mut rest = vec![0; waiting];
        let length = rustix::io::read(pipe, &mut rest[..])?;
        rest[..length].chunks(PIECE_SIZE).for_each(|piece| self.output.push(stream, piece));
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
