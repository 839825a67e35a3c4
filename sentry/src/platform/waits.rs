//! Keeps a task in its call while that is served, on kernels whose wait any signal can end.
//!
//! Before Linux 5.19, a signal or the tracer's interrupt takes the call back at any time. But the
//! task then stops before it runs code of its own, and the tracer sends it straight back into the
//! call. So the worker only sees the notification get a new id.
//!
//! The kernel does not say whether an answer was taken or lost to a signal, and the next stop cannot
//! tell a lost answer from the same call made again. So an answer that must not be lost never goes
//! through the listener: the tracer interrupts the task, and writes it into the registers.

use std::time::Duration;

use nix::Result;
use nix::errno::Errno;
use nix::unistd::Pid;
use parking_lot::{Condvar, Mutex};
use rustc_hash::FxHashMap;

use crate::abi::{ERESTARTNOINTR, Syscall};

/// How long a worker waits for the call to come back. It does at once, unless no other worker can be
/// had to receive it. The time is counted in steps, so that it stands still while the sentry does.
const RENEWAL_STEP: Duration = Duration::from_millis(100);
const RENEWAL_STEPS: u32 = 100;

/// A notification, as it first arrived.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub id: u64,
    pub tid: Pid,
    pub syscall: Syscall,
    pub site: u64,
}

struct Wait {
    first: Arrival,
    current_id: u64,
    /// The task has stopped meanwhile, and must do so again before it runs on.
    has_stopped: bool,
    answer: Option<i64>,
}

/// What a stop means for the task's call.
pub enum AtStop {
    /// No call of its is being served.
    Free,
    StillServed,
    Answered(Arrival, i64),
}

#[derive(Default)]
pub struct Waits {
    tasks: Mutex<FxHashMap<Pid, Wait>>,
    changed: Condvar,
}

impl Waits {
    /// Returns whether this is a new call, whose task now stays in it until it is answered.
    pub fn begin(&self, call: Arrival, is_waiting: impl FnOnce() -> bool) -> bool {
        let mut tasks = self.tasks.lock();
        // Asked under the lock, so that the tracer cannot have let the task go in between.
        if !is_waiting() {
            return false;
        }
        let is_same = |wait: &&mut Wait| wait.first.syscall == call.syscall;
        if let Some(wait) = tasks.get_mut(&call.tid).filter(is_same) {
            wait.current_id = call.id;
            self.changed.notify_all();
            return false;
        }
        let wait = Wait { first: call, current_id: call.id, has_stopped: false, answer: None };
        tasks.insert(call.tid, wait);
        true
    }

    /// Makes a `request` with the call's current id, and again whenever the call is taken back first.
    pub fn request<T>(
        &self,
        call: &Arrival,
        before_waiting: &dyn Fn(),
        request: impl Fn(u64) -> Result<T>,
    ) -> Result<T> {
        let mut ended_id = None;
        loop {
            let id = self.await_other_id(call, ended_id)?;
            match request(id) {
                Err(Errno::ENOENT | Errno::ESRCH) => ended_id = Some(id),
                result => return result,
            }
            before_waiting();
        }
    }

    fn await_other_id(&self, call: &Arrival, ended_id: Option<u64>) -> Result<u64> {
        let (mut tasks, mut steps) = (self.tasks.lock(), 0);
        while steps < RENEWAL_STEPS {
            let id = find(&mut tasks, call).ok_or(Errno::ENOENT)?.current_id;
            if Some(id) != ended_id {
                return Ok(id);
            }
            steps += u32::from(self.changed.wait_for(&mut tasks, RENEWAL_STEP).timed_out());
        }
        Err(Errno::ENFILE)
    }

    /// Leaves `value` for the task's next stop.
    pub fn answer_at_stop(&self, call: &Arrival, value: i64) {
        if let Some(wait) = find(&mut self.tasks.lock(), call) {
            wait.answer = Some(value);
        }
    }

    /// Ends the call by `send`, unless the task must stop again. It then gets `value` at that stop, or
    /// with none makes the call anew, and this returns false.
    pub fn try_send(&self, call: &Arrival, value: Option<i64>, send: impl FnOnce(u64)) -> bool {
        let mut tasks = self.tasks.lock();
        let Some(wait) = find(&mut tasks, call) else { return true };
        if wait.has_stopped {
            wait.answer = Some(value.unwrap_or(-ERESTARTNOINTR));
            return false;
        }
        send(wait.current_id);
        tasks.remove(&call.tid);
        true
    }

    pub fn has_stopped(&self, call: &Arrival) -> bool {
        find(&mut self.tasks.lock(), call).is_some_and(|wait| wait.has_stopped)
    }

    /// The task has stopped. `may_answer` says that it can be given its answer at this stop.
    pub fn at_stop(&self, tid: Pid, may_answer: bool) -> AtStop {
        let mut tasks = self.tasks.lock();
        let Some(wait) = tasks.get_mut(&tid) else { return AtStop::Free };
        wait.has_stopped = true;
        let Some(value) = wait.answer.filter(|_| may_answer) else { return AtStop::StillServed };
        let call = wait.first;
        tasks.remove(&tid);
        AtStop::Answered(call, value)
    }

    /// The task is gone.
    pub fn forget(&self, tid: Pid) {
        self.tasks.lock().remove(&tid).inspect(|_| _ = self.changed.notify_all());
    }
}

fn find<'a>(tasks: &'a mut FxHashMap<Pid, Wait>, call: &Arrival) -> Option<&'a mut Wait> {
    tasks.get_mut(&call.tid).filter(|wait| wait.first.id == call.id)
}

#[cfg(test)]
mod tests {
    use syscalls::Sysno;

    use super::*;

    const TID: Pid = Pid::from_raw(7);

    fn arrival(id: u64) -> Arrival {
        Arrival { id, tid: TID, syscall: Syscall::new(Sysno::mkdirat, []), site: 0x1000 }
    }

    fn serving() -> Waits {
        let waits = Waits::default();
        assert!(waits.begin(arrival(1), || true));
        waits
    }

    #[test]
    fn a_call_that_was_taken_back_first_is_not_served() {
        let waits = Waits::default();
        assert!(!waits.begin(arrival(1), || false));
        assert!(matches!(waits.at_stop(TID, true), AtStop::Free));
    }

    #[test]
    fn a_call_that_comes_back_is_served_once_and_under_its_new_id() {
        let waits = serving();
        let come_back = || assert!(!waits.begin(arrival(2), || true));
        let add = |id| if id == 1 { Err(Errno::ESRCH) } else { Ok(id) };
        assert_eq!(waits.request(&arrival(1), &come_back, add), Ok(2));
        assert!(waits.try_send(&arrival(1), Some(0), |id| assert_eq!(id, 2)));
        assert!(waits.begin(arrival(3), || true));
    }

    #[test]
    fn a_task_that_has_stopped_is_answered_at_a_stop() {
        for (value, expected) in [(Some(5), 5), (None, -ERESTARTNOINTR)] {
            let waits = serving();
            assert!(matches!(waits.at_stop(TID, true), AtStop::StillServed));
            assert!(!waits.try_send(&arrival(1), value, |_| unreachable!()));
            assert!(matches!(waits.at_stop(TID, false), AtStop::StillServed));
            assert!(matches!(waits.at_stop(TID, true), AtStop::Answered(_, it) if it == expected));
            assert!(matches!(waits.at_stop(TID, true), AtStop::Free));
        }
    }

    #[test]
    fn a_dead_tasks_answer_does_not_reach_the_next_with_its_id() {
        let waits = serving();
        let gone =
            waits.request(&arrival(1), &|| waits.forget(TID), |_| Err::<(), _>(Errno::ENOENT));
        assert_eq!(gone, Err(Errno::ENOENT));
        assert!(waits.begin(arrival(2), || true));
        waits.answer_at_stop(&arrival(1), 5);
        assert!(matches!(waits.at_stop(TID, true), AtStop::StillServed));
    }
}
