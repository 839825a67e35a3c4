//! The sentry's end of the control socket.

use std::os::fd::BorrowedFd;

use super::channel::Channel;
use super::messages::{Event, Request};

/// The runner, as the sentry reaches it.
pub type Runner = Channel<Event, Request>;

impl Runner {
    pub(crate) fn report(&self, event: &Event) {
        self.report_with(event, &[]);
    }

    /// If the runner is gone the event is lost, and the control thread ends the sandbox.
    pub(crate) fn report_with(&self, event: &Event, descriptors: &[BorrowedFd<'_>]) {
        if let Err(error) = self.send(event, descriptors) {
            tracing::debug!(%error, "the runner takes no more events");
        }
    }
}
