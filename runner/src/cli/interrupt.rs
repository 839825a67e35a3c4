//! Lets Ctrl-C end the loop or script around usrun, as it would around the command itself.
//!
//! A shell stops a script only if it got SIGINT itself and its child died of SIGINT. So usrun must
//! raise the signal on itself, and not just exit with 130.

use nix::sys::signal::{Signal, killpg, raise};
use nix::unistd::{getpgrp, getpid, getsid};
use parking_lot::Mutex;
use usrun::Exit;

/// How the user's Ctrl-C came.
#[derive(Clone, Copy)]
pub(super) enum Interrupt {
    /// As a key on a raw terminal, so the job's other processes got no signal.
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

/// Ends usrun with the SIGINT that ended the command, if that came from Ctrl-C.
pub(super) fn pass_on() {
    let seen = *SEEN.lock();
    let _ = match seen {
        None => Ok(()),
        // usrun leads its session, so there is no shell around it to stop.
        _ if getsid(None) == Ok(getpid()) => Ok(()),
        Some(Interrupt::Typed) => killpg(getpgrp(), Signal::SIGINT),
        Some(Interrupt::Signalled) => raise(Signal::SIGINT),
    };
}
