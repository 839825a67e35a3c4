//! A signal that the tracer has taken from a task at its stop, to deliver it at a later one.
//!
//! Sending it again would change its sender and its place in the queue, and SIGCONT would discard a
//! later SIGSTOP. So another signal brings the task to a stop, and is exchanged for it there.

use super::hooks::Thread;
use super::stop::StoppedTask;
use crate::host::SignalInfo;

/// Linux itself never sends it.
const CARRIER: i32 = libc::SIGSTKFLT;

pub struct DeferredSignal {
    signal: i32,
    info: SignalInfo,
    /// The task's own mask, while others are kept from overtaking this signal.
    mask: Option<u64>,
    is_sent: bool,
    /// The task's registers are already as the handler is to find them.
    pub is_repaired: bool,
}

impl DeferredSignal {
    /// `None` for a signal that only stops the task. It runs no handler, and SIGCONT must cancel it.
    pub fn take(task: &impl Thread, stopped: &impl StoppedTask, signal: i32) -> Option<Box<Self>> {
        let may_stop = [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU].contains(&signal);
        if signal == libc::SIGSTOP || may_stop && !task.catches(signal) {
            return None;
        }
        let info = stopped.signal_info().ok()?;
        Some(Box::new(Self { signal, info, mask: None, is_sent: false, is_repaired: false }))
    }

    pub fn block_others(&mut self, stopped: &impl StoppedTask) {
        self.mask = stopped.blocked_signals().ok();
        stopped.set_blocked_signals(!(u64::from(self.is_sent) << (CARRIER - 1)));
    }

    /// The call that the signal waited for has its answer. Once sent, it waits for no call.
    pub fn end_wait(&mut self, stopped: &impl StoppedTask) {
        if !self.is_sent {
            self.unblock_others(stopped);
        }
    }

    fn unblock_others(&mut self, stopped: &impl StoppedTask) {
        self.mask.take().inspect(|&own| stopped.set_blocked_signals(own));
    }

    /// Has the task stop for it before it runs on.
    pub fn send(&mut self, task: &impl Thread, stopped: &impl StoppedTask) {
        if !std::mem::replace(&mut self.is_sent, true) {
            self.block_others(stopped);
            task.send_signal(CARRIER);
        }
    }

    pub fn is_carried_by(&self, signal: i32) -> bool {
        self.is_sent && signal == CARRIER
    }

    /// At the carrier's stop, makes that this signal's. Returns its number.
    pub fn arrive(&mut self, stopped: &impl StoppedTask) -> i32 {
        self.unblock_others(stopped);
        stopped.set_signal_info(&self.info);
        self.signal
    }
}
