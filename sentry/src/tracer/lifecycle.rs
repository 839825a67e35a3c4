//! Tasks being born, executing and ending.

use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::unistd::Pid;
use syscalls::Sysno;

use super::Tracer;
use super::detour::Tracee;
use super::registers::SyscallRegisters;
use crate::abi::numbers::low_i32;
use crate::audit;
use crate::exec::Image;
use crate::host::ptrace::{self, Report, Stop, Stopped};
use crate::host::send_signal;
use crate::protocol::Exit;
use crate::tasks::{Role, Task, TaskStat};

/// How often a task that no parent has reported is looked at.
const UNCLAIMED_PATIENCE: Duration = Duration::from_millis(100);

/// A new task at its first stop. It runs once its parent's event says what it inherits.
pub struct Unclaimed(Stopped, Stop);

impl Tracer {
    pub(super) fn hold_unclaimed(&mut self, tid: Pid, stopped: Stopped, why: Stop) {
        stopped.acknowledge();
        self.unclaimed.insert(tid, Unclaimed(stopped, why));
        self.alarms.insert((Instant::now() + UNCLAIMED_PATIENCE, tid));
    }

    /// A parent that was killed inside `fork` never reports. Its child, adopted by init, goes too.
    pub(super) fn check_unclaimed(&mut self, tid: Pid) {
        if !self.unclaimed.contains_key(&tid) {
            return;
        }
        let parent =
            TaskStat::read(tid).ok().and_then(|stat| self.sandbox.tasks.get(stat.parent()));

        let awaited = self.sandbox.commands.is_forking();
        if parent.is_some_and(|parent| parent.process.role == Role::Init)
            && !awaited
            && leads_threads(tid)
        {
            kill(tid);
        }
        self.alarms.insert((Instant::now() + UNCLAIMED_PATIENCE, tid));
    }

    pub(super) fn cloned(&mut self, parent: Pid, stopped: Stopped) {
        let parent = self.tracees[&parent].task.clone();
        let call = stopped.registers().ok().and_then(|registers| registers.syscall());
        let mut first_stop = None;
        if let (Some(call), Ok(tid)) = (call, stopped.event_task()) {
            first_stop = self.unclaimed.remove(&tid).map(|held| (tid, held));
            // One that was killed at once has been reaped, and its id is no longer ours.
            if first_stop.is_some() || ptrace::peek(Some(tid)).is_ok() {
                let flags = match call.number {
                    number if number == Sysno::clone.id() => low_i32(call.args[0]),
                    number if number == Sysno::vfork.id() => libc::CLONE_VM,
                    _ => 0,
                };
                let role = self.sandbox.commands.role_of_child(parent.process.role);
                let child = parent.child(tid, flags, role);
                audit::born(self.sandbox, &parent.process, &child);
                self.adopt(child.clone());
                self.sandbox.commands.born(&child);
            }
        }
        parent.flow().admission = None;
        if let Some((tid, Unclaimed(child, why))) = first_stop {
            self.stopped(tid, child, why);
        }
        self.tracees[&parent.tid].resume(stopped, 0);
    }

    fn adopt(&mut self, task: Arc<Task>) {
        self.sandbox.tasks.insert(task.clone());
        self.tracees.insert(task.tid, Tracee::new(task));
    }

    pub(super) fn executed(&mut self, pid: Pid, stopped: Stopped) {
        // A thread that took over its leader's id answers to ptrace only once this is done.
        stopped.acknowledge();
        let (Ok(former), Ok(registers)) = (stopped.event_task(), stopped.registers()) else {
            return;
        };
        let Some(tracee) = self.tracees.get_mut(&former) else {
            return kill(pid);
        };
        tracee.end_detour_at_exec(&stopped);
        let mut task = tracee.task.clone();
        let pending = task.flow().exec.take();
        if former != pid {
            self.forget(former);
            // The id stays in use, so the old leader is replaced without a moment's gap.
            let old_leader = self.sandbox.tasks.get(pid);
            task = task.as_leader();
            self.adopt(task.clone());
            old_leader.inspect(|old| old.mark_dead());
            self.sandbox.commands.born(&task);
        }
        // Another thread may have swapped the descriptor or the path after they were checked.
        match pending.filter(|_| self.sandbox.stub.runs_in(pid)) {
            Some(pending) => pending.started(&task, registers.call_site(), registers.rsp),
            None => {
                tracing::warn!(%pid, "killed a process that executed something other than the stub");
                return kill(pid);
            }
        }
        stopped.run(0);
    }

    pub(super) fn ended(&mut self, tid: Pid, exit: Exit) {
        self.unclaimed.remove(&tid);
        let process =
            self.forget(tid).filter(|task| task.is_leader()).map(|task| task.process.clone());
        if let Some(process) = &process {
            audit::ended(self.sandbox, process, exit);
            // Before its parent can learn of its end, its program must be writable again.
            process.set_image(Arc::new(Image::default()));
            process.replacements.lock().clear();
            self.sandbox.ipc.semaphores.undo(process.pid);
        }
        ptrace::reap(tid);
        if let Some(process) = process {
            self.sandbox.commands.ended(self.sandbox, process.role, exit);
            self.sandbox.housekeeping.note_activity();
        }
    }

    /// Drops a task from the tables, and waits until no call is on its way to its id.
    fn forget(&mut self, tid: Pid) -> Option<Arc<Task>> {
        let Tracee { task, alarm, .. } = self.tracees.remove(&tid)?;
        alarm.inspect(|&at| _ = self.alarms.remove(&(at, tid)));
        self.sandbox.tasks.remove(&task);
        task.take_callers().iter().for_each(|caller| await_continued_call(caller));
        let abandoned = std::mem::take(&mut *task.flow());
        drop(abandoned);
        Some(task)
    }

    /// Kills every guest, waits for them all, and ends the sentry.
    pub(super) fn shut_down(&mut self) -> ! {
        self.sandbox.receivers.retire();
        for &tid in self.tracees.keys().chain(self.unclaimed.keys()) {
            kill(tid);
        }
        loop {
            match ptrace::await_report(None) {
                Ok((tid, Report::Ended(exit))) => {
                    if let Some(task) = self.forget(tid).filter(|task| task.is_leader()) {
                        audit::ended(self.sandbox, &task.process, exit);
                    }
                    ptrace::reap(tid);
                }
                // Born while the others were being killed.
                Ok((tid, Report::Stopped(..))) => kill(tid),
                Err(Errno::EINTR) => {}
                Err(_) => break,
            }
        }
        self.sandbox.vfs.remove_spares();
        self.sandbox.limiter.sample_disk_at_last(self.sandbox);
        audit::finish(self.sandbox);
        let flushed = self.sandbox.vfs.flush();
        self.sandbox.network.drain();
        match flushed {
            Ok(()) => std::process::exit(0),
            Err(errno) => self.sandbox.fail(format!("cannot write the overlay's journal: {errno}")),
        }
    }
}

fn leads_threads(tid: Pid) -> bool {
    let status = crate::files::read_host_file(&format!("/proc/{tid}/status"));
    let group = status.ok().and_then(|status| crate::tasks::Fields(status).number("Tgid", 10));
    group == u64::try_from(tid.as_raw()).ok()
}

/// A continued call runs as soon as its task does, and does not sleep. So it is over once the task
/// sleeps, stops or calls again, and an interrupt makes one of them happen.
fn await_continued_call(caller: &Task) {
    let pending = || {
        let naming = caller.flow().naming;
        naming && caller.stat().is_ok_and(|stat| b"RD".contains(&stat.state()))
    };
    if pending() {
        ptrace::interrupt(caller.tid);
        while pending() {
            std::thread::sleep(Duration::from_micros(20));
        }
    }
}

/// For a task that has not been reaped, whose id is thus still its own.
fn kill(tid: Pid) {
    _ = send_signal(tid, libc::SIGKILL);
}
