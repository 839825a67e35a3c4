//! Lets Ctrl-C end the loop or script around usrun, as it would around the command itself.
//!
//! A shell goes on unless it got the signal too and its child died of it. It reports that as 130.

use nix::sys::signal::{Signal, killpg, raise};
use nix::unistd::{getpgrp, getpid, getsid};
use parking_lot::Mutex;
use usrun::Exit;

/// How the user's Ctrl-C came.
#[derive(Clone, Copy)]
pub(super) enum Interrupt {
    /// As a key on a raw terminal, so the rest of the job has not heard of it.
    Typed,
    /// As the terminal's signal to the whole job.
    Signalled,
}

static SEEN: Mutex<Option<Interrupt>> = Mutex::new(None);

impl Interrupt {
    pub(super) fn note(self) {
        *SEEN.lock() = Some(self);
    }
}

/// A command that survives Ctrl-C, or exits by itself, has dealt with it.
pub(super) fn note_exit(exit: Exit) {
    if !matches!(exit, Exit::Signal(signal) if i32::from(signal) == libc::SIGINT) {
        *SEEN.lock() = None;
    }
}

/// The last thing that usrun does.
pub(super) fn pass_on() {
    let seen = *SEEN.lock();
    let _ = match seen {
        None => Ok(()),
        // No shell shares its terminal.
        _ if getsid(None) == Ok(getpid()) => Ok(()),
        Some(Interrupt::Typed) => killpg(getpgrp(), Signal::SIGINT),
        Some(Interrupt::Signalled) => raise(Signal::SIGINT),
    };
}
