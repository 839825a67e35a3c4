//! Keeps a reader that does not read from holding usrun past `--timeout`.

use std::io;
use std::os::fd::AsFd;

use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::Mutex;

/// What a reader gets once the time is up: at any one wait, until it has let one run out.
const GRACE_PERIOD: Duration = Duration::from_secs(1);

static DEADLINE: Mutex<Option<(Instant, Duration)>> = Mutex::new(None);

pub(super) fn set(timeout: Duration) {
    *DEADLINE.lock() = Instant::now().checked_add(timeout).map(|at| (at, GRACE_PERIOD));
}

/// When a wait that begins now ends, if ever.
fn end_of_wait() -> Option<Instant> {
    DEADLINE.lock().map(|(at, grace)| at.max(Instant::now()) + grace)
}

fn give_up() {
    DEADLINE.lock().iter_mut().for_each(|(_, grace)| *grace = Duration::ZERO);
}

/// Waits until `sink` takes a short write.
pub(super) fn await_room(sink: impl AsFd) -> io::Result<()> {
    let Some(end) = end_of_wait() else { return Ok(()) };
    loop {
        let left = end.saturating_duration_since(Instant::now());
        let timeout = PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX);
        match poll(&mut [PollFd::new(sink.as_fd(), PollFlags::POLLOUT)], timeout) {
            Ok(0) if left.is_zero() => {
                give_up();
                return Err(io::ErrorKind::TimedOut.into());
            }
            Ok(0) | Err(Errno::EINTR) => {}
            _ => return Ok(()),
        }
    }
}

/// Waits for a thread that copies output.
pub(super) fn join(relay: JoinHandle<()>) {
    let Some(end) = end_of_wait() else { return drop(relay.join()) };
    while !relay.is_finished() {
        if Instant::now() >= end {
            return give_up();
        }
        thread::sleep(Duration::from_millis(1));
    }
}
