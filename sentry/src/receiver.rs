//! The threads that take calls from the listener. The one that receives a call answers it.
//!
//! Every call wakes all that wait in the listener, so there are as few as the load needs: one,
//! more while several tasks call at once, and a stand-in for each that is held up.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicUsize, Ordering::Relaxed};

use nix::Result;
use nix::errno::Errno;
use nix::unistd::Pid;
use parking_lot::{Condvar, Mutex};

use crate::call::{Call, Reply, encode};
use crate::host::Notification;
use crate::protocol::{Refused, Strace};
use crate::sandbox::Sandbox;
use crate::table::{self, Action, Row};
use crate::tasks::Task;
use crate::{audit, files, strace};

/// Past this many threads, slow work makes other calls wait.
const MAX_THREADS: usize = 128;
/// How many calls are watched before the number of receivers is reconsidered.
const WINDOW: u32 = 256;
/// How long processes count as running side by side after they last took turns.
const SPREAD_WINDOWS: u32 = 3;
const REMEMBERED_CALLERS: usize = 32;
/// Fewer also happen when nested shells return one after the other.
const RETURNS_OF_A_ROTATION: u32 = 4;

#[derive(Default)]
pub struct Receivers {
    /// Receivers beyond the first that the load calls for.
    extra: AtomicUsize,
    /// How many more than that are on duty.
    surplus: AtomicUsize,
    pool: Mutex<Pool>,
    summoned: Condvar,
    last_caller: AtomicI32,
    calls: AtomicU32,
    switches: AtomicU32,
    turns: Mutex<Turns>,
    /// For so many more windows, processes count as running side by side.
    spread_for: AtomicU32,
    is_retired: AtomicBool,
}

#[derive(Default)]
struct Pool {
    /// Threads beyond the first.
    spawned: usize,
    resting: usize,
}

impl Receivers {
    /// Whether calls come from one task at a time.
    pub fn is_alone(&self) -> bool {
        self.extra.load(Relaxed) == 0
    }

    /// Puts one more thread on duty.
    pub fn summon(&self, sandbox: &'static Sandbox) -> bool {
        // A new thread would inherit the pin.
        sandbox.tether.release();
        if self.take_surplus() {
            return true;
        }
        let mut pool = self.pool.lock();
        if pool.resting > 0 {
            pool.resting -= 1;
            return self.summoned.notify_one();
        }
        let thread = std::thread::Builder::new().name("receiver".into());
        let spawned = pool.spawned < MAX_THREADS && thread.spawn(move || run(sandbox)).is_ok();
        pool.spawned += usize::from(spawned);
        spawned
    }

    fn take_surplus(&self) -> bool {
        self.surplus.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1)).is_ok()
    }

    fn rest_if_surplus(&self) {
        if self.take_surplus() {
            let mut pool = self.pool.lock();
            pool.resting += 1;
            self.summoned.wait(&mut pool);
        }
    }

    /// Callers that keep taking turns want to run at once, and can be served at once.
    fn adapt(&self, sandbox: &'static Sandbox, caller: &Task) {
        if self.last_caller.swap(caller.tid.as_raw(), Relaxed) != caller.tid.as_raw() {
            self.switches.fetch_add(1, Relaxed);
            let process = caller.process.pid;
            if self.turns.try_lock().is_some_and(|mut turns| turns.is_rotation(process))
                && self.spread_for.swap(SPREAD_WINDOWS, Relaxed) == 0
            {
                self.choose_wake_up(sandbox);
                self.add_extra(sandbox, 1);
            }
        }
        if self.calls.fetch_add(1, Relaxed) % WINDOW != WINDOW - 1 {
            return;
        }
        if self.spread_for.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)) == Ok(1) {
            self.choose_wake_up(sandbox);
        }
        let switches = self.switches.swap(0, Relaxed);
        let fewest = usize::from(self.spread_for.load(Relaxed) > 0);
        let one_fewer = |count: usize| count.checked_sub(1).filter(|&fewer| fewer >= fewest);
        if switches > WINDOW / 2 {
            self.add_extra(sandbox, usize::MAX);
        } else if switches < WINDOW / 16
            && self.extra.fetch_update(Relaxed, Relaxed, one_fewer).is_ok()
        {
            self.surplus.fetch_add(1, Relaxed);
        }
    }

    fn add_extra(&self, sandbox: &'static Sandbox, most: usize) {
        if self.extra.load(Relaxed) < most.min(usable_cores() - 1) {
            self.extra.fetch_add(usize::from(self.summon(sandbox)), Relaxed);
        }
    }

    /// Synchronous wake-up would draw processes that run side by side onto one processor, and leave
    /// the others idle. Threads that take turns do little between calls, and are better off so.
    fn choose_wake_up(&self, sandbox: &Sandbox) {
        let _in_order = self.pool.lock();
        let is_wanted = sandbox.features.sync_wake_up && self.spread_for.load(Relaxed) == 0;
        _ = sandbox.listener.wake_synchronously(is_wanted);
    }

    /// Every guest is being killed.
    pub fn retire(&self) {
        self.is_retired.store(true, Relaxed);
    }
}

/// Who has called lately, to tell processes that run side by side from those that run in turn.
#[derive(Default)]
struct Turns {
    last: Option<Pid>,
    recent: VecDeque<Pid>,
    returns_in_a_row: u32,
}

impl Turns {
    /// A shell returns between its children, but they never do.
    fn is_rotation(&mut self, next: Pid) -> bool {
        if self.last.replace(next) == Some(next) {
            return false;
        } else if self.recent.contains(&next) {
            self.returns_in_a_row = self.returns_in_a_row.saturating_add(1);
        } else {
            self.returns_in_a_row = 0;
            self.recent.truncate(REMEMBERED_CALLERS - 1);
            self.recent.push_front(next);
        }
        self.returns_in_a_row >= RETURNS_OF_A_ROTATION
    }
}

fn usable_cores() -> usize {
    static CORES: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
    *CORES.get_or_init(|| std::thread::available_parallelism().map_or(1, usize::from))
}

pub fn run(sandbox: &'static Sandbox) {
    let (receivers, desk) = (&sandbox.receivers, sandbox.stand_ins.new_desk());
    loop {
        let notification = match sandbox.listener.receive() {
            Ok(notification) => notification,
            // With no guest left the call fails at once, and a loop would keep the tracer waiting.
            Err(Errno::ENOENT) if receivers.is_retired.load(Relaxed) => return,
            Err(Errno::ENOENT | Errno::EINTR) => continue,
            Err(errno) => sandbox.fail(format!("cannot receive the guest's calls: {errno}")),
        };
        let caller = notification.tid;
        sandbox.stand_ins.begin_call(&desk);
        sandbox.tether.before_call(caller, notification.syscall.number);
        match sandbox.tasks.get(caller) {
            Some(task) => {
                serve(sandbox, &task, notification, &|| desk.step_aside(sandbox));
                receivers.adapt(sandbox, &task);
            }
            // The tracer lists a task before it first runs, so this one has just died.
            None => sandbox.listener.answer(notification, encode(Err(Errno::ESRCH))),
        }
        sandbox.housekeeping.note_activity();
        if desk.end_call() {
            receivers.surplus.fetch_add(1, Relaxed);
        }
        receivers.rest_if_surplus();
    }
}

fn serve(
    sandbox: &'static Sandbox,
    task: &Arc<Task>,
    notification: Notification,
    aside: &dyn Fn(),
) {
    let row = table::row(notification.syscall.number);
    let call = Call::new(sandbox, task, &notification, aside);
    if task.begin_call(notification.syscall) {
        files::replace_descriptors(&call);
    }
    if !sandbox.features.reliable_answers && row.is_some_and(|row| !row.repeatable) {
        sandbox.listener.secure_answer(&notification, sandbox.stub.as_fd());
    }
    let line = (sandbox.strace != Strace::Off).then(|| strace::describe_call(&call, row));
    let reply = row.map_or_else(|| refuse(&call, Errno::ENOSYS), |row| dispatch(&call, row));
    if let Some(line) = line {
        strace::report(sandbox, line, &reply);
    }

    let listener = &sandbox.listener;
    match reply {
        Err(errno) => listener.answer(notification, encode(Err(errno))),
        Ok(Reply::Value(value)) => listener.answer(notification, value),
        Ok(Reply::Continue) => {
            if row.is_some_and(|row| row.blocks) {
                task.note_may_sleep(notification.syscall);
            }
            listener.let_run(notification);
        }
        Ok(Reply::ContinueOn(target)) => match target.keep_id_for(task) {
            Some(_id_kept) => listener.let_run(notification),
            // It ended just now, and the handler knows what that means for this call.
            None => serve(sandbox, task, notification, aside),
        },
        Ok(Reply::Park { until }) => sandbox.tracer.park(task, notification, until),
        Ok(Reply::Divert(diversion)) => sandbox.tracer.divert(task, notification, diversion),
        Ok(Reply::Later(keep)) => keep(sandbox, task.clone(), notification),
    }
}

fn refuse(call: &Call, errno: Errno) -> Result<Reply> {
    audit::refused(call.sandbox, call.task.process.pid.as_raw(), Refused::Syscall(call.number()));
    Err(errno)
}

fn dispatch(call: &Call, row: &Row) -> Result<Reply> {
    // What the filter would have passed arrives only under `--strace=all`.
    if call.sandbox.strace == Strace::All && row.passes(call.args()) {
        return Ok(Reply::Continue);
    }
    match &row.otherwise {
        Action::Refuse(errno) => refuse(call, *errno),
        Action::Check(handler) => (handler.run)(call),
        Action::Serve(handler) => match (handler.run)(call)? {
            Reply::Continue | Reply::ContinueOn(_) => {
                call.sandbox.fail(format!("the served call {} was continued", row.name()))
            }
            reply => Ok(reply),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rotates(callers: &[i32]) -> bool {
        let mut turns = Turns::default();
        callers.iter().any(|&pid| turns.is_rotation(Pid::from_raw(pid)))
    }

    #[test]
    fn only_processes_that_run_side_by_side_rotate() {
        assert!(rotates(&[1, 2, 1, 2, 1, 2]) && rotates(&[1, 2, 3, 1, 2, 3, 1]));
        assert!(!rotates(&[1, 2, 1, 3, 1, 4, 1, 5, 1]) && !rotates(&[1; 9]));
    }
}
