//! The one thread that holds every task with ptrace.
//!
//! It keeps the task tree (`lifecycle`), makes signals act as they would on an untraced task
//! (`restarts`), and parks or diverts calls for the receivers (`detour`). Its state is its own;
//! other threads reach it through a [`TracerHandle`].

mod detour;
mod handle;
mod lifecycle;
mod registers;
mod restarts;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use nix::unistd::Pid;
use rustc_hash::FxHashMap;

pub use handle::TracerHandle;

use self::detour::{Detour, Tracee};
use self::handle::Order;
use self::lifecycle::Unclaimed;
use self::registers::ERESTARTNOINTR;
use crate::call::encode;
use crate::host::ptrace::{self, Report, Stop, Stopped};
use crate::host::{self, Notification};
use crate::sandbox::Sandbox;
use crate::tasks::Task;

pub struct Tracer {
    sandbox: &'static Sandbox,
    tracees: FxHashMap<Pid, Tracee>,
    /// New tasks that stopped before their parent reported them.
    unclaimed: FxHashMap<Pid, Unclaimed>,
    /// When to wake parked tasks, or to look after unclaimed ones.
    alarms: BTreeSet<(Instant, Pid)>,
}

impl Tracer {
    pub fn new(sandbox: &'static Sandbox) -> Self {
        let tracees = sandbox.tasks.all().into_iter().map(|task| (task.tid, Tracee::new(task)));
        let (unclaimed, alarms) = Default::default();
        Self { sandbox, tracees: tracees.collect(), unclaimed, alarms }
    }

    pub fn run(mut self) -> ! {
        let mut likely = None;
        loop {
            for order in self.sandbox.tracer.take_orders() {
                self.obey(order);
            }
            let next_alarm = self.ring_alarms();
            // Asking about one task is quick, and about all takes time for each. But signals merge,
            // so only the second shows that nothing waits.
            let asked = likely.take();
            match ptrace::peek(asked) {
                Ok(Some((tid, Report::Ended(exit)))) => self.ended(tid, exit),
                Ok(Some((tid, Report::Stopped(stopped, why)))) => self.stopped(tid, stopped, why),
                _ if asked.is_some() => {}
                _ => {
                    let timeout = next_alarm.map(|at| at.saturating_duration_since(Instant::now()));
                    let sender = host::await_signal(&handle::doorbell(), timeout);
                    likely = sender.filter(|tid| self.tracees.contains_key(tid));
                }
            }
        }
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Detour(task, notification, detour) => self.begin(&task, notification, detour),
            Order::Wake(tid) => self.tracees.get(&tid).into_iter().for_each(Tracee::wake),
            Order::Interrupt(tids, time, done) => {
                tids.into_iter().for_each(ptrace::interrupt);
                std::thread::sleep(time);
                _ = done.send(());
            }
            Order::ShutDown => self.shut_down(),
        }
    }

    /// Has the task leave its call and stop, so that its registers can be changed.
    fn begin(&mut self, task: &Arc<Task>, notification: Notification, detour: Detour) {
        let listener = &self.sandbox.listener;
        let same = |tracee: &&mut Tracee| Arc::ptr_eq(&tracee.task, task) && !tracee.on_detour();
        let Some(tracee) = self.tracees.get_mut(&task.tid).filter(same) else {
            return listener.answer(notification, encode(Err(nix::errno::Errno::EAGAIN)));
        };
        if let Some(at) = tracee.alarm.take() {
            self.alarms.remove(&(at, task.tid));
        }
        if let Detour::Park { until: Some(at) } = detour {
            tracee.alarm = Some(at);
            self.alarms.insert((at, task.tid));
        }
        tracee.request(detour);
        ptrace::interrupt(task.tid);
        listener.answer(notification, -ERESTARTNOINTR);
    }

    /// Returns when the next one is due.
    fn ring_alarms(&mut self) -> Option<Instant> {
        while let Some(&(at, tid)) = self.alarms.first() {
            if at > Instant::now() {
                return Some(at);
            }
            self.alarms.pop_first();
            match self.tracees.get(&tid) {
                Some(tracee) => {
                    tracee.task.flow().woken = true;
                    tracee.wake();
                }
                None => self.check_unclaimed(tid),
            }
        }
        None
    }

    fn stopped(&mut self, tid: Pid, stopped: Stopped, why: Stop) {
        let sandbox = self.sandbox;
        let Some(tracee) = self.tracees.get_mut(&tid) else {
            return self.hold_unclaimed(tid, stopped, why);
        };
        tracee.task.flow().naming = false;
        match why {
            Stop::Clone => self.cloned(tid, stopped),
            Stop::Exec => self.executed(tid, stopped),
            Stop::Syscall => tracee.at_syscall(stopped, sandbox),
            Stop::Interrupt => tracee.at_interrupt(stopped, sandbox),
            Stop::Signal(signal) => {
                if signal == libc::SIGXFSZ {
                    sandbox.limiter.file_grew_too_large(sandbox, &tracee.task);
                }
                tracee.at_signal(stopped, signal, sandbox);
            }
            Stop::Group(signal) => {
                if !tracee.job_stopped && tracee.task.is_leader() {
                    sandbox.commands.stopped(sandbox, tracee.task.process.role, signal);
                }
                tracee.at_group_stop(stopped);
            }
        }
    }
}
