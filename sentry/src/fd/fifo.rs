//! Opening a FIFO, which waits for the other end: a thread waits, and the task is parked.

use std::os::fd::OwnedFd;
use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::pthread::pthread_kill;
use nix::sys::signal::Signal;
use vfs::{Node, Vfs};

use super::descriptor::OpenFile;
use super::files::Files;
use crate::host::{self, rights};
use crate::task::{PendingCall, Reply};

/// The most opens that may wait at once. The next fails with ENFILE.
const MAX_WAITING: usize = 1024;
const CANCEL: Signal = Signal::SIGUSR1;
const STACK: usize = 256 << 10;

static WAITING: AtomicUsize = AtomicUsize::new(0);

/// An open that is under way. Dropping it gives the open up.
struct PendingOpen {
    thread: JoinHandle<()>,
    result: mpsc::Receiver<Result<OwnedFd>>,
}

pub fn open(files: &Files, call: &PendingCall, node: Node, flags: OFlag) -> Result<Reply> {
    if flags.contains(OFlag::O_NONBLOCK) || rights(flags) == (true, true) {
        let file = files.vfs.open_fifo(&node, flags)?;
        return files.add(call, file, OpenFile::File(node), flags).map(Reply::from);
    }
    let opening = call
        .take_progress()
        .map_or_else(|| PendingOpen::start(files.vfs, call, &node, flags), Ok)?;
    match opening.result.try_recv() {
        Ok(file) => files.add(call, file?, OpenFile::File(node), flags).map(Reply::from),
        Err(TryRecvError::Disconnected) => Err(Errno::EIO),
        Err(TryRecvError::Empty) => {
            call.keep_progress(opening);
            Ok(Reply::Park { until: None })
        }
    }
}

impl PendingOpen {
    fn start(vfs: &'static Vfs, call: &PendingCall, node: &Node, flags: OFlag) -> Result<Self> {
        if WAITING.load(Relaxed) >= MAX_WAITING {
            return Err(Errno::ENFILE);
        }
        host::interrupt_calls_on(CANCEL)?;
        let (node, waker, (sender, result)) = (node.clone(), call.waker(), mpsc::channel());
        let wait = move || {
            _ = sender.send(vfs.open_fifo(&node, flags));
            waker.wake();
        };
        let thread = thread::Builder::new().name("fifo".into()).stack_size(STACK).spawn(wait);
        let thread = thread.map_err(|_| Errno::ENFILE)?;
        WAITING.fetch_add(1, Relaxed);
        Ok(Self { thread, result })
    }
}

impl Drop for PendingOpen {
    fn drop(&mut self) {
        // One signal could come just before the thread's open, and be lost.
        while matches!(self.result.try_recv(), Err(TryRecvError::Empty)) {
            _ = pthread_kill(self.thread.as_pthread_t(), CANCEL);
            thread::sleep(Duration::from_micros(50));
        }
        WAITING.fetch_sub(1, Relaxed);
    }
}
