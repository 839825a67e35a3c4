//! Runs another call in a task's own thread, and afterwards puts its registers back.
//!
//! A detour starts at a stop on the way out of the task's own call. No signal handler ever sees
//! its registers: either signals are held back, or the first one ends it.

use std::sync::Arc;
use std::time::Instant;

use nix::errno::Errno;
use syscalls::Sysno;

use super::registers::{self, ERESTARTNOINTR, ERESTARTSYS, SyscallRegisters};
use super::restarts::{self, Repair};
use crate::call::{Diversion, Outcome, encode};
use crate::files::directory_reads;
use crate::host::Syscall;
use crate::host::ptrace::{self, Registers, Stopped};
use crate::sandbox::Sandbox;
use crate::tasks::Task;

pub enum Detour {
    Park { until: Option<Instant> },
    Divert(Diversion),
}

/// The tracer's own state for one task.
pub struct Tracee {
    pub task: Arc<Task>,
    pub alarm: Option<Instant>,
    pub job_stopped: bool,
    state: State,
}

#[derive(Default)]
enum State {
    #[default]
    Own,
    Requested(Detour),
    /// Asleep in an endless `ppoll`, until its next stop of any kind.
    Parked(Box<Registers>),
    Diverted(Box<Diverted>),
}

struct Diverted {
    saved: Registers,
    /// The task's own signal mask, while all are held back.
    mask: Option<u64>,
    diversion: Diversion,
    site: u64,
    entered: bool,
}

impl Tracee {
    pub fn new(task: Arc<Task>) -> Self {
        Self { task, alarm: None, job_stopped: false, state: State::Own }
    }

    pub fn on_detour(&self) -> bool {
        !matches!(self.state, State::Own)
    }

    pub fn request(&mut self, detour: Detour) {
        self.state = State::Requested(detour);
    }

    pub fn wake(&self) {
        if matches!(self.state, State::Parked(_)) {
            ptrace::interrupt(self.task.tid);
        }
    }

    pub fn resume(&self, stopped: Stopped, signal: i32) {
        // Every stop clears a pending interrupt, and a stale task needs one.
        if !matches!(self.state, State::Diverted(_)) && self.refresh_site().is_some() {
            ptrace::interrupt(self.task.tid);
        }
        match self.state {
            State::Diverted(_) => stopped.run_to_syscall(signal),
            State::Own if self.task.flow().watch_budget > 0 => stopped.run_to_syscall(signal),
            _ => stopped.run(signal),
        }
    }

    /// Where a task with stale descriptors can make a call, and so have them replaced.
    fn refresh_site(&self) -> Option<u64> {
        let stale = self.task.flow().stale;
        stale.then(|| self.task.process.image().call_site).flatten()
    }

    pub fn at_interrupt(&mut self, stopped: Stopped, sandbox: &Sandbox) {
        self.job_stopped = false;
        match self.state {
            State::Own => match self.refresh_site() {
                Some(site) => self.refresh(&stopped, site),
                None => _ = self.repair(&stopped, None, sandbox),
            },
            _ => self.advance(&stopped),
        }
        self.resume(stopped, 0);
    }

    pub fn at_group_stop(&mut self, stopped: Stopped) {
        self.job_stopped = true;
        self.advance(&stopped);
        stopped.listen();
    }

    pub fn at_signal(&mut self, stopped: Stopped, mut signal: i32, sandbox: &Sandbox) {
        match std::mem::take(&mut self.state) {
            // A signal that cannot be held back: it stops or kills, and runs no handler.
            State::Diverted(diverted) if diverted.mask.is_some() => {
                self.state = State::Diverted(diverted);
            }
            State::Diverted(diverted) => {
                self.restore(&stopped, &diverted.saved, None);
                // It may have been the repair for another signal that was ignored, as this may be.
                if self.repair(&stopped, Some(signal), sandbox) {
                    signal = 0;
                }
            }
            State::Parked(saved) => self.restore(&stopped, &saved, None),
            // The call restarts by itself, and asks again.
            State::Requested(_) => {}
            State::Own if self.repair(&stopped, Some(signal), sandbox) => signal = 0,
            State::Own => {}
        }
        restarts::forget_call_if_handled(&self.task, signal);
        self.resume(stopped, signal);
    }

    pub fn at_syscall(&mut self, stopped: Stopped, sandbox: &Sandbox) {
        match std::mem::take(&mut self.state) {
            State::Diverted(mut diverted) if !diverted.entered => {
                diverted.entered = true;
                self.state = State::Diverted(diverted);
            }
            State::Diverted(diverted) => self.finish(&stopped, *diverted),
            State::Own => self.at_watched_call(&stopped, sandbox),
            // This stop took the place of the interrupt that a detour starts at.
            waiting => {
                self.state = waiting;
                ptrace::interrupt(self.task.tid);
            }
        }
        self.resume(stopped, 0);
    }

    fn at_watched_call(&self, stopped: &Stopped, sandbox: &Sandbox) {
        let Ok(own) = stopped.registers() else { return };
        let corrected = |call| directory_reads::corrected(sandbox, &self.task, call, own.result());
        match own.syscall().and_then(corrected) {
            Some(result) => stopped.set_registers(&own.with_result(result)),
            // This stop may have taken the place of the interrupt at which the call is repaired.
            None if own.result() == encode(Err(Errno::EINTR)) => ptrace::interrupt(self.task.tid),
            None => {}
        }
    }

    /// An exec has replaced the registers, so only the signal mask is put back.
    pub fn end_detour_at_exec(&mut self, stopped: &Stopped) {
        if let State::Diverted(diverted) = std::mem::take(&mut self.state) {
            diverted.mask.into_iter().for_each(|mask| stopped.set_blocked_signals(mask));
        }
        self.task.flow().diverted = false;
    }

    /// Starts a requested detour, or ends parking.
    fn advance(&mut self, stopped: &Stopped) {
        match std::mem::take(&mut self.state) {
            State::Requested(detour) => {
                let Ok(own) = stopped.registers() else { return };
                match detour {
                    Detour::Park { .. } => self.park(stopped, own.with_result(-ERESTARTSYS)),
                    Detour::Divert(diversion) => {
                        let saved = own.with_result(-ERESTARTNOINTR);
                        self.divert(stopped, saved, None, diversion, own.call_site());
                    }
                }
            }
            State::Parked(saved) => self.restore(stopped, &saved, None),
            other => self.state = other,
        }
    }

    fn park(&mut self, stopped: &Stopped, saved: Registers) {
        let mut flow = self.task.flow();
        if flow.woken {
            return stopped.set_registers(&saved);
        }
        flow.diverted = true;
        stopped.set_registers(&saved.calling(Syscall::new(Sysno::ppoll, []), saved.call_site()));
        self.state = State::Parked(Box::new(saved));
    }

    fn divert(
        &mut self,
        stopped: &Stopped,
        saved: Registers,
        mut mask: Option<u64>,
        diversion: Diversion,
        site: u64,
    ) {
        let saved = diversion.so_far.map_or(saved, |result| saved.with_result(result));
        if diversion.shielded && mask.is_none() {
            mask = stopped.blocked_signals().ok();
            stopped.set_blocked_signals(u64::MAX);
        } else if let Some(own) = mask.take_if(|_| !diversion.shielded) {
            stopped.set_blocked_signals(own);
        }
        stopped.set_registers(&saved.calling(diversion.syscall, site));
        self.task.flow().diverted = true;
        let diverted = Diverted { saved, mask, diversion, site, entered: false };
        self.state = State::Diverted(Box::new(diverted));
    }

    fn finish(&mut self, stopped: &Stopped, diverted: Diverted) {
        let Diverted { saved, mask, diversion, site, .. } = diverted;
        let Ok(result) = stopped.registers().map(|now| now.result()) else { return };
        let own = saved.syscall();
        let registers = if !registers::asks_for_restart(result) {
            match (diversion.then)(&self.task, registers::decode(result)) {
                Outcome::Return(result) => saved.with_result(encode(result)),
                Outcome::Again => saved,
                Outcome::Divert(next) => return self.divert(stopped, saved, mask, next, site),
            }
        } else if diversion.shielded {
            // Only a stop or the tracer can have interrupted it.
            return self.divert(stopped, saved, mask, diversion, site);
        } else if registers::asks_for_restart(saved.result()) {
            self.task.flow().interruptible = own.map(|call| call.number);
            saved.with_result(result)
        } else {
            saved
        };
        self.restore(stopped, &registers, mask);
        // The kernel restarts calls only where it looks for signals, and a stop sends it there.
        // That stop is also where a call that the tracer cut short is repaired.
        let result = registers.result();
        if registers::asks_for_restart(result) || site != saved.call_site() {
            ptrace::interrupt(self.task.tid);
        }
    }

    fn restore(&self, stopped: &Stopped, registers: &Registers, mask: Option<u64>) {
        stopped.set_registers(registers);
        mask.into_iter().for_each(|mask| stopped.set_blocked_signals(mask));
        self.task.flow().diverted = false;
    }

    /// Has the task, wherever it is, make a served call that changes nothing.
    fn refresh(&mut self, stopped: &Stopped, site: u64) {
        let Ok(saved) = stopped.registers() else { return };
        let harmless = Diversion::new(Sysno::getuid, []).then(|task, _| {
            task.flow().stale = false;
            Outcome::Again
        });
        self.divert(stopped, saved, None, harmless, site);
    }

    /// Undoes what being traced did to the task's call. Returns whether that takes a diversion.
    fn repair(&mut self, stopped: &Stopped, signal: Option<i32>, sandbox: &Sandbox) -> bool {
        let Ok(own) = stopped.registers() else { return false };
        match restarts::diagnose(&self.task, &own, signal, sandbox) {
            None => {}
            Some(Repair::Result(result)) => stopped.set_registers(&own.with_result(result)),
            Some(Repair::Finish(rest)) => self.divert(stopped, own, None, rest, own.call_site()),
        }
        self.on_detour()
    }
}
