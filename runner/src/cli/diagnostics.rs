//! usrun's own words on standard error: messages for the user, and `tracing` under `USRUN_LOG`.

use std::io::{self, Write};

use super::{deadline, streams};

/// Prints a message to the user. What came from a guest must have been escaped.
macro_rules! say {
    ($($format:tt)*) => {
        $crate::cli::diagnostics::line(&format!("usrun: {}", format_args!($($format)*)))
    };
}
pub(super) use say;

/// Prints a line in one write. A failure is ignored, since there is nowhere to report it.
pub(super) fn line(text: &str) {
    let _ = Stderr.write_all(format!("{text}\n").as_bytes());
}

/// Standard error, with lines ended properly while the user's terminal is raw.
struct Stderr;

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        deadline::await_room(io::stderr())?;
        if streams::is_raw() && io::IsTerminal::is_terminal(&io::stderr()) {
            let lines: Vec<&[u8]> = bytes.split(|byte| *byte == b'\n').collect();
            io::stderr().write_all(&lines.join(&b"\r\n"[..])).map(|()| bytes.len())
        } else {
            // More than this could wait although there is room.
            io::stderr().write(&bytes[..bytes.len().min(libc::PIPE_BUF)])
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Sends `tracing` events to standard error.
pub(super) fn init() {
    usrun::init_diagnostics(|| Stderr);
}

/// Restores the user's terminal in a panic hook, since a panic aborts and runs no destructor.
pub(super) fn restore_terminal_on_panic() {
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        streams::restore_after_panic();
        print(panic);
        // A build that unwinds must end as a release does, and not lose just one thread.
        std::process::abort();
    }));
}
