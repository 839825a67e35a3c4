//! Turns usrun's own descriptors 0 to 2 into ones that a guest may hold.
//!
//! Files and pipes pass as they are. The user's terminal is replaced by a pseudo-terminal, and a
//! socket or a second terminal by a pipe.

mod filter;
mod modes;
mod relay;
mod terminal;

use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::thread::JoinHandle;

use rustix::fs::{FileType, fstat};
use usrun::{Command, Context, Error, Result};

use self::filter::Filter;
pub(super) use self::terminal::{Screen, Terminal, is_foreground, is_raw, restore_after_panic};

/// What one of the three descriptors leads to. Descriptors with the same target share one
/// replacement, which keeps the order of what is written to them.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Target {
    ControllingTerminal,
    OtherTerminal { device: u64 },
    Socket { inode: u64 },
    PassedThrough,
}

impl Target {
    fn of(descriptor: BorrowedFd<'_>) -> Result<Target> {
        let stat = fstat(descriptor).to("inspect the standard streams")?;
        Ok(match FileType::from_raw_mode(stat.st_mode) {
            FileType::Socket => Target::Socket { inode: stat.st_ino },
            FileType::Directory => {
                let problem = "standard input, output or error is a folder; use a file or a pipe";
                return Err(Error::BadOption(problem.to_owned()));
            }
            _ if !descriptor.is_terminal() => Target::PassedThrough,
            _ if rustix::termios::tcgetsid(descriptor).is_ok() => Target::ControllingTerminal,
            _ => Target::OtherTerminal { device: stat.st_rdev },
        })
    }
}

/// The relays that stand between the user's streams and a command.
pub(super) struct Streams {
    pub(super) terminal: Option<Terminal>,
    outputs: Vec<JoinHandle<()>>,
}

impl Streams {
    /// Gives `command` its three descriptors.
    pub(super) fn connect(command: Command, allows_clipboard: bool) -> Result<(Streams, Command)> {
        let stdin = io::stdin();
        let stdout = io::stdout();
        let stderr = io::stderr();
        let own = [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()];
        let targets = [Target::of(own[0])?, Target::of(own[1])?, Target::of(own[2])?];
        let chosen = (targets.iter().find(|target| **target == Target::ControllingTerminal))
            .or_else(|| {
                targets.iter().find(|target| matches!(target, Target::OtherTerminal { .. }))
            });
        let on_terminal = [0, 1, 2].map(|n| (Some(&targets[n]) == chosen).then_some(own[n]));
        let terminal = Terminal::open(on_terminal, Filter::new(allows_clipboard))
            .to("set up a pseudo-terminal")?;

        let mut streams = Streams { terminal, outputs: Vec::new() };
        let mut replacement = |number: usize| -> io::Result<OwnedFd> {
            let filter = own[number].is_terminal().then(|| Filter::new(allows_clipboard));
            match &streams.terminal {
                Some(terminal) if on_terminal[number].is_some() => terminal.slave(),
                _ if targets[number] == Target::PassedThrough => own[number].try_clone_to_owned(),
                _ if number == 0 => relay::input(own[number]),
                _ => relay::output(own[number], filter).map(|(pipe, thread)| {
                    streams.outputs.push(thread);
                    pipe
                }),
            }
        };
        let mut replacements = || -> io::Result<[OwnedFd; 3]> {
            let input = replacement(0)?;
            let output = replacement(1)?;
            let is_shared = targets[2] == targets[1] && targets[2] != Target::PassedThrough;
            let error = if is_shared { output.try_clone()? } else { replacement(2)? };
            Ok([input, output, error])
        };
        let [input, output, error] = replacements().to("connect the standard streams")?;
        Ok((streams, command.stdin(input).stdout(output).stderr(error)))
    }

    /// Delivers the last output and gives the terminal back. The command must have ended.
    ///
    /// `terminal_restored` is called before the wait for a reader that may never read.
    pub(super) fn finish(self, terminal_restored: impl FnOnce()) {
        drop(self.terminal);
        terminal_restored();
        self.outputs.into_iter().for_each(super::deadline::join);
    }
}
