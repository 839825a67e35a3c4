//! The pseudo-terminal of a command.

use std::io;
use std::num::NonZero;
use std::os::fd::OwnedFd;

use rustix::pty::{self, OpenptFlags};
use rustix::termios::{InputModes, OptionalActions, Winsize, tcgetattr, tcsetattr, tcsetwinsize};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::net::unix::pipe::{Receiver, Sender};
use usrun::Command;

/// In characters.
#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::server) struct TerminalSize {
    rows: NonZero<u16>,
    columns: NonZero<u16>,
}

/// The master.
pub(super) struct Terminal(OwnedFd);

impl Terminal {
    /// Makes one, and gives it to `command` as descriptors 0 to 2.
    pub(super) fn open(size: TerminalSize, command: Command) -> io::Result<(Terminal, Command)> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags)?;
        pty::unlockpt(&master)?;
        rustix::io::ioctl_fionbio(&master, true)?;
        let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
        let mut modes = tcgetattr(&slave)?;
        modes.input_modes |= InputModes::IUTF8;
        tcsetattr(&slave, OptionalActions::Now, &modes)?;
        let terminal = Terminal(master);
        terminal.resize(size)?;
        Ok((terminal, command.stdin(slave.try_clone()?).stdout(slave.try_clone()?).stderr(slave)))
    }

    /// Its keyboard and its screen. Tokio's pipes suit any descriptor that does not block.
    pub(super) fn ends(&self) -> io::Result<(Sender, Receiver)> {
        let keyboard = Sender::from_owned_fd_unchecked(self.0.try_clone()?)?;
        Ok((keyboard, Receiver::from_owned_fd_unchecked(self.0.try_clone()?)?))
    }

    pub(super) fn resize(&self, TerminalSize { rows, columns }: TerminalSize) -> io::Result<()> {
        let size =
            Winsize { ws_row: rows.get(), ws_col: columns.get(), ws_xpixel: 0, ws_ypixel: 0 };
        Ok(tcsetwinsize(&self.0, size)?)
    }
}
