//! Opens the files of a task that the guest may write.
//!
//! Landlock keeps the sentry from opening anything in `/proc` for writing, so it asks the runner.

use std::os::fd::OwnedFd;
use std::sync::mpsc;

use nix::Result;
use nix::errno::Errno;
use nix::unistd::Pid;
use parking_lot::Mutex;

use crate::protocol::{Event, Runner, TaskFile};

pub struct TaskFileOpener {
    runner: &'static Runner,
    answer: mpsc::Sender<Option<OwnedFd>>,
    /// Held from a question to its answer.
    answers: Mutex<mpsc::Receiver<Option<OwnedFd>>>,
}

impl TaskFileOpener {
    pub fn new(runner: &'static Runner) -> Self {
        let (answer, answers) = mpsc::channel();
        Self { runner, answer, answers: Mutex::new(answers) }
    }

    pub(super) fn open(&self, tid: Pid, file: TaskFile, also_read: bool) -> Result<OwnedFd> {
        let answers = self.answers.lock();
        self.runner.report(&Event::OpenTaskFile { tid: tid.as_raw(), file, also_read });
        answers.recv().ok().flatten().ok_or(Errno::EACCES)
    }

    /// Takes the runner's answer.
    pub fn opened(&self, file: Option<OwnedFd>) {
        _ = self.answer.send(file);
    }
}
