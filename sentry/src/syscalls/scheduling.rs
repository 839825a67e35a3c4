//! Priorities and processor affinity. The sentry makes each call itself, on one of the sandbox's
//! tasks, and has no more right to raise a priority than the guest.

use nix::Result;
use nix::errno::Errno;

use super::call::Call;
use super::targets::{changeable, target};
use crate::abi::{Address, Pointer};
use crate::host::{Scheduling, schedule};
use crate::task::{Reply, Role, Target};

/// Room for 8,192 processors, the most that Linux supports.
const MAX_MASK_BYTES: usize = 1024;
const ATTRIBUTES_SIZE: usize = 56;
const FIRST_ATTRIBUTES_SIZE: usize = 48;

fn named(call: &Call, id: i32) -> Result<Target> {
    if id < 0 { Err(Errno::EINVAL) } else { target(call, id) }
}

fn ask(call: &Call, target: &Target, request: Scheduling) -> Result<i64> {
    call.services.tasks.inspect(target, |tid| schedule(tid, request))
}

fn change(call: &Call, target: &Target, request: Scheduling) -> Result<Reply> {
    changeable(call, target)?.while_alive(|tid| schedule(tid, request)).map(Reply::Value)
}

/// The tasks that `getpriority` and its kin mean: one, a process group's, or a user's.
fn selection(call: &Call, which: i32, who: i32) -> Result<Vec<Target>> {
    let all = call.services.tasks.all().into_iter().filter(|task| task.process.role != Role::Init);
    let group_of =
        |task: &crate::task::Task| task.while_alive(|tid| nix::unistd::getpgid(Some(tid)));
    let chosen: Vec<_> = match which {
        0 => return Ok(vec![target(call, who)?]),
        1 => {
            let group = if who == 0 { group_of(call.task)?.as_raw() } else { who };
            all.filter(|task| group_of(task).is_ok_and(|id| id.as_raw() == group)).collect()
        }
        2 => {
            let user = if who == 0 { call.identity.user.real } else { who.cast_unsigned() };
            all.filter(|task| task.identity().user.real == user).collect()
        }
        _ => return Err(Errno::EINVAL),
    };
    Ok(chosen.into_iter().map(Target::Live).collect())
}

fn change_each(
    call: &Call,
    targets: &[Target],
    request: impl Fn() -> Scheduling<'static>,
) -> Result<Reply> {
    let results = targets.iter().map(|target| change(call, target, request()));
    results.reduce(Result::and).unwrap_or(Err(Errno::ESRCH))
}

pub fn getpriority(call: &Call, which: i32, who: i32) -> Result<Reply> {
    let each = selection(call, which, who)?
        .into_iter()
        .flat_map(|target| ask(call, &target, Scheduling::GetNice));
    each.max().map(Reply::Value).ok_or(Errno::ESRCH)
}

pub fn setpriority(call: &Call, which: i32, who: i32, nice: i32) -> Result<Reply> {
    change_each(call, &selection(call, which, who)?, || Scheduling::SetNice(nice))
}

pub fn ioprio_get(call: &Call, which: i32, who: i32) -> Result<Reply> {
    let targets = selection(call, which.wrapping_sub(1), who)?;
    let each = targets.iter().flat_map(|target| ask(call, target, Scheduling::GetIoPriority));
    each.min().map(Reply::Value).ok_or(Errno::ESRCH)
}

pub fn ioprio_set(call: &Call, which: i32, who: i32, priority: i32) -> Result<Reply> {
    change_each(call, &selection(call, which.wrapping_sub(1), who)?, || {
        Scheduling::SetIoPriority(priority)
    })
}

pub fn getaffinity(call: &Call, pid: i32, size: u32, out: Address) -> Result<Reply> {
    let mut mask = vec![0; (size as usize).min(MAX_MASK_BYTES)];
    let length = ask(call, &target(call, pid)?, Scheduling::GetAffinity(&mut mask))?;
    mask.truncate(crate::abi::numbers::to_usize(length.cast_unsigned()));
    call.memory().write_bytes(out, &mask)?;
    Ok(Reply::Value(length))
}

pub fn setaffinity(call: &Call, pid: i32, size: u32, mask: Address) -> Result<Reply> {
    let mut mask = call.memory().read_bytes(mask, (size as usize).min(MAX_MASK_BYTES))?;
    let permitted = call.services.limiter.processors.iter().flatten();
    mask.iter_mut().zip(permitted).for_each(|(wanted, permitted)| *wanted &= permitted);
    change(call, &target(call, pid)?, Scheduling::SetAffinity(&mask))
}

pub fn getscheduler(call: &Call, pid: i32) -> Result<Reply> {
    ask(call, &named(call, pid)?, Scheduling::GetPolicy).map(Reply::Value)
}

pub fn setscheduler(call: &Call, pid: i32, policy: i32, priority: Pointer<i32>) -> Result<Reply> {
    let priority = call.memory().read(priority.non_null().ok_or(Errno::EINVAL)?)?;
    change(call, &named(call, pid)?, Scheduling::SetPolicy(policy, priority))
}

pub fn getparam(call: &Call, pid: i32, out: Pointer<i32>) -> Result<Reply> {
    let (out, mut priority) = (out.non_null().ok_or(Errno::EINVAL)?, 0);
    ask(call, &named(call, pid)?, Scheduling::GetPriority(&mut priority))?;
    call.memory().write(out, &priority)?;
    Ok(Reply::OK)
}

pub fn setparam(call: &Call, pid: i32, priority: Pointer<i32>) -> Result<Reply> {
    let priority = call.memory().read(priority.non_null().ok_or(Errno::EINVAL)?)?;
    change(call, &named(call, pid)?, Scheduling::SetPriority(priority))
}

pub fn getattr(call: &Call, pid: i32, out: Address, size: u32, flags: u32) -> Result<Reply> {
    let mut attributes = vec![0; if flags == 0 { (size as usize).min(ATTRIBUTES_SIZE) } else { 0 }];
    ask(call, &named(call, pid)?, Scheduling::GetAttributes(&mut attributes))?;
    call.memory().write_bytes(out, &attributes)?;
    Ok(Reply::OK)
}

pub fn setattr(call: &Call, pid: i32, given: Address, flags: u32) -> Result<Reply> {
    let size = match call.memory().read::<u32>(given.cast())? as usize {
        _ if flags != 0 => return Err(Errno::EINVAL),
        0 => FIRST_ATTRIBUTES_SIZE,
        size @ FIRST_ATTRIBUTES_SIZE..=ATTRIBUTES_SIZE => size,
        _ => return Err(Errno::E2BIG),
    };
    let mut attributes = [0; ATTRIBUTES_SIZE];
    call.memory().read_into(given, &mut attributes[..size])?;
    change(call, &named(call, pid)?, Scheduling::SetAttributes(&mut attributes))
}

pub fn rr_get_interval(call: &Call, pid: i32, out: Pointer<[i64; 2]>) -> Result<Reply> {
    let mut interval = [0; 2];
    ask(call, &named(call, pid)?, Scheduling::GetTimeSlice(&mut interval))?;
    call.memory().write(out, &interval)?;
    Ok(Reply::OK)
}

fn priority_bound(policy: i32, real_time: i64) -> Result<Reply> {
    match policy {
        libc::SCHED_FIFO | libc::SCHED_RR => Ok(Reply::Value(real_time)),
        libc::SCHED_OTHER | libc::SCHED_BATCH | libc::SCHED_IDLE | libc::SCHED_DEADLINE => {
            Ok(Reply::OK)
        }
        _ => Err(Errno::EINVAL),
    }
}

pub fn priority_max(_: &Call, policy: i32) -> Result<Reply> {
    priority_bound(policy, 99)
}

pub fn priority_min(_: &Call, policy: i32) -> Result<Reply> {
    priority_bound(policy, 1)
}

pub fn getcpu(call: &Call, processor: Pointer<u32>, node: Pointer<u32>) -> Result<Reply> {
    const PROCESSOR_FIELD: usize = 39;
    call.memory().write_optional(processor, &call.task.stat()?.field(PROCESSOR_FIELD))?;
    call.memory().write_optional(node, &0)?;
    Ok(Reply::OK)
}
