//! The tracer's loop. It keeps the set of traced tasks, and passes each stop to its [`Tracee`].
//!
//! Its state is its own and has no lock. Whatever must happen later is a timer. It waits in one
//! case: a dead task's id stays reserved until a continued call that names it has run.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::unistd::Pid;
use rustc_hash::{FxHashMap, FxHashSet};

use super::handle::{self, Request, StoppedAction, TracerHandle};
use super::hooks::{CallHooks, Lifecycle, Thread};
use super::injection::Injection;
use super::listener::{Listener, Notification};
use super::rendezvous::Rendezvous;
use super::tracee::Tracee;
use super::waits::AtStop;
use crate::abi::{ERESTARTNOINTR, Exit, encode};
use crate::arch::{self, Registers};
use crate::host::ptrace::{self, Report, Stop, Stopped};
use crate::host::{self, send_signal};

/// How often a new task that no parent has reported is looked at.
const ORPHAN_CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// How long threads wait for one of their process that does not stop, as in `vfork`.
const RENDEZVOUS_TIMEOUT: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Unpark,
    EndPause,
    CheckOrphan,
    EndRendezvous,
    Interrupt,
}

pub struct Tracer<'a, T> {
    listener: &'a Listener,
    handle: &'a TracerHandle<T>,
    lifecycle: &'a dyn Lifecycle<T>,
    hooks: &'a dyn CallHooks<T>,
    tracees: FxHashMap<Pid, Tracee<'a, T>>,
    /// Stops that are handled later: a new task's first, until its parent's event says what it
    /// inherits, and a paused task's.
    held: FxHashMap<Pid, (Stopped, Stop)>,
    rendezvous: Vec<Rendezvous<T>>,
    timers: BTreeSet<(Instant, Pid, Timer)>,
}

impl<'a, T: Thread> Tracer<'a, T> {
    /// `first` is the task that this thread has seized.
    pub fn new(
        listener: &'a Listener,
        handle: &'a TracerHandle<T>,
        lifecycle: &'a dyn Lifecycle<T>,
        hooks: &'a dyn CallHooks<T>,
        first: Arc<T>,
    ) -> Self {
        let (tracees, held, rendezvous, timers) = Default::default();
        let mut tracer =
            Self { listener, handle, lifecycle, hooks, tracees, held, rendezvous, timers };
        tracer.adopt(first);
        tracer
    }

    /// Returns after [`TracerHandle::shut_down`], once every task is gone.
    pub fn run(mut self) {
        let mut likely = None;
        loop {
            for request in self.handle.take_requests() {
                match request {
                    Request::Inject(task, call, injection) => self.inject(&task, call, injection),
                    Request::Wake(tid) => self.unpark(tid),
                    Request::FetchAnswer(tid) => self.interrupt(tid),
                    Request::Interrupt(tids, done) => {
                        tids.into_iter().for_each(|tid| self.interrupt(tid));
                        _ = done.send(());
                    }
                    Request::InterruptAt(tids, at) => {
                        self.timers.extend(tids.into_iter().map(|tid| (at, tid, Timer::Interrupt)));
                    }
                    Request::Pause(tids, deadline) => {
                        tids.into_iter().for_each(|tid| self.pause(tid, deadline));
                    }
                    Request::Hold(tids) => {
                        tids.into_iter().for_each(|tid| self.set_held(tid, true))
                    }
                    Request::Release(tids) => {
                        tids.into_iter().for_each(|tid| self.set_held(tid, false));
                    }
                    Request::WhileStopped(tid, memory, action) => self.gather(tid, memory, action),
                    Request::ShutDown => return self.kill_all(),
                }
            }
            let next_timer = self.run_timers();
            // Asking about one task is quick, and about all takes time for each. But signals merge,
            // so only the second shows that nothing waits.
            let asked = likely.take();
            match ptrace::peek(asked) {
                Ok(Some((tid, Report::Ended(exit)))) => {
                    if let Some(task) = self.reap(tid, exit) {
                        self.lifecycle.reaped(&task, exit);
                    }
                }
                Ok(Some((_, Report::Stopped(stopped, why)))) => self.stopped(stopped, why),
                _ if asked.is_some() => {}
                _ => {
                    let timeout = next_timer.map(|at| at.saturating_duration_since(Instant::now()));
                    let sender = host::await_signal(&handle::wake_signal(), timeout);
                    likely = sender.filter(|tid| self.tracees.contains_key(tid));
                }
            }
        }
    }

    /// Has the task leave its call and stop, so that its registers can be changed.
    fn inject(&mut self, task: &Arc<T>, call: Notification, injection: Injection<T>) {
        let tid = task.tid();
        let is_free = |tracee: &&mut Tracee<T>| Arc::ptr_eq(&tracee.task, task) && tracee.is_free();
        let Some(tracee) = self.tracees.get_mut(&tid).filter(is_free) else {
            return self.answer_and_stop(call, encode(Err(Errno::EAGAIN)));
        };
        if let Some(at) = tracee.parked_until.take() {
            self.timers.remove(&(at, tid, Timer::Unpark));
        }
        if let Injection::Park { until: Some(at) } = injection {
            tracee.parked_until = Some(at);
            self.timers.insert((at, tid, Timer::Unpark));
        }
        tracee.request(injection);
        self.answer_and_stop(call, -ERESTARTNOINTR);
    }

    fn answer_and_stop(&mut self, call: Notification, value: i64) {
        self.interrupt(call.tid);
        _ = self.listener.answer(call, value);
    }

    fn interrupt(&mut self, tid: Pid) {
        self.tracees.entry(tid).and_modify(Tracee::note_interrupt);
        ptrace::interrupt(tid);
    }

    fn unpark(&self, tid: Pid) {
        if self.tracees.get(&tid).is_some_and(Tracee::is_parked) {
            ptrace::interrupt(tid);
        }
    }

    fn pause(&mut self, tid: Pid, deadline: Instant) {
        let Some(tracee) = self.tracees.get_mut(&tid) else { return };
        if let Some(earlier) = tracee.paused_until.replace(deadline) {
            self.timers.remove(&(earlier, tid, Timer::EndPause));
        }
        self.timers.insert((deadline, tid, Timer::EndPause));
        self.interrupt(tid);
    }

    fn set_held(&mut self, tid: Pid, is_held: bool) {
        let Some(tracee) = self.tracees.get_mut(&tid) else { return };
        tracee.is_held = is_held;
        if !is_held {
            self.release(tid);
        } else if !self.held.contains_key(&tid) {
            self.interrupt(tid);
        }
    }

    fn gather(&mut self, leader: Pid, address_space: u64, action: StoppedAction<T>) {
        let sharing =
            self.tracees.iter().filter(|(_, it)| it.task.address_space() == address_space);
        let members: FxHashSet<_> = sharing.map(|(&tid, _)| tid).collect();
        let is_taken =
            |&tid: &Pid| self.held.contains_key(&tid) || self.rendezvous_of(tid).is_some();
        if members.contains(&leader) && !members.iter().any(is_taken) {
            members.iter().for_each(|&member| self.interrupt(member));
            self.rendezvous.push(Rendezvous::new(leader, members, action));
            self.timers.insert((Instant::now() + RENDEZVOUS_TIMEOUT, leader, Timer::EndRendezvous));
        }
    }

    fn rendezvous_of(&self, tid: Pid) -> Option<usize> {
        self.rendezvous.iter().position(|rendezvous| rendezvous.members.contains(&tid))
    }

    /// Leaves the task stopped. If it is the last of a rendezvous, that has its turn.
    fn hold(&mut self, stopped: Stopped, why: Stop) {
        let tid = stopped.tid();
        self.held.insert(tid, (stopped, why));
        if let Some(index) = self.rendezvous_of(tid)
            && self.rendezvous[index].arrive(tid)
        {
            let Rendezvous { leader, members, action, .. } = self.rendezvous.swap_remove(index);
            action(&self.tracees[&leader].task, &self.held[&tid].0);
            members.into_iter().for_each(|member| self.release(member));
        }
    }

    /// Gives up the task's rendezvous, if it has one. The others run on.
    fn disperse(&mut self, tid: Pid) {
        if let Some(index) = self.rendezvous_of(tid) {
            let members = self.rendezvous.swap_remove(index).members;
            members.into_iter().for_each(|member| self.release(member));
        }
    }

    /// Runs those that are due, and returns when the next one is.
    fn run_timers(&mut self) -> Option<Instant> {
        while let Some(&(at, tid, timer)) = self.timers.first() {
            if at > Instant::now() {
                return Some(at);
            }
            self.timers.pop_first();
            match (timer, self.tracees.get_mut(&tid)) {
                (Timer::Unpark, Some(tracee)) => {
                    tracee.task.mark_woken();
                    self.unpark(tid);
                }
                (Timer::EndPause, Some(tracee)) => {
                    tracee.paused_until = None;
                    self.release(tid);
                }
                (Timer::EndRendezvous, _) if self.rendezvous.iter().any(|it| it.leader == tid) => {
                    self.disperse(tid);
                }
                (Timer::Interrupt, Some(_)) => self.interrupt(tid),
                (Timer::CheckOrphan, None) if self.held.contains_key(&tid) => {
                    if self.lifecycle.is_orphan(tid) {
                        kill(tid);
                    }
                    self.check_orphan_later(tid);
                }
                _ => {}
            }
        }
        None
    }

    fn check_orphan_later(&mut self, tid: Pid) {
        self.timers.insert((Instant::now() + ORPHAN_CHECK_INTERVAL, tid, Timer::CheckOrphan));
    }

    fn release(&mut self, tid: Pid) {
        if let Some((stopped, why)) = self.held.remove(&tid) {
            self.stopped(stopped, why);
        }
    }

    fn stopped(&mut self, stopped: Stopped, why: Stop) {
        let tid = stopped.tid();
        let is_awaited = self.rendezvous_of(tid).is_some();
        let Some(tracee) = self.tracees.get_mut(&tid) else {
            stopped.acknowledge();
            self.held.insert(tid, (stopped, why));
            return self.check_orphan_later(tid);
        };
        match self.listener.at_stop(tid, matches!(why, Stop::Interrupt | Stop::Group(_))) {
            // At an exec, the call is that of the leader whose id another thread has taken.
            AtStop::StillServed if why != Stop::Exec => return tracee.keep_waiting(stopped, why),
            AtStop::Answered(call, value) => {
                tracee.answer(&stopped, call.syscall, call.site, value)
            }
            _ => {}
        }
        if !matches!(why, Stop::Clone) {
            tracee.task.note_stopped();
        }
        match why {
            Stop::Clone => self.cloned(stopped),
            Stop::Exec => self.executed(stopped),
            _ if tracee.must_stay_stopped() || is_awaited => match stopped.acknowledge() {
                Some(Stop::Exec) => self.executed(stopped),
                _ => self.hold(stopped, why),
            },
            Stop::Syscall => tracee.at_syscall(stopped),
            Stop::Interrupt => tracee.at_interrupt(stopped),
            Stop::Signal(signal) => tracee.at_signal(stopped, signal),
            Stop::Group(signal) => {
                if !tracee.is_job_stopped {
                    self.lifecycle.job_stopped(&tracee.task, signal);
                }
                tracee.at_group_stop(stopped);
            }
        }
    }

    fn adopt(&mut self, task: Arc<T>) {
        self.tracees.insert(task.tid(), Tracee::new(task, self.hooks));
    }

    fn cloned(&mut self, stopped: Stopped) {
        let parent = stopped.tid();
        self.disperse(parent);
        let call = Registers::read(&stopped).ok().and_then(|registers| registers.syscall());
        // One that was killed at once has been reaped, and its id is no longer ours.
        let exists = |tid: &Pid| self.held.contains_key(tid) || ptrace::peek(Some(*tid)).is_ok();
        let child = stopped.event_task().ok().filter(exists).zip(call.map(arch::clone_flags));
        if let Some(child) = self.lifecycle.cloned(&self.tracees[&parent].task, child) {
            let tid = child.tid();
            self.adopt(child);
            self.release(tid);
        }
        if let Some(tracee) = self.tracees.get_mut(&parent) {
            tracee.resume(stopped, 0);
        }
    }

    fn executed(&mut self, stopped: Stopped) {
        let pid = stopped.tid();
        // A thread that took over its leader's id answers to ptrace only once this is done.
        stopped.acknowledge();
        // Any stop or call under that id was the old leader's.
        self.held.remove(&pid);
        self.listener.forget(pid);
        self.disperse(pid);
        let (Ok(former), Ok(registers)) = (stopped.event_task(), Registers::read(&stopped)) else {
            return;
        };
        let Some(tracee) = self.tracees.get_mut(&former) else {
            return kill(pid);
        };
        tracee.at_exec(&stopped);
        let (mut task, mut deferred) = (tracee.task.clone(), tracee.deferred.take());
        if former != pid {
            self.forget(former);
            task = self.lifecycle.became_leader(&task);
            // A hold or a pause is ended by id, so the old leader's passes to the new one.
            let mut leader = Tracee::new(task.clone(), self.hooks);
            if let Some(old) = self.tracees.get(&pid) {
                (leader.is_held, leader.paused_until) = (old.is_held, old.paused_until);
            }
            self.tracees.insert(pid, leader);
        }
        deferred.iter_mut().for_each(|deferred| deferred.send(&*task, &stopped));
        self.tracees.entry(pid).and_modify(|tracee| tracee.deferred = deferred);
        // This stop may have taken the place of the one that a hold or a pause asked for.
        if self.tracees[&pid].must_stay_stopped() {
            ptrace::interrupt(pid);
        }
        match self.lifecycle.executed(&task, registers.call_site(), registers.stack_pointer()) {
            true => stopped.run(0),
            false => kill(pid),
        }
    }

    fn reap(&mut self, tid: Pid, exit: Exit) -> Option<Arc<T>> {
        let task = self.forget(tid).inspect(|task| self.lifecycle.ended(task, exit));
        ptrace::reap(tid);
        task
    }

    /// Drops a task from the tables, and waits until no call is on its way to its id.
    fn forget(&mut self, tid: Pid) -> Option<Arc<T>> {
        self.held.remove(&tid);
        self.disperse(tid);
        self.listener.forget(tid);
        let Tracee { task, parked_until, paused_until, .. } = self.tracees.remove(&tid)?;
        parked_until.inspect(|&at| _ = self.timers.remove(&(at, tid, Timer::Unpark)));
        paused_until.inspect(|&at| _ = self.timers.remove(&(at, tid, Timer::EndPause)));
        self.lifecycle.unlist(&task).iter().for_each(|caller| await_continued_call(&**caller));
        Some(task)
    }

    fn kill_all(&mut self) {
        self.listener.close();
        self.tracees.keys().chain(self.held.keys()).copied().for_each(kill);
        loop {
            match ptrace::await_report(None) {
                Ok((tid, Report::Ended(exit))) => _ = self.reap(tid, exit),
                // Born while the others were being killed.
                Ok((tid, Report::Stopped(..))) => kill(tid),
                Err(Errno::EINTR) => {}
                Err(_) => break,
            }
        }
    }
}

/// A continued call runs as soon as its task does, and does not sleep. So it is over once the task
/// sleeps, stops or calls again, and an interrupt makes one of them happen.
///
/// This wait cannot be a timer: until the dead task is reaped, `waitid` reports nothing else.
fn await_continued_call(caller: &impl Thread) {
    if caller.may_still_name_task() {
        ptrace::interrupt(caller.tid());
        while caller.may_still_name_task() {
            std::thread::sleep(Duration::from_micros(20));
        }
    }
}

/// For a task that has not been reaped, whose id is thus still its own.
fn kill(tid: Pid) {
    _ = send_signal(tid, libc::SIGKILL);
}
