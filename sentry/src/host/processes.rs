//! Calls on this process or on a guest's: privileges, signals, limits and scheduling.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use nix::Result;
use nix::errno::Errno;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use nix::sys::time::TimeSpec;
use nix::time::ClockId;
use nix::unistd::Pid;

fn done(result: libc::c_long) -> Result<()> {
    Errno::result(result).map(drop)
}

/// Drops every capability of this thread but those in `keep`, all of them among the first 32.
pub fn keep_only_capabilities(keep: u32) -> Result<()> {
    const VERSION_3: u32 = 0x2008_0522;
    let mut header = [VERSION_3, 0];
    let mut held = [0u32; 6];
    // SAFETY: version 3 takes a header of two words, and two triples of words.
    unsafe {
        done(libc::syscall(libc::SYS_capget, header.as_mut_ptr(), held.as_mut_ptr()))?;
        let kept = [held[0] & keep, held[1] & keep, 0, 0, 0, 0];
        done(libc::syscall(libc::SYS_capset, header.as_mut_ptr(), kept.as_ptr()))
    }
}

/// Only root may, and only root needs to: Linux takes each of its execs for a gain of privilege,
/// denies that under `no_new_privs`, and still resets the personality.
pub fn empty_bounding_set() {
    // SAFETY: the call takes no pointer.
    let drop_one = |capability: u64| unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability) };
    (0..64).find(|&capability| drop_one(capability) != 0);
}

/// Restricts this thread, and all that it starts, to a Landlock ruleset.
pub fn enter_landlock_domain(ruleset: BorrowedFd<'_>) -> Result<()> {
    // SAFETY: the call takes no pointer.
    done(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) })
}

/// Makes `signal` end a blocking call with EINTR, and do nothing else.
pub fn interrupt_calls_on(signal: Signal) -> Result<()> {
    extern "C" fn nothing(_: i32) {}
    let action = SigAction::new(SigHandler::Handler(nothing), SaFlags::empty(), SigSet::empty());
    // SAFETY: an empty handler is async-signal-safe.
    unsafe { sigaction(signal, &action) }.map(drop)
}

/// Waits for one of the blocked `signals`, or until `timeout`. Returns the task that it is from.
pub fn await_signal(signals: &SigSet, timeout: Option<Duration>) -> Option<Pid> {
    let timeout = timeout.map(TimeSpec::from_duration);
    let timeout = timeout.as_ref().map_or(std::ptr::null(), |time| time.as_ref());
    // SAFETY: zeros are a valid `siginfo_t`, and the other pointers are null or to live values.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        let signal = libc::sigtimedwait(signals.as_ref(), &raw mut info, timeout);
        (signal > 0).then(|| Pid::from_raw(info.si_pid()))
    }
}

/// This thread's time on the processor, which unlike the time that passes others cannot stretch.
pub fn thread_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(Duration::ZERO, Duration::from)
}

/// `kill`, with any signal number.
pub fn send_signal(pid: Pid, signal: i32) -> Result<()> {
    // SAFETY: the call takes no pointer.
    done(unsafe { libc::kill(pid.as_raw(), signal) }.into())
}

/// `tgkill`.
pub fn signal_thread(pid: Pid, tid: Pid, signal: i32) -> Result<()> {
    // SAFETY: the call takes no pointer.
    done(unsafe { libc::syscall(libc::SYS_tgkill, pid.as_raw(), tid.as_raw(), signal) })
}

/// `rt_sigqueueinfo`, with the process and user that the signal is to name as its sender.
pub fn queue_signal(
    pid: Pid,
    signal: i32,
    code: i32,
    sender: (Pid, u32),
    value: u64,
) -> Result<()> {
    let head = [signal, 0, code, 0, sender.0.as_raw(), sender.1.cast_signed()];
    let mut info = SignalInfo::default();
    info[..3].copy_from_slice(&zerocopy::transmute!(head) as &[u64; 3]);
    info[3] = value;
    queue_signal_info(pid, signal, &info)
}

/// The words of a `siginfo_t`.
pub type SignalInfo = [u64; size_of::<libc::siginfo_t>() / 8];

/// `rt_sigqueueinfo`.
pub fn queue_signal_info(pid: Pid, signal: i32, info: &SignalInfo) -> Result<()> {
    // SAFETY: the kernel reads one `siginfo_t`.
    done(unsafe { libc::syscall(libc::SYS_rt_sigqueueinfo, pid.as_raw(), signal, info.as_ptr()) })
}

/// Which version of Landlock the kernel has, if any.
pub fn landlock_abi() -> Option<u32> {
    const ASK_VERSION: u32 = 1;
    // SAFETY: with this flag the kernel reads no memory.
    unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0_usize, 0_usize, ASK_VERSION) }
        .try_into()
        .ok()
}

/// `prlimit`: returns the soft and hard limit as they were, and sets them if `new` is given.
pub fn exchange_limit(pid: Pid, resource: u32, new: Option<[u64; 2]>) -> Result<[u64; 2]> {
    let new = new.as_ref().map_or(std::ptr::null(), |pair| pair.as_ptr());
    let mut old = [0; 2];
    // SAFETY: both pointers are null or to a pair of limits.
    done(unsafe {
        libc::syscall(libc::SYS_prlimit64, pid.as_raw(), resource, new, old.as_mut_ptr())
    })?;
    Ok(old)
}

/// The scheduling calls that the sentry makes for a guest.
pub enum Scheduling<'a> {
    GetNice,
    SetNice(i32),
    GetIoPriority,
    SetIoPriority(i32),
    GetAffinity(&'a mut [u8]),
    SetAffinity(&'a [u8]),
    GetPolicy,
    SetPolicy(i32, i32),
    GetPriority(&'a mut i32),
    SetPriority(i32),
    GetTimeSlice(&'a mut [i64; 2]),
    GetAttributes(&'a mut [u8]),
    SetAttributes(&'a mut [u8; 56]),
}

/// Makes a scheduling call on one task, and returns the kernel's raw result.
pub fn schedule(tid: Pid, request: Scheduling<'_>) -> Result<i64> {
    const IOPRIO_WHO_PROCESS: i32 = 1;
    use libc::syscall;
    let tid = tid.as_raw();
    // SAFETY: each pointer is to a live buffer, of the size passed with it or that the call takes.
    Errno::result(unsafe {
        match request {
            Scheduling::GetNice => syscall(libc::SYS_getpriority, libc::PRIO_PROCESS, tid),
            Scheduling::SetNice(nice) => {
                syscall(libc::SYS_setpriority, libc::PRIO_PROCESS, tid, nice)
            }
            Scheduling::GetIoPriority => syscall(libc::SYS_ioprio_get, IOPRIO_WHO_PROCESS, tid),
            Scheduling::SetIoPriority(value) => {
                syscall(libc::SYS_ioprio_set, IOPRIO_WHO_PROCESS, tid, value)
            }
            Scheduling::GetAffinity(mask) => {
                syscall(libc::SYS_sched_getaffinity, tid, mask.len(), mask.as_mut_ptr())
            }
            Scheduling::SetAffinity(mask) => {
                syscall(libc::SYS_sched_setaffinity, tid, mask.len(), mask.as_ptr())
            }
            Scheduling::GetPolicy => syscall(libc::SYS_sched_getscheduler, tid),
            Scheduling::SetPolicy(policy, priority) => {
                syscall(libc::SYS_sched_setscheduler, tid, policy, &raw const priority)
            }
            Scheduling::GetPriority(priority) => {
                syscall(libc::SYS_sched_getparam, tid, std::ptr::from_mut(priority))
            }
            Scheduling::SetPriority(priority) => {
                syscall(libc::SYS_sched_setparam, tid, &raw const priority)
            }
            Scheduling::GetTimeSlice(time) => {
                syscall(libc::SYS_sched_rr_get_interval, tid, time.as_mut_ptr())
            }
            Scheduling::GetAttributes(buffer) => {
                syscall(libc::SYS_sched_getattr, tid, buffer.as_mut_ptr(), buffer.len(), 0)
            }
            Scheduling::SetAttributes(buffer) => {
                // The kernel reads as many bytes as the structure's first field says.
                buffer[..4].copy_from_slice(&56u32.to_ne_bytes());
                syscall(libc::SYS_sched_setattr, tid, buffer.as_mut_ptr(), 0)
            }
        }
    })
}

/// The bytes of the host's `struct sysinfo`.
pub fn system_information() -> Result<[u8; size_of::<libc::sysinfo>()]> {
    let mut bytes = [0; size_of::<libc::sysinfo>()];
    // SAFETY: the buffer has the size of what the call fills.
    done(unsafe { libc::syscall(libc::SYS_sysinfo, bytes.as_mut_ptr()) })?;
    Ok(bytes)
}

/// The words of a `struct statfs`, whose fields libc keeps partly private.
pub fn statfs_words(statfs: libc::statfs64) -> [u64; 15] {
    // SAFETY: the structure is fifteen words without padding.
    unsafe { std::mem::transmute(statfs) }
}

/// Gives back the free pages in the middle of the heap, which glibc would keep for good.
pub fn trim_heap() {
    // SAFETY: the call takes no pointer.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Has all threads share one heap. What one worker puts in a cache another replaces, so with an
/// arena for each thread, as glibc would have it, every arena grows to hold the whole cache.
pub fn share_one_heap() {
    // SAFETY: the call takes no pointer.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}
