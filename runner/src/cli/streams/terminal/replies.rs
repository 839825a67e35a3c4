//! Takes the terminal's replies to a guest out of its input, before another program reads them.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use nix::unistd::read;
use rustix::termios::{OptionalActions, QueueSelector, tcflush, tcgetattr, tcsetattr};

use super::{Devices, write_all};

/// Terminals reply in order, and every one to a request for its status.
const REQUEST: &[u8] = b"\x1b[5n";
const REPLY: &[u8] = b"\x1b[0n";
/// How long a terminal may take, and how long it must be silent after that reply, which the guest
/// may have asked for too.
const TIMEOUT_MILLIS: u16 = 1000;
const QUIET_MILLIS: u16 = 50;
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// `asked_at` is the time of the guest's last query.
pub(super) fn discard(Devices { input, output, .. }: &Devices, asked_at: Instant) {
    let is_recent = asked_at.elapsed() < Duration::from_millis(TIMEOUT_MILLIS.into());
    if let Some(settings) = tcgetattr(input).ok().filter(|_| is_recent) {
        let mut raw = settings.clone();
        raw.make_raw();
        _ = tcsetattr(input, OptionalActions::Now, &raw);
        _ = write_all(output.as_fd(), REQUEST);
        let (start, mut last, mut buffer) = (Instant::now(), Vec::<u8>::new(), [0; 4096]);
        let mut timeout = TIMEOUT_MILLIS;
        while start.elapsed() < LONGEST_WAIT
            && poll(&mut [PollFd::new(input.as_fd(), PollFlags::POLLIN)], timeout) == Ok(1)
            && let Ok(count @ 1..) = read(input, &mut buffer)
        {
            last.extend(&buffer[..count]);
            last.drain(..last.len().saturating_sub(REPLY.len()));
            timeout = if last == REPLY { QUIET_MILLIS } else { TIMEOUT_MILLIS };
        }
        _ = tcsetattr(input, OptionalActions::Now, &settings);
    }
    _ = tcflush(input, QueueSelector::IFlush);
}
