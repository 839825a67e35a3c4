//! Brings what the tracer sees to the modules that keep state for a task.

use std::sync::{Arc, mpsc};

use nix::unistd::Pid;

use super::reporter::TracerEvent;
use super::{restarts, socket_errors};
use crate::abi::{Exit, Syscall};
use crate::arch::{Registers, Rollback};
use crate::exec::PendingExec;
use crate::fd::{copy_up, limit};
use crate::host::{SignalInfo, Wakeup, read_host_file};
use crate::platform::{CallHooks, Entry, Lifecycle, Repair, TracerHandle};
use crate::protocol::{Limit, Strace};
use crate::syscalls::Services;
use crate::syscalls::signals::with_guests_sender;
use crate::task::{Fields, Image, Role, Task, TaskStat};

pub struct TracerHooks {
    pub services: &'static Services,
    pub tracer: &'static TracerHandle<Task>,
    pub housekeeping: &'static Wakeup,
    pub strace: Strace,
    /// Only then do the guest's users differ from the real one.
    pub is_root: bool,
    pub reporter: mpsc::Sender<TracerEvent>,
}

impl TracerHooks {
    fn report(&self, event: TracerEvent) {
        _ = self.reporter.send(event);
    }
}

impl Lifecycle<Task> for TracerHooks {
    fn cloned(&self, parent: &Task, child: Option<(Pid, i32)>) -> Option<Arc<Task>> {
        let Services { tasks, commands, audit, answers, patcher, .. } = self.services;
        let child = child.map(|(tid, flags)| {
            let child = parent.child(tid, flags, commands.role_of_child(parent.process.role));
            copy_up::inherit(&parent.process, &child);
            limit::inherit(&parent.process, &child);
            answers.born(&child);
            if child.is_leader() {
                patcher.inherit(&parent.process, &child.process);
            }
            audit.born(&parent.process, &child);
            tasks.insert(child.clone());
            socket_errors::inherit(&parent.process, &child);
            commands.born(&child);
            child
        });
        parent.end_fork();
        child
    }

    /// A parent that was killed inside `fork` never reports, and init adopts its child.
    fn is_orphan(&self, tid: Pid) -> bool {
        let parent =
            TaskStat::read(tid).ok().and_then(|stat| self.services.tasks.get(stat.parent()));
        parent.is_some_and(|parent| parent.process.role == Role::Init)
            && !self.services.commands.is_forking()
            && leads_threads(tid)
    }

    fn unlist(&self, task: &Task) -> Vec<Arc<Task>> {
        self.services.tasks.remove(task);
        task.abandon_call();
        task.take_callers()
    }

    fn became_leader(&self, thread: &Task) -> Arc<Task> {
        let (tasks, leader) = (self.services.tasks, thread.as_leader());
        if let Some(pending) = PendingExec::take_from(thread) {
            pending.attach_to(&leader);
        }
        // The id stays in use, so the old leader is replaced without a moment's gap.
        let old_leader = tasks.get(leader.tid);
        tasks.insert(leader.clone());
        old_leader.inspect(|old| old.mark_dead());
        self.services.answers.born(&leader);
        self.services.commands.born(&leader);
        leader
    }

    fn executed(&self, task: &Task, call_site: u64, stack: u64) -> bool {
        // Another thread may have swapped the descriptor or the path after they were checked.
        let pending = PendingExec::take_from(task).filter(|_| self.services.stub.runs_in(task.tid));
        let Some(pending) = pending else {
            tracing::warn!(pid = %task.tid, "killed a process that executed something other than the stub");
            return false;
        };
        pending.started(task, call_site, stack);
        self.services.patcher.executed(&task.process);
        self.services.answers.admit(task);
        socket_errors::executed(task, self.tracer);
        true
    }

    fn job_stopped(&self, task: &Task, signal: i32) {
        if task.is_leader() && matches!(task.process.role, Role::Command(_)) {
            self.report(TracerEvent::Stopped(task.process.role, signal));
        }
    }

    fn ended(&self, task: &Task, exit: Exit) {
        drop(PendingExec::take_from(task));
        if task.is_leader() {
            self.services.audit.ended(&task.process, exit);
            // Before its parent can learn of its end, its program must be writable again.
            task.process.set_image(Arc::new(Image::default()));
            copy_up::forget(&task.process);
            self.services.ipc.semaphores.undo(task.process.pid);
        }
    }

    fn reaped(&self, task: &Task, exit: Exit) {
        if task.is_leader() {
            if task.process.role != Role::Descendant {
                self.report(TracerEvent::Ended(task.process.role, exit));
            }
            self.housekeeping.note_activity();
        }
    }
}

impl CallHooks<Task> for TracerHooks {
    fn repair(
        &self,
        task: &Task,
        call: Syscall,
        result: i64,
        signal: Option<i32>,
    ) -> Option<Repair<Task>> {
        (socket_errors::amend(task, self.services.network, call, result).map(Repair::Result))
            .or_else(|| restarts::repair(task, self.services, self.strace, call, result, signal))
    }

    fn is_watched(&self, task: &Task) -> bool {
        socket_errors::is_watched(task, self.services.network, self.tracer)
    }

    fn entering(&self, task: &Task, call: Syscall) -> Entry {
        socket_errors::enter(task, self.services.network, call)
    }

    fn roll_back(&self, task: &Task, registers: Registers) -> Option<Rollback> {
        self.services.stub.symbols.roll_back(task, registers)
    }

    fn delivering(&self, task: &Task, signal: i32) {
        if signal == libc::SIGXFSZ && self.services.limiter.bounds_files_of(task) {
            self.services.limiter.report(Limit::Disk);
        }
        restarts::forget_call_if_handled(task, signal);
    }

    fn signal_info(
        &self,
        task: &Task,
        real: &dyn Fn() -> Option<SignalInfo>,
    ) -> Option<SignalInfo> {
        with_guests_sender(self.services.tasks, task, self.is_root, real)
    }
}

fn leads_threads(tid: Pid) -> bool {
    let status = read_host_file(&format!("/proc/{tid}/status"));
    let group = status.ok().and_then(|status| Fields(status).number("Tgid", 10));
    group == u64::try_from(tid.as_raw()).ok()
}
