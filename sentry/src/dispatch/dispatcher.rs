//! The receive loop. The worker that takes a call from the listener runs its handler and answers.

use std::os::fd::AsFd;
use std::sync::Arc;

use nix::Result;
use nix::errno::Errno;

use super::abort::Abort;
use super::placement::Placement;
use super::pool::Pool;
use super::strace;
use super::watchdog::Watchdog;
use crate::abi::{ERESTARTNOINTR, encode};
use crate::fd::copy_up;
use crate::host::Wakeup;
use crate::platform::{Notification, REFRESH_CALL, Thread};
use crate::protocol::{Event, Refused, Runner, Strace};
use crate::syscalls::{Call, Services};
use crate::table::{self, Action, Row};
use crate::task::{PendingCall, Platform, Reply, Task, Worker};

pub struct Dispatcher {
    pub platform: &'static Platform,
    pub services: &'static Services,
    pub placement: &'static Placement,
    pub housekeeping: &'static Wakeup,
    pub runner: &'static Runner,
    pub abort: Abort,
    pub strace: Strace,
    pub pool: Pool,
    pub watchdog: Watchdog,
}

impl Dispatcher {
    /// A worker's life.
    pub fn run_worker(&'static self) {
        let (listener, state) = (&self.platform.listener, self.watchdog.add_worker());
        let failed =
            |errno| self.abort.because(format!("cannot receive the guest's calls: {errno}"));
        while let Some(notification) = listener.receive().unwrap_or_else(failed) {
            self.watchdog.begin_call(&state);
            self.placement.before_call(notification.tid, notification.syscall);
            match self.services.tasks.get(notification.tid) {
                Some(task) => {
                    let worker = Worker {
                        before_slow_work: &|| state.replace_with(|| self.add_worker()),
                        prepare_for: &|step| self.placement.prepare(&task, step),
                    };
                    let serving = self.services.serving.read();
                    self.serve(&task, notification, worker);
                    drop(serving);
                    let is_alive = |tid| self.services.tasks.get(tid).is_some();
                    self.placement.after_call(
                        task.tid,
                        is_alive,
                        || self.add_worker(),
                        || self.pool.shrink(),
                    );
                }
                // The tracer lists a task before it first runs, so this one has just died.
                None => self.platform.answer(notification, encode(Err(Errno::ESRCH))),
            }
            self.housekeeping.note_activity();
            if state.end_call() {
                self.pool.shrink();
            }
            self.pool.idle_if_surplus();
        }
    }

    /// The watchdog's life.
    pub fn run_watchdog(&'static self) {
        self.watchdog.run(|| self.add_worker());
    }

    fn add_worker(&'static self) -> bool {
        // A new thread would inherit the pinning.
        self.placement.unpin();
        self.pool.grow(move || self.run_worker())
    }

    fn serve(&self, task: &Arc<Task>, notification: Notification, worker: Worker) {
        let platform @ Platform { listener, tracer } = self.platform;
        let row = table::row(notification.syscall.number);
        let pending = PendingCall::new(self.platform, task, &notification, worker);
        let call = Call { pending, services: self.services };
        if task.begin_call(notification.syscall) {
            if !task.is_injected() {
                // Its own call comes again once its descriptors are replaced.
                tracer.interrupt(vec![task.tid]);
                return platform.answer(notification, -ERESTARTNOINTR);
            } else if notification.syscall.is(REFRESH_CALL) {
                copy_up::refresh(call.files(), &call);
            }
        }
        let is_repeatable = row.is_none_or(|row| row.repeatable);
        if !is_repeatable {
            listener.secure_answer(&notification, self.services.stub.as_fd());
        }
        let line = (self.strace != Strace::Off).then(|| strace::Line::begin(&call, row));
        let run =
            || row.map_or_else(|| refuse(&call, Errno::ENOSYS), |row| self.run_row(&call, row));
        let reply = match run() {
            Err(Errno::ENOSPC) if self.services.limiter.has_room_again() => run(),
            reply => reply,
        };
        if let Some(line) = line {
            self.runner.report(&Event::Trace(line.finish(&reply)));
        }
        let is_missing = matches!(reply, Err(Errno::ENOENT));
        self.services.patcher.note_trip(task, notification.syscall, notification.site, is_missing);

        let answer = match is_repeatable || is_missing {
            true => Platform::answer_repeatable,
            false => Platform::answer,
        };
        match reply {
            Err(errno) => answer(platform, notification, encode(Err(errno))),
            Ok(Reply::Value(value)) => answer(platform, notification, value),
            Ok(Reply::Continue) => {
                if row.is_some_and(|row| row.blocks) {
                    task.note_may_sleep(notification.syscall.number);
                }
                platform.let_run(notification);
            }
            Ok(Reply::ContinueOn(target)) => match target.keep_id_for(task) {
                Some(_id_kept) => platform.let_run(notification),
                // It ended just now, and the handler knows what that means for this call.
                None => self.serve(task, notification, worker),
            },
            Ok(Reply::Park { until }) => tracer.park(task, notification, until),
            Ok(Reply::Inject(injected)) => tracer.inject(task, notification, injected),
            Ok(Reply::Later(keep)) => keep(task.clone(), notification),
        }
    }

    fn run_row(&self, call: &Call, row: &Row) -> Result<Reply> {
        // What the filter would have passed arrives only under `--strace=all`.
        if self.strace == Strace::All && row.passes(call.args()) {
            return Ok(Reply::Continue);
        }
        match &row.otherwise {
            Action::Refuse(errno) => refuse(call, *errno),
            Action::Check(handler) => (handler.run)(call),
            Action::Serve(handler) => match (handler.run)(call)? {
                Reply::Continue | Reply::ContinueOn(_) => {
                    self.abort.because(format!("the served call {} was continued", row.name()))
                }
                reply => Ok(reply),
            },
        }
    }
}

fn refuse(call: &Call, errno: Errno) -> Result<Reply> {
    call.audit().refused(call.task.process.pid.as_raw(), Refused::Syscall(call.syscall().number));
    Err(errno)
}
