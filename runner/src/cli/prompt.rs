//! The question after a run on a terminal.

use std::io::{self, IsTerminal, Write};

use rustix::termios::{QueueSelector, tcflush};

use super::streams;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Answer {
    Diff,
    Review,
    Commit,
    Keep,
    Discard,
}

/// Whether the user is there to ask, with no other program on either side of usrun.
pub(super) fn is_possible() -> bool {
    io::stdin().is_terminal()
        && io::stdout().is_terminal()
        && io::stderr().is_terminal()
        && streams::is_foreground(io::stdin())
}

/// Asks until the answer is clear. An empty one, or none, keeps the overlay.
pub(super) fn ask() -> Answer {
    loop {
        // What waits here was typed for the guest, or is the terminal's reply to it.
        let _ = tcflush(io::stdin(), QueueSelector::IFlush);
        let _ = write!(io::stderr(), "usrun: [d]iff, [r]eview, [c]ommit, [k]eep or [x] discard? ");
        let mut line = String::new();
        if !matches!(io::stdin().read_line(&mut line), Ok(1..)) {
            let _ = writeln!(io::stderr());
            return Answer::Keep;
        }
        return match &*line.trim().to_ascii_lowercase() {
            "d" | "diff" => Answer::Diff,
            "r" | "review" => Answer::Review,
            "c" | "commit" => Answer::Commit,
            "" | "k" | "keep" => Answer::Keep,
            "x" | "discard" => Answer::Discard,
            _ => continue,
        };
    }
}
