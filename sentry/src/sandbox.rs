//! Everything that the sentry's threads share. It lives as long as the process.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use vfs::Vfs;

use crate::Channel;
use crate::audit::{self, Audit};
use crate::devfs::Terminals;
use crate::exec::{Commands, Stub};
use crate::features::Features;
use crate::files::{Locks, OpenFiles};
use crate::host::Listener;
use crate::housekeeping::Housekeeping;
use crate::ipc::Ipc;
use crate::limits::Limiter;
use crate::protocol::{Event, Request, Strace};
use crate::receiver::Receivers;
use crate::stand_ins::StandIns;
use crate::tasks::Tasks;
use crate::tether::Tether;
use crate::tracer::TracerHandle;

/// The exit status of a sentry that could not go on.
pub const FAILED: i32 = 125;

pub struct Sandbox {
    pub vfs: Arc<Vfs>,
    pub files: OpenFiles,
    pub locks: Locks,
    pub terminals: Terminals,
    pub ipc: Ipc,
    pub network: netstack::Network,
    pub tasks: Tasks,
    pub limiter: Limiter,
    pub commands: Commands,
    pub stub: Stub,
    pub listener: Listener,
    pub receivers: Receivers,
    pub stand_ins: StandIns,
    pub tether: Tether,
    pub tracer: TracerHandle,
    pub housekeeping: Housekeeping,
    pub audit: Audit,
    pub control: Arc<Channel<Event, Request>>,
    pub features: Features,
    pub strace: Strace,
}

impl Sandbox {
    pub fn report(&self, event: &Event) {
        self.report_with(event, &[]);
    }

    /// If the runner is gone the event is lost, and the control thread ends the sandbox.
    pub fn report_with(&self, event: &Event, descriptors: &[BorrowedFd<'_>]) {
        if let Err(error) = self.control.send(event, descriptors) {
            tracing::debug!(%error, "the runner takes no more events");
        }
    }

    /// Ends the sentry for a fault of its own. The kernel kills every guest with it.
    pub fn fail(&self, cause: String) -> ! {
        _ = self.vfs.flush();
        audit::finish(self);
        self.report(&Event::Failed(cause));
        std::process::exit(FAILED)
    }
}
