//! A sandbox as a tenant knows it: a name that lasts through any number of stops and starts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use tokio::sync::{MutexGuard, OwnedSemaphorePermit};
use usrun::{Limit, Process, Question, Sandbox};

use super::record::Record;
use super::{new_id, projects};
use crate::server::problem::{Outcome, Problem};

pub(in crate::server) struct Slot {
    pub(in crate::server) name: String,
    pub(in crate::server) record: Record,
    /// Held to start, stop or remove it, to start a command, and to use its overlay. True once it
    /// has been removed.
    pub(super) mutex: tokio::sync::Mutex<bool>,
    status: Mutex<Status>,
    stops: tokio::sync::Notify,
    /// Shared with the gateway's handler.
    pub(in crate::server) questions: Arc<Questions>,
}

pub(super) type SlotGuard<'a> = MutexGuard<'a, bool>;

struct Status {
    running: Option<Running>,
    /// How many of [`Activity`] it has.
    active_commands: usize,
    last_used: SystemTime,
    /// The limits that its last run reached.
    limits_reached: Vec<Limit>,
}

pub(super) struct Running {
    pub(super) sandbox: Sandbox,
    pub(super) since: Instant,
    pub(super) permit: OwnedSemaphorePermit,
}

/// A command, file operation or connection. It keeps its sandbox from being idle, and counts
/// against the quota of commands.
pub(in crate::server) struct Activity {
    slot: Arc<Slot>,
    _permit: OwnedSemaphorePermit,
}

impl Drop for Activity {
    fn drop(&mut self) {
        let mut status = self.slot.status.lock();
        (status.active_commands, status.last_used) =
            (status.active_commands - 1, SystemTime::now());
    }
}

/// Dropping this kills the process, so none runs uncounted after its client has left.
pub(in crate::server) struct CountedProcess {
    pub(in crate::server) process: Process,
    /// As of its start.
    pub(super) kills: Kills,
    pub(super) _activity: Activity,
}

impl Drop for CountedProcess {
    fn drop(&mut self) {
        // The sentry ignores this for a command that has ended.
        _ = self.process.signal_group(libc::SIGKILL);
    }
}

/// How often the limits have killed in one run of a sandbox.
#[derive(Clone, Copy)]
pub(super) struct Kills {
    pub(super) run: Instant,
    pub(super) memory: u64,
    pub(super) disk: u64,
}

impl Running {
    pub(super) fn kills(&self) -> Kills {
        let [memory, disk] = [Limit::Memory, Limit::Disk].map(|limit| self.sandbox.kills(limit));
        Kills { run: self.since, memory, disk }
    }
}

impl Slot {
    pub(super) fn new(name: String, record: Record) -> Arc<Slot> {
        let last_used = record.last_used;
        let status =
            Status { running: None, active_commands: 0, last_used, limits_reached: Vec::new() };
        let (mutex, stops, questions) = Default::default();
        Arc::new(Slot { name, record, mutex, status: Mutex::new(status), stops, questions })
    }

    pub(super) fn missing(name: &str) -> Problem {
        Problem::not_found(format!("you have no sandbox {name:?} on this server"))
    }

    pub(super) async fn lock(&self) -> Outcome<SlotGuard<'_>> {
        let is_removed = self.mutex.lock().await;
        if *is_removed { Err(Slot::missing(&self.name)) } else { Ok(is_removed) }
    }

    /// Its project, if that has a name.
    pub(in crate::server) fn project(&self) -> Option<&str> {
        Some(&*self.record.project).filter(|name| projects::is_named(name))
    }

    /// How long it has been running, if it is.
    pub(in crate::server) fn uptime(&self) -> Option<Duration> {
        self.status.lock().running.as_ref().map(|running| running.since.elapsed())
    }

    pub(in crate::server) fn last_used(&self) -> SystemTime {
        let status = self.status.lock();
        if status.active_commands > 0 { SystemTime::now() } else { status.last_used }
    }

    pub(super) fn has_failed(&self) -> bool {
        self.status.lock().running.as_ref().is_some_and(|running| running.sandbox.has_ended())
    }

    pub(super) fn has_commands(&self) -> bool {
        self.status.lock().active_commands > 0
    }

    pub(in crate::server) fn limits_reached(&self) -> Vec<Limit> {
        let status = self.status.lock();
        match &status.running {
            Some(running) => running.sandbox.limits_reached(),
            None => status.limits_reached.clone(),
        }
    }

    pub(super) fn touch(&self) {
        self.status.lock().last_used = SystemTime::now();
    }

    pub(super) fn set_running(&self, running: Running) {
        self.status.lock().running = Some(running);
        self.touch();
    }

    pub(super) fn take_running(&self) -> Option<Running> {
        let mut status = self.status.lock();
        let running = status.running.take()?;
        status.limits_reached = running.sandbox.limits_reached();
        self.stops.notify_waiters();
        Some(running)
    }

    /// Waits until it does not run.
    pub(in crate::server) async fn stopped(&self) {
        let stop = self.stops.notified();
        if self.uptime().is_some() {
            stop.await;
        }
    }

    pub(super) fn kills(&self) -> Option<Kills> {
        self.status.lock().running.as_ref().map(Running::kills)
    }

    /// Begins an activity with `start`, which must not block.
    pub(super) fn begin<T>(
        self: &Arc<Self>,
        permit: OwnedSemaphorePermit,
        start: impl FnOnce(&Running) -> Outcome<T>,
    ) -> Outcome<(T, Activity)> {
        let mut status = self.status.lock();
        let running = status.running.as_ref().ok_or_else(|| Problem::conflict("it has stopped"))?;
        let started = start(running)?;
        status.active_commands += 1;
        Ok((started, Activity { slot: Arc::clone(self), _permit: permit }))
    }
}

/// The connections that wait for an answer, of which the library allows 16 at once.
#[derive(Default)]
pub(in crate::server) struct Questions(Mutex<BTreeMap<String, Question>>);

impl Questions {
    fn open(&self) -> parking_lot::MutexGuard<'_, BTreeMap<String, Question>> {
        let mut all = self.0.lock();
        all.retain(|_, question| !question.is_withdrawn());
        all
    }

    pub(super) fn add(&self, question: Question) {
        self.open().insert(new_id(), question);
    }

    /// The id and destination of each.
    pub(in crate::server) fn list(&self) -> Vec<(String, String)> {
        self.open().iter().map(|(id, question)| (id.clone(), question.destination())).collect()
    }

    pub(in crate::server) fn take(&self, id: &str) -> Option<Question> {
        self.open().remove(id)
    }
}
