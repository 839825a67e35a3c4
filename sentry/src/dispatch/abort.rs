//! Ends the sentry for a fault of its own. The kernel kills every guest with it.

use vfs::Vfs;

use crate::audit::Audit;
use crate::protocol::{Event, Runner};

/// The exit status of a sentry that could not go on.
pub const FAILED: i32 = 125;

#[derive(Clone, Copy)]
pub struct Abort {
    pub vfs: &'static Vfs,
    pub audit: &'static Audit,
    pub runner: &'static Runner,
}

impl Abort {
    /// Saves the guest's work and the log, tells the runner `cause`, and exits.
    pub fn because(self, cause: String) -> ! {
        _ = self.vfs.flush();
        self.audit.finish();
        self.runner.report(&Event::Failed(cause));
        std::process::exit(FAILED)
    }
}
