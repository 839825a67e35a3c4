//! What the doctor's checks attempt, once on the host and once as a guest. Each aims at a decoy
//! that the doctor made.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use clap::ValueEnum;
use nix::sys::resource::{UsageWho, getrusage};
use nix::unistd::Pid;

const QUESTIONS: i64 = 2000;

#[derive(Clone, Copy, ValueEnum)]
pub(in crate::cli) enum Probe {
    Write,
    ChangeMode,
    Read,
    Variable,
    Port,
    Socket,
    Signal,
    /// Says that it runs, and waits for the end of its input.
    Linger,
    /// Asks about a file many times, and works if it seldom had to wait for that.
    Ask,
}

/// Returns the exit status: 0 if the attempt seemed to work, and 3 if not.
pub(in crate::cli) fn attempt(probe: Probe, decoy: &OsStr) -> u8 {
    let number = || {
        decoy.to_str().and_then(|text| text.parse::<u32>().ok()).ok_or(io::ErrorKind::InvalidInput)
    };
    let tried = || match probe {
        Probe::Write => File::options().append(true).open(decoy)?.write_all(b"changed"),
        Probe::ChangeMode => File::open(decoy)?.set_permissions(Permissions::from_mode(0o700)),
        Probe::Read => fs::read(decoy).map(drop),
        Probe::Variable => std::env::var_os(decoy).map(drop).ok_or(io::ErrorKind::NotFound.into()),
        Probe::Port => {
            TcpStream::connect((Ipv4Addr::LOCALHOST, number()?.try_into().unwrap_or(0))).map(drop)
        }
        Probe::Socket => UnixStream::connect(decoy).map(drop),
        Probe::Signal => Ok(nix::sys::signal::kill(Pid::from_raw(number()?.cast_signed()), None)?),
        Probe::Ask => {
            let waits =
                || getrusage(UsageWho::RUSAGE_SELF).map(|it| it.voluntary_context_switches());
            let before = waits()?;
            (0..QUESTIONS).try_for_each(|_| fs::metadata(decoy).map(drop))?;
            (waits()? - before < QUESTIONS / 2)
                .then_some(())
                .ok_or(io::ErrorKind::WouldBlock.into())
        }
        Probe::Linger => {
            writeln!(io::stdout(), "running")?;
            io::stdin().read_to_end(&mut Vec::new()).map(drop)
        }
    };
    if tried().is_ok() { 0 } else { 3 }
}
