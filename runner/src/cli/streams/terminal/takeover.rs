//! Takes the user's terminal away from the guest for a moment. The relay stands still meanwhile,
//! so the guest's output waits and no key reaches it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::termios::{OptionalActions, tcgetattr, tcgetwinsize, tcsetattr, tcsetwinsize};

use super::{Relay, Terminal, is_foreground, write_all};

/// A handle through which another thread can take over the user's terminal.
pub(in crate::cli) struct Console(Arc<Mutex<Relay>>);

/// The user's terminal: raw, with an empty screen, and none of the guest's modes.
#[derive(Clone, Copy)]
pub(in crate::cli) struct Screen<'a> {
    pub(in crate::cli) keys: BorrowedFd<'a>,
    output: BorrowedFd<'a>,
}

impl Screen<'_> {
    pub(in crate::cli) fn write(self, text: &str) -> io::Result<()> {
        Ok(write_all(self.output, text.as_bytes())?)
    }
}

impl Terminal {
    pub(in crate::cli) fn console(&self) -> Console {
        Console(Arc::clone(&self.relay))
    }
}

impl Console {
    /// Runs `prompt` with the terminal to itself. Fails if usrun is in the background.
    pub(in crate::cli) fn take_over<T>(
        &self,
        prompt: impl FnOnce(Screen<'_>) -> io::Result<T>,
    ) -> io::Result<T> {
        let relay = self.0.lock();
        // Hold back usrun's own messages, which a guest can trigger, as under --strace.
        let _own_messages = io::stderr().lock();
        let devices = &*relay.devices;
        if !relay.is_active || !is_foreground(&devices.input) {
            return Err(io::Error::other("usrun is not in the foreground"));
        }
        let settings = tcgetattr(&devices.input)?;
        let mut raw = settings.clone();
        raw.make_raw();
        tcsetattr(&devices.input, OptionalActions::Now, &raw)?;

        let screen = Screen { keys: devices.input.as_fd(), output: devices.output.as_fd() };
        let (before, after) = relay.modes.takeover_sequences();
        let outcome = screen.write(&before).and_then(|()| prompt(screen));
        let _ = screen.write(&after);
        let _ = tcsetattr(&devices.input, OptionalActions::Now, &settings);
        if relay.modes.is_full_screen()
            && let Ok(mut size) = tcgetwinsize(&devices.slave)
        {
            // The guest's screen has been overwritten. Resize it and back to make it repaint, since
            // many programs ignore SIGWINCH if the size is the same.
            size.ws_col = size.ws_col.saturating_sub(1);
            let _ = tcsetwinsize(&devices.slave, size);
            std::thread::sleep(std::time::Duration::from_millis(100));
            devices.copy_size();
        }
        outcome
    }
}
