//! The thread that tells the runner what the tracer has seen.
//!
//! That means flushing the journal and writing to a socket, for which no task's stop should wait.

use std::sync::mpsc;

use vfs::Vfs;

use super::abort::Abort;
use crate::audit::Audit;
use crate::exec::Commands;
use crate::limits::Limiter;
use crate::protocol::Exit;
use crate::task::Role;

/// Reported in the order in which they were sent.
pub enum TracerEvent {
    Stopped(Role, i32),
    Ended(Role, Exit),
}

pub struct Reporter {
    pub vfs: &'static Vfs,
    pub audit: &'static Audit,
    pub commands: &'static Commands,
    pub limiter: &'static Limiter,
    pub abort: Abort,
}

impl Reporter {
    /// Returns once the sender is gone and all its events are reported.
    pub fn run(&self, events: mpsc::Receiver<TracerEvent>) {
        for event in events {
            match event {
                TracerEvent::Stopped(role, signal) => self.commands.stopped(role, signal),
                TracerEvent::Ended(Role::Init, exit) => self.abort.because(format!(
                    "the sandbox's first process ended ({exit:?}). If that was at once, this host \
                     forbids executing a memory file, or its outer filter refuses a call that usrun needs"
                )),
                TracerEvent::Ended(role, exit) => {
                    // Whoever learns of a command's end may at once read the changes or the log.
                    if matches!(role, Role::Command(_)) {
                        _ = self.vfs.flush();
                        self.audit.flush();
                    }
                    self.limiter.send_reports();
                    self.commands.ended(role, exit);
                }
            }
        }
    }
}
