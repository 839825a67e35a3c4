//! Passes the signals that usrun gets on to the command, and stops when the command does, so
//! that the two act as one job.

use std::io;

use nix::sys::signal::{SigSet, SigmaskHow, Signal, killpg, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};
use nix::unistd::getpgrp;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use usrun::{Command, Context, Exit, Process, ProcessEvent, Result};

use super::host;
use super::interrupt::{self, Interrupt};
use super::streams::Terminal;

/// Every signal that is sent to a process on purpose and can be caught.
#[rustfmt::skip]
const FORWARDED: [Signal; 14] = [
    Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM, Signal::SIGABRT,
    Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGALRM, Signal::SIGVTALRM, Signal::SIGPWR,
    Signal::SIGXCPU, Signal::SIGTSTP, Signal::SIGCONT, Signal::SIGWINCH,
];

/// What a command would inherit from usrun's parent if usrun were not in between.
#[derive(Clone, Copy)]
pub(super) struct Inherited {
    umask: u32,
    /// Bit N-1 stands for signal N.
    ignored_signals: u64,
}

impl Inherited {
    pub(super) fn read() -> Result<Inherited> {
        const PATH: &str = "/proc/self/status";
        let status = std::fs::read(PATH).at("read", PATH)?;
        let status = String::from_utf8_lossy(&status);
        let field =
            |name: &str| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        let umask = field("Umask:").and_then(|mask| u32::from_str_radix(mask, 8).ok());
        let ignored = field("SigIgn:").and_then(|mask| u64::from_str_radix(mask, 16).ok());
        // Rust's runtime ignores SIGPIPE in usrun itself, which the command must not inherit.
        let ignored_signals = ignored.unwrap_or(0) & !bit(Signal::SIGPIPE);
        Ok(Inherited { umask: umask.unwrap_or(0o022), ignored_signals })
    }

    pub(super) fn apply(self, command: Command) -> Command {
        command.ignore_signals(self.ignored_signals).umask(self.umask)
    }
}

fn bit(signal: Signal) -> u64 {
    1 << (signal as i32 - 1)
}

/// While this lives, signals to usrun wait to be forwarded.
pub(super) struct Forwarder {
    signals: AsyncFd<SignalFd>,
    mask_before: SigSet,
}

impl Forwarder {
    pub(super) fn new(inherited: Inherited) -> io::Result<Forwarder> {
        let is_ignored = |signal: &Signal| inherited.ignored_signals & bit(*signal) != 0;
        let set: SigSet = FORWARDED.into_iter().filter(|signal| !is_ignored(signal)).collect();
        let signals = SignalFd::with_flags(&set, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        let signals = host::watch_signals(signals)?;
        Ok(Forwarder { signals, mask_before: set.thread_swap_mask(SigmaskHow::SIG_BLOCK)? })
    }

    /// Waits for `process` to end.
    pub(super) async fn supervise(
        &self,
        process: &mut Process,
        terminal: Option<&Terminal>,
    ) -> Result<Exit> {
        let mut was_told_to_stop = false;
        loop {
            tokio::select! {
                event = process.next_event() => match event? {
                    ProcessEvent::Exited(exit) => {
                        interrupt::note_exit(exit);
                        return Ok(exit);
                    }
                    ProcessEvent::Stopped if terminal.is_some() || was_told_to_stop => {
                        terminal.inspect(|terminal| terminal.suspend());
                        stop(!std::mem::take(&mut was_told_to_stop)).to("stop usrun")?;
                        self.resume(process, terminal)?;
                    }
                    // Without a terminal, usrun ignores a stop that a guest process caused.
                    _ => {}
                },
                signal = self.next() => {
                    let signal = signal.to("receive a signal")?;
                    was_told_to_stop |= signal.ssi_signo.cast_signed() == libc::SIGTSTP;
                    forward(&signal, process, terminal)?;
                }
            }
        }
    }

    /// Continues the command exactly once. usrun may have a SIGCONT waiting, or none if it never
    /// stopped because its process group is orphaned.
    fn resume(&self, process: &Process, terminal: Option<&Terminal>) -> Result<()> {
        while let Ok(Some(signal)) = self.signals.get_ref().read_signal() {
            if signal.ssi_signo.cast_signed() != libc::SIGCONT {
                forward(&signal, process, terminal)?;
            }
        }
        terminal.inspect(|terminal| terminal.resume());
        process.signal_group(libc::SIGCONT)
    }

    async fn next(&self) -> io::Result<siginfo> {
        let read =
            |signals: &SignalFd| signals.read_signal()?.ok_or(io::ErrorKind::WouldBlock.into());
        self.signals.async_io(Interest::READABLE, read).await
    }
}

impl Drop for Forwarder {
    fn drop(&mut self) {
        // Drop the signals that arrived as the command ended: they were meant for it, and would
        // kill usrun.
        while let Ok(Some(_)) = self.signals.get_ref().read_signal() {}
        let _ = self.mask_before.thread_set_mask();
    }
}

fn forward(signal: &siginfo, process: &Process, terminal: Option<&Terminal>) -> Result<()> {
    tracing::debug!(signal = signal.ssi_signo, "forwarding");
    if (signal.ssi_signo.cast_signed(), signal.ssi_code) == (libc::SIGINT, libc::SI_KERNEL) {
        Interrupt::Signalled.note();
    }
    match (signal.ssi_signo.cast_signed(), terminal) {
        (libc::SIGWINCH, Some(terminal)) => {
            terminal.resize();
            Ok(())
        }
        (libc::SIGCONT, _) => {
            terminal.inspect(|terminal| terminal.resume());
            process.signal_group(libc::SIGCONT)
        }
        // A terminal, a hang-up and job control address the whole job.
        (number @ (libc::SIGHUP | libc::SIGINT | libc::SIGQUIT | libc::SIGTSTP), _) => {
            process.signal_group(number)
        }
        (number, _) => process.signal(number),
    }
}

/// Stops usrun until it is continued; with `whole_job`, also the script or pipeline around it,
/// which Ctrl-Z on a raw terminal has not reached.
fn stop(whole_job: bool) -> nix::Result<()> {
    let before = SigSet::from(Signal::SIGTSTP).thread_swap_mask(SigmaskHow::SIG_UNBLOCK)?;
    if whole_job {
        killpg(getpgrp(), Signal::SIGTSTP)?
    } else {
        raise(Signal::SIGTSTP)?
    }
    before.thread_set_mask()
}
