//! What the tracer does at each stop of one task: it injects calls, and puts the registers back.
//!
//! An injection starts at a stop on the way out of the task's own call. No signal handler ever
//! sees its registers: either signals are blocked, or the first one ends it.

#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Instant;

use syscalls::Sysno;

use super::deferral::DeferredSignal;
use super::hooks::{CallHooks, Entry, Repair, Thread};
use super::injection::{InjectedCall, Injection, Outcome};
use super::stop::{Resume, StoppedTask};
use crate::abi::{ERESTARTNOINTR, ERESTARTSYS, Syscall, asks_for_restart, decode, encode};
use crate::arch::{Registers, SignalFrames};
use crate::host::ptrace::Stop;

/// The served call by which a task that is due a refresh reaches a worker.
pub const REFRESH_CALL: Sysno = Sysno::getuid;

/// The tracer's own state for one task.
pub struct Tracee<'a, T> {
    pub task: Arc<T>,
    pub parked_until: Option<Instant>,
    pub paused_until: Option<Instant>,
    pub is_held: bool,
    pub is_job_stopped: bool,
    pub deferred: Option<Box<DeferredSignal>>,
    hooks: &'a dyn CallHooks<T>,
    state: State<T>,
    /// Its own registers, if they were written with a restart that the kernel has yet to learn of.
    restarting: Option<Box<Registers>>,
    frames: SignalFrames,
}

enum State<T> {
    /// It runs its own code and calls.
    Own,
    Requested(Injection<T>),
    /// Asleep in an endless `ppoll`, until its next stop of any kind.
    Parked(Box<Registers>),
    Injected(Box<Injected<T>>),
}

struct Injected<T> {
    saved: Registers,
    /// The task's own signal mask, while all signals are blocked.
    mask: Option<u64>,
    call: InjectedCall<T>,
    site: u64,
    is_entered: bool,
    /// The tracer has interrupted it, which may have cut it short.
    is_interrupted: bool,
    /// Its result, if that has come at another stop than its exit.
    answer: Option<i64>,
}

impl<T> Injected<T> {
    fn new(saved: Registers, mask: Option<u64>, call: InjectedCall<T>, site: u64) -> Box<Self> {
        let (is_entered, is_interrupted, answer) = Default::default();
        Box::new(Self { saved, mask, call, site, is_entered, is_interrupted, answer })
    }
}

impl<'a, T: Thread> Tracee<'a, T> {
    pub fn new(task: Arc<T>, hooks: &'a dyn CallHooks<T>) -> Self {
        let (parked_until, paused_until, is_held, is_job_stopped) = Default::default();
        let (state, (deferred, restarting, frames)) = (State::Own, Default::default());
        Self {
            task,
            parked_until,
            paused_until,
            is_held,
            is_job_stopped,
            deferred,
            hooks,
            state,
            restarting,
            frames,
        }
    }

    /// Whether no injection is requested or under way.
    pub fn is_free(&self) -> bool {
        matches!(self.state, State::Own)
    }

    /// Whether its next stop is to last.
    pub fn must_stay_stopped(&self) -> bool {
        self.is_held || self.paused_until.is_some()
    }

    pub fn is_parked(&self) -> bool {
        matches!(self.state, State::Parked(_))
    }

    pub fn request(&mut self, injection: Injection<T>) {
        self.state = State::Requested(injection);
    }

    /// The tracer has asked for a stop.
    pub fn note_interrupt(&mut self) {
        if let State::Injected(injected) = &mut self.state {
            injected.is_interrupted = true;
        }
    }

    fn take_state(&mut self) -> State<T> {
        std::mem::replace(&mut self.state, State::Own)
    }

    pub fn resume(&mut self, stopped: impl StoppedTask, mut signal: i32) {
        if self.restart_through_exit(&stopped, signal) {
            signal = 0;
        } else if signal != 0 {
            self.frames.note(|| stopped.registers().ok());
            self.hooks.delivering(&self.task, signal);
            let info = self.hooks.signal_info(&self.task, &|| stopped.signal_info().ok());
            info.inspect(|info| stopped.set_signal_info(info));
        }
        let is_masked = matches!(&self.state, State::Injected(it) if it.mask.is_some());
        if let Some(deferred) = self.deferred.as_mut().filter(|_| !is_masked) {
            deferred.send(&*self.task, &stopped);
        }
        // Every stop clears a pending interrupt, also a fork's, at which no task is kept.
        if !matches!(self.state, State::Injected(_))
            && (self.must_stay_stopped() || self.task.refresh_site().is_some())
        {
            stopped.interrupt();
        }
        stopped.resume(match self.state {
            State::Injected(_) => Resume::RunToSyscall(signal),
            State::Own if self.hooks.is_watched(&self.task) => Resume::RunToSyscall(signal),
            _ => Resume::Run(signal),
        });
    }

    /// Where a restart can be set only at the exit of a call, has the task make one that does nothing.
    /// Returns whether it will. Its `signal` is then put off until afterwards.
    fn restart_through_exit(&mut self, stopped: &impl StoppedTask, signal: i32) -> bool {
        let own = self.restarting.take().filter(|own| own.needs_exit_stop(signal != 0));
        let Some(own) = own.filter(|_| self.is_free()) else { return false };
        if signal != 0 {
            let Some(mut deferred) = DeferredSignal::take(&*self.task, stopped, signal) else {
                return false;
            };
            deferred.is_repaired = true;
            self.deferred = Some(deferred);
        }
        self.inject(stopped, *own, None, without_effect(Sysno::getpid, &own), own.call_site());
        true
    }

    /// Sends a task whose call is still being served back into it. See [`super::waits`].
    pub fn keep_waiting(&mut self, stopped: impl StoppedTask, why: Stop) {
        let mut signal = 0;
        if let Stop::Signal(taken) = why {
            match DeferredSignal::take(&*self.task, &stopped, taken)
                .filter(|_| self.deferred.is_none())
            {
                Some(deferred) => self.deferred.insert(deferred).block_others(&stopped),
                None => signal = taken,
            }
        }
        // This stop may have taken the place of the one that brings the answer.
        if !matches!(why, Stop::Interrupt | Stop::Group(_)) {
            stopped.interrupt();
        }
        stopped.resume(Resume::Run(signal));
    }

    /// Ends such a wait: the task is now leaving `call`, made at `site`, with `result`.
    pub fn answer(&mut self, stopped: &impl StoppedTask, call: Syscall, site: u64, result: i64) {
        self.deferred.iter_mut().for_each(|deferred| deferred.end_wait(stopped));
        if let State::Injected(injected) = &mut self.state {
            injected.answer = Some(result);
        } else if let Some(own) = stopped.registers().ok().filter(|own| own.is_at(site)) {
            stopped.set_registers(&own.calling(call, site).returned(result));
        }
    }

    pub fn at_interrupt(&mut self, stopped: impl StoppedTask) {
        self.is_job_stopped = false;
        match self.state {
            State::Own => match self.task.refresh_site() {
                Some(site) => self.refresh(&stopped, site),
                None => _ = self.repair(&stopped, None),
            },
            _ => self.advance(&stopped),
        }
        self.resume(stopped, 0);
    }

    pub fn at_group_stop(&mut self, stopped: impl StoppedTask) {
        self.is_job_stopped = true;
        self.advance(&stopped);
        stopped.resume(Resume::Listen);
    }

    pub fn at_signal(&mut self, stopped: impl StoppedTask, mut signal: i32) {
        let mut is_repaired = false;
        if let Some(mut deferred) = self.deferred.take_if(|it| it.is_carried_by(signal)) {
            (signal, is_repaired) = (deferred.arrive(&stopped), deferred.is_repaired);
        }
        match self.take_state() {
            // A signal that cannot be blocked: it stops or kills, and runs no handler.
            State::Injected(injected) if injected.mask.is_some() => {
                self.state = State::Injected(injected);
            }
            State::Injected(injected) => {
                self.restore(&stopped, &injected.saved, None);
                // It may have been the repair for another signal that was ignored, as this may be.
                if self.repair(&stopped, Some(signal)) {
                    signal = 0;
                }
            }
            State::Parked(saved) => self.restore(&stopped, &saved, None),
            // The call restarts by itself, and asks again.
            State::Requested(_) => {}
            State::Own if is_repaired => self.restarting = None,
            State::Own => {
                if self.leave_shortcut(&stopped) || self.repair(&stopped, Some(signal)) {
                    signal = 0;
                }
            }
        }
        self.resume(stopped, signal);
    }

    /// Returns whether the signal is a fault of the shortcut's, for which the real call has an errno.
    fn leave_shortcut(&self, stopped: &impl StoppedTask) -> bool {
        let inside = stopped.registers().ok().and_then(|now| self.hooks.roll_back(&self.task, now));
        inside.is_some_and(|rollback| {
            stopped.set_registers(&rollback.registers);
            rollback.vectors.inspect(|vectors| stopped.set_vectors(vectors));
            rollback.hides_fault && stopped.is_fault()
        })
    }

    pub fn at_syscall(&mut self, stopped: impl StoppedTask) {
        match self.take_state() {
            State::Injected(mut injected) if !injected.is_entered => {
                injected.is_entered = true;
                self.state = State::Injected(injected);
            }
            State::Injected(injected) => self.finish(&stopped, *injected),
            State::Own if self.enter(&stopped) => {}
            // This stop took the place of the interrupt that an injection or a repair starts at.
            waiting => {
                self.state = waiting;
                stopped.interrupt();
            }
        }
        self.resume(stopped, 0);
    }

    /// Returns whether the task is entering a call of its own that needs no interrupt.
    fn enter(&mut self, stopped: &impl StoppedTask) -> bool {
        let Ok(own) = stopped.registers() else { return false };
        match own.entered_syscall().map(|call| self.hooks.entering(&self.task, call)) {
            None | Some(Entry::RunWithoutSleeping) => false,
            Some(Entry::Run) => true,
            Some(Entry::Fail(errno)) => {
                // A call that is skipped would still reach the filter, so a harmless one runs.
                let call = without_effect(Sysno::getpid, &own)
                    .then(move |_, _| Outcome::Return(Err(errno)));
                stopped.set_registers(&own.entering_instead(call.syscall.number));
                self.task.set_injected(true);
                let mut injected = Injected::new(own, None, call, own.call_site());
                injected.is_entered = true;
                self.state = State::Injected(injected);
                true
            }
        }
    }

    /// An exec has replaced the registers, so only the signal mask is put back.
    pub fn at_exec(&mut self, stopped: &impl StoppedTask) {
        if let State::Injected(injected) = self.take_state() {
            injected.mask.into_iter().for_each(|mask| stopped.set_blocked_signals(mask));
        }
        self.task.set_injected(false);
    }

    /// Starts a requested injection, or ends parking or an injected call that has its answer.
    fn advance(&mut self, stopped: &impl StoppedTask) {
        match self.take_state() {
            State::Requested(injection) => {
                let Ok(own) = stopped.registers() else { return };
                match injection {
                    Injection::Park { .. } => {
                        let code = own.syscall().map_or(ERESTARTSYS, Syscall::restart_code);
                        self.park(stopped, own.with_result(-code));
                    }
                    Injection::Call(call) => {
                        let saved = own.with_result(-ERESTARTNOINTR);
                        self.inject(stopped, saved, None, call, own.call_site());
                    }
                }
            }
            State::Parked(saved) => self.restore(stopped, &saved, None),
            State::Injected(injected) if injected.answer.is_some() => {
                self.finish(stopped, *injected)
            }
            other => self.state = other,
        }
    }

    /// A wake-up after the check is queued for this thread, and so finds the task parked.
    fn park(&mut self, stopped: &impl StoppedTask, saved: Registers) {
        if self.task.is_woken() {
            return self.set_own(stopped, &saved);
        }
        self.task.set_injected(true);
        stopped.set_registers(&saved.calling(Syscall::new(Sysno::ppoll, []), saved.call_site()));
        self.state = State::Parked(Box::new(saved));
    }

    fn inject(
        &mut self,
        stopped: &impl StoppedTask,
        saved: Registers,
        mut mask: Option<u64>,
        call: InjectedCall<T>,
        site: u64,
    ) {
        let saved = call.partial_result.map_or(saved, |result| saved.with_result(result));
        if call.masks_signals && mask.is_none() {
            mask = stopped.blocked_signals().ok();
            stopped.set_blocked_signals(u64::MAX);
        } else if let Some(own) = mask.take_if(|_| !call.masks_signals) {
            stopped.set_blocked_signals(own);
        }
        stopped.set_registers(&saved.calling(call.syscall, site));
        self.task.set_injected(true);
        self.state = State::Injected(Injected::new(saved, mask, call, site));
    }

    fn finish(&mut self, stopped: &impl StoppedTask, injected: Injected<T>) {
        let Injected { saved, mask, call, site, is_interrupted, answer, .. } = injected;
        let Some(result) = answer.or_else(|| Some(stopped.registers().ok()?.result())) else {
            return;
        };
        let has_other_argument =
            saved.syscall().is_some_and(|own| own.args[0] != call.syscall.args[0]);
        let mut interrupted = None;
        let registers = if !asks_for_restart(result) {
            match (call.then)(&self.task, decode(result)) {
                Outcome::Return(result) => saved.with_result(encode(result)),
                Outcome::Again if has_other_argument && !asks_for_restart(saved.result()) => {
                    let last = without_effect(Sysno::getpid, &saved);
                    return self.inject(stopped, saved, mask, last, site);
                }
                Outcome::Again => saved,
                Outcome::Inject(next) => return self.inject(stopped, saved, mask, next, site),
            }
        } else if call.masks_signals {
            // Only a stop or the tracer can have interrupted it.
            return self.inject(stopped, saved, mask, call, site);
        } else if asks_for_restart(saved.result()) {
            interrupted = saved.syscall();
            saved.with_result(result)
        } else {
            saved
        };
        self.restore(stopped, &registers, mask);
        self.restarting.take_if(|_| answer.is_none() && !has_other_argument);
        interrupted.inspect(|own| self.task.note_may_sleep(own.number));
        // The kernel restarts calls only where it looks for signals, and a stop sends it there.
        // That stop is also where a call that the tracer cut short is repaired.
        if asks_for_restart(registers.result()) || is_interrupted || site != saved.call_site() {
            stopped.interrupt();
        }
    }

    fn set_own(&mut self, stopped: &impl StoppedTask, registers: &Registers) {
        stopped.set_registers(registers);
        self.restarting = registers.needs_exit_stop(true).then(|| Box::new(*registers));
    }

    fn restore(&mut self, stopped: &impl StoppedTask, registers: &Registers, mask: Option<u64>) {
        self.set_own(stopped, registers);
        mask.into_iter().for_each(|mask| stopped.set_blocked_signals(mask));
        self.task.set_injected(false);
    }

    /// Has the task, wherever it is, make a served call that changes nothing, and then any calls
    /// that the worker has left for it.
    fn refresh(&mut self, stopped: &impl StoppedTask, site: u64) {
        let Ok(saved) = stopped.registers() else { return };
        let harmless = without_effect(REFRESH_CALL, &saved)
            .then(|task: &T, _| task.take_refresh_call().map_or(Outcome::Again, Outcome::Inject));
        self.inject(stopped, saved, None, harmless, site);
    }

    /// Undoes what being traced did to the task's call. Returns whether that takes an injection.
    fn repair(&mut self, stopped: &impl StoppedTask, signal: Option<i32>) -> bool {
        let Some(own) = stopped.registers().ok().filter(|own| !self.frames.has_returned_to(own))
        else {
            return false;
        };
        let repair = |call| self.hooks.repair(&self.task, call, own.result(), signal);
        match own.syscall().and_then(repair) {
            None => {}
            Some(Repair::Result(result)) => self.set_own(stopped, &own.with_result(result)),
            Some(Repair::Finish(rest)) => self.inject(stopped, own, None, rest, own.call_site()),
        }
        !self.is_free()
    }
}

/// A call that ignores its arguments. It gets the first of the task's own call, since on arm64 a
/// restart and a repair find only the last call's.
fn without_effect<T>(name: Sysno, own: &Registers) -> InjectedCall<T> {
    let first = own.syscall().map_or(0, |call| call.args[0]);
    InjectedCall::new(name, [first]).then(|_, _| Outcome::Again)
}
