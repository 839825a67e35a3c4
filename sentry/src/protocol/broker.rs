//! Has the runner open what Landlock keeps the sentry from opening.

use std::os::fd::OwnedFd;
use std::sync::mpsc;

use parking_lot::Mutex;

use super::messages::{Event, Wanted};
use super::runner::Runner;

pub(crate) struct Broker {
    runner: &'static Runner,
    answer: mpsc::Sender<Option<OwnedFd>>,
    /// Held from a question to its answer.
    answers: Mutex<mpsc::Receiver<Option<OwnedFd>>>,
}

impl Broker {
    pub fn new(runner: &'static Runner) -> Self {
        let (answer, answers) = mpsc::channel();
        Self { runner, answer, answers: Mutex::new(answers) }
    }

    pub fn open(&self, wanted: Wanted) -> Option<OwnedFd> {
        let answers = self.answers.lock();
        self.runner.report(&Event::Open(wanted));
        answers.recv().ok().flatten()
    }

    /// Takes the runner's answer.
    pub fn opened(&self, file: Option<OwnedFd>) {
        _ = self.answer.send(file);
    }
}
