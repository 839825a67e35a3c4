//! Copies between a pipe that the guest holds and a descriptor that it must not, a thread each.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::thread::JoinHandle;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::{read, write};

use super::filter::Filter;
use crate::threads;

/// A pipe that yields what `source` does. Its thread is left to end with the process.
pub(super) fn input(source: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let source = source.try_clone_to_owned()?;
    let (reader, writer) = io::pipe()?;
    threads::spawn("input relay", move || copy(source.as_fd(), writer.as_fd(), None))?;
    Ok(reader.into())
}

/// A pipe that leads to `sink`, and the thread that ends when the pipe has been closed and drained.
pub(super) fn output(
    sink: BorrowedFd<'_>,
    filter: Option<Filter>,
) -> io::Result<(OwnedFd, JoinHandle<()>)> {
    let sink = sink.try_clone_to_owned()?;
    let (reader, writer) = io::pipe()?;
    let thread =
        threads::spawn("output relay", move || copy(reader.as_fd(), sink.as_fd(), filter))?;
    Ok((writer.into(), thread))
}

/// Copies until either side ends. The guest learns of that when its pipe closes.
fn copy(source: BorrowedFd<'_>, sink: BorrowedFd<'_>, mut filter: Option<Filter>) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok(count @ 1..) =
        retry_until_ready(source, PollFlags::POLLIN, || read(source, &mut buffer))
        && let filtered = filter.as_mut().map(|filter| filter.feed(&buffer[..count]))
        && write_all(sink, filtered.as_deref().unwrap_or(&buffer[..count])).is_ok()
    {}
    _ = filter.map(|mut filter| write_all(sink, filter.finish()));
}

pub(super) fn write_all(sink: BorrowedFd<'_>, mut bytes: &[u8]) -> nix::Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[retry_until_ready(sink, PollFlags::POLLOUT, || write(sink, bytes))?..];
    }
    Ok(())
}

/// Makes `call` block, although the descriptor's other holders may have made it non-blocking.
fn retry_until_ready(
    descriptor: BorrowedFd<'_>,
    ready: PollFlags,
    mut call: impl FnMut() -> nix::Result<usize>,
) -> nix::Result<usize> {
    loop {
        match call() {
            Err(Errno::EAGAIN | Errno::EINTR) => {
                let _ = poll(&mut [PollFd::new(descriptor, ready)], PollTimeout::NONE);
            }
            result => return result,
        }
    }
}
