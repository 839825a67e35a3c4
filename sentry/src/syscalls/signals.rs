//! Sending signals. They reach only the sandbox's own tasks, and never its init.
//!
//! A call is continued where it can be, so that the receiver sees the true sender. That is safe
//! with any memory: the target is in a register, and its id is kept until the call has run.

use std::sync::Arc;

use nix::Result;
use nix::errno::Errno;
use nix::unistd::{Pid, getpid};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use syscalls::Sysno;

use super::call::Call;
use crate::abi::numbers::{low_i32, register};
use crate::abi::{Address, Pointer};
use crate::host::{SignalInfo, queue_signal_info, send_signal};
use crate::task::{Fields, InjectedCall, Reply, Role, Target, Task, Tasks};

const LAST_SIGNAL: i32 = 64;

fn may_signal(call: &Call, task: &Task, signal: i32) -> bool {
    let permitted = signal == libc::SIGCONT || call.identity.may_signal(&task.identity());
    permitted && task.process.role != Role::Init
}

fn continue_on(call: &Call, target: Target, signal: i32) -> Result<Reply> {
    match target {
        _ if !(0..=LAST_SIGNAL).contains(&signal) => Err(Errno::EINVAL),
        Target::Zombie(_) => Ok(Reply::OK),
        // The caller's own process keeps its id for as long as the caller lives.
        Target::Live(task) if task.tid == call.task.process.pid => Ok(Reply::Continue),
        Target::Live(task) if may_signal(call, &task, signal) => Ok(Reply::ContinueOn(task)),
        Target::Live(_) => Err(Errno::EPERM),
    }
}

pub fn kill(call: &Call, pid: i32, signal: i32) -> Result<Reply> {
    let tasks = call.services.tasks;
    match pid {
        1.. => continue_on(call, tasks.find(Pid::from_raw(pid))?, signal),
        // Every session that a guest can be in was started inside the sandbox.
        0 => Ok(Reply::Continue),
        -1 => {
            let is_other = |task: &Arc<Task>| {
                !task.process.role.is_internal() && task.tid != call.task.process.pid
            };
            let others =
                || tasks.leaders().into_iter().filter(is_other).map(Target::Live).collect();
            signal_each(call, others, signal)
        }
        _ => {
            let group = Pid::from_raw(pid.checked_neg().ok_or(Errno::ESRCH)?);
            match tasks.get(group) {
                // A group has the id of the process that made it, so this one is the sandbox's.
                Some(founder) => continue_on(call, Target::Live(founder), signal),
                None => signal_each(call, || tasks.group(group), signal),
            }
        }
    }
}

/// For each process, who last had the sentry send it each signal.
#[derive(Default)]
struct Senders(Mutex<FxHashMap<i32, Pid>>);

/// Sends from the sentry, where no single task keeps the target's id from being reused.
fn signal_each(call: &Call, targets: impl Fn() -> Vec<Target>, signal: i32) -> Result<Reply> {
    // On Linux, no fork comes between the listing and the sending.
    let _held = (signal != 0 && !targets().is_empty()).then(|| {
        (call.worker.before_slow_work)();
        call.files().hold_tasks()
    });
    let send = |target| match target {
        Target::Zombie(_) => Ok(()),
        Target::Live(task) if may_signal(call, &task, signal) => {
            let mut senders = task.process.locals.get::<Senders>().0.lock();
            task.while_alive(|pid| send_signal(pid, signal))?;
            senders.insert(signal, call.task.process.pid);
            Ok(())
        }
        Target::Live(_) => Err(Errno::EPERM),
    };
    targets().into_iter().map(send).fold(Err(Errno::ESRCH), Result::or).map(|()| Reply::OK)
}

/// The caller names the sender, so the sentry can send it just as well.
pub fn sigqueueinfo(
    call: &Call,
    pid: i32,
    signal: i32,
    info: Pointer<SignalInfo>,
) -> Result<Reply> {
    let copy = call.memory().read(info)?;
    let code = low_i32(copy[1]);
    if code >= 0 || code == libc::SI_TKILL {
        // Only a process's first thread may speak for the kernel, and only to itself.
        let args = [register(pid), register(pid), register(signal), info.0.0];
        let to_itself = || Reply::Inject(InjectedCall::new(Sysno::rt_tgsigqueueinfo, args));
        return (pid == call.task.tid.as_raw()).then(to_itself).ok_or(Errno::EPERM);
    }
    let target = call.services.tasks.find(Pid::from_raw(pid))?;
    match (continue_on(call, target.clone(), signal)?, target) {
        (Reply::Value(_), _) | (_, Target::Zombie(_)) => Ok(Reply::OK),
        (_, Target::Live(task)) => {
            task.while_alive(|tid| queue_signal_info(tid, signal, &copy)).map(|()| Reply::OK)
        }
    }
}

pub fn tgkill(call: &Call, pid: i32, tid: i32, signal: i32) -> Result<Reply> {
    match pid {
        ..=0 => Err(Errno::EINVAL),
        // The kernel checks that the thread belongs to this process.
        _ if pid == call.task.process.pid.as_raw() => Ok(Reply::Continue),
        _ => continue_on(call, Target::Live(thread(call, tid)?), signal),
    }
}

/// What a handler is told of a signal whose sender the kernel names as the sentry, or as the real user
/// where the guest `has_own_users`.
pub fn with_guests_sender(
    tasks: &Tasks,
    receiver: &Task,
    has_own_users: bool,
    real: &dyn Fn() -> Option<SignalInfo>,
) -> Option<SignalInfo> {
    let senders = receiver.process.locals.get::<Senders>().0.lock();
    let mut fields: [i32; 32] =
        zerocopy::transmute!((has_own_users || !senders.is_empty()).then(real)??);
    let [signal, _, code, _, pid, uid, ..] = &mut fields;
    let is_of_child = *signal == libc::SIGCHLD && *code > 0;
    if !(is_of_child || [libc::SI_USER, libc::SI_TKILL].contains(code)) {
        return None;
    } else if let Some(sender) = senders.get(signal).filter(|_| *pid == getpid().as_raw()) {
        *pid = sender.as_raw();
    }
    *uid =
        tasks.user_of(Pid::from_raw(*pid)).unwrap_or(receiver.identity().user.real).cast_signed();
    Some(zerocopy::transmute!(fields))
}

pub fn sigpending(call: &Call, out: Address, size: usize) -> Result<Reply> {
    let status = Fields(call.task.read_proc("status")?);
    if call.may_have_signals_blocked() {
        return Ok(call.restart());
    }
    let set = |name| status.number(name, 16).unwrap_or(0);
    let pending = ((set("SigPnd") | set("ShdPnd")) & set("SigBlk")).to_ne_bytes();
    call.memory().write_bytes(out, pending.get(..size).ok_or(Errno::EINVAL)?).map(|()| Reply::OK)
}

pub fn thread(call: &Call, tid: i32) -> Result<Arc<Task>> {
    let errno = if tid > 0 { Errno::ESRCH } else { Errno::EINVAL };
    call.services.tasks.get(Pid::from_raw(tid)).ok_or(errno)
}

/// F_SETOWN. The kernel keeps the owner itself and not its id, so later reuse does not matter.
pub fn continue_on_owner(call: &Call, owner: i32) -> Result<Reply> {
    match owner.checked_abs().ok_or(Errno::EINVAL)? {
        0 => Ok(Reply::Continue),
        id => continue_on(call, Target::Live(thread(call, id)?), 0),
    }
}
