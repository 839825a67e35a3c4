//! ptrace and waitid, with raw signal numbers: nix's types cannot hold real-time signals.
//!
//! Only the thread that seized the first child may call these.

use std::mem::MaybeUninit;

use nix::Result;
use nix::errno::Errno;
use nix::unistd::Pid;

use super::processes::SignalInfo;
use crate::abi::Exit;
use crate::abi::numbers::to_usize;

const WORD: usize = size_of::<usize>();

/// What a task has to report.
pub enum Report {
    Ended(Exit),
    Stopped(Stopped, Stop),
}

/// Why a task is stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// About to take this signal.
    Signal(i32),
    /// Its process is stopped by this signal.
    Group(i32),
    /// New, interrupted by the tracer, or continued after a group stop.
    Interrupt,
    /// At the entry or exit of a syscall, after [`Stopped::run_to_syscall`].
    Syscall,
    /// It made a process or thread.
    Clone,
    /// It has a new program, which has run no instruction yet.
    Exec,
}

/// A task in a ptrace stop. Resuming consumes it.
///
/// SIGKILL can end the task at any step. Reads then fail and writes do nothing, and its death is
/// reported next.
#[must_use = "the task stays stopped until it is resumed"]
pub struct Stopped(Pid);

/// # Safety
/// `address` and `data` must be what `request` takes.
unsafe fn ptrace(request: libc::c_uint, tid: Pid, address: usize, data: usize) -> Result<()> {
    // SAFETY: the caller's promise.
    let result = unsafe { libc::syscall(libc::SYS_ptrace, request, tid.as_raw(), address, data) };
    Errno::result(result).map(drop)
}

fn command(request: libc::c_uint, tid: Pid, data: i32) -> Result<()> {
    // SAFETY: every request that is passed here takes an integer.
    unsafe { ptrace(request, tid, 0, data.cast_unsigned() as usize) }
}

/// Traces a task and all that it will start, and has them killed if the tracer ends.
pub fn seize(tid: Pid) -> Result<()> {
    let children = libc::PTRACE_O_TRACEFORK | libc::PTRACE_O_TRACEVFORK | libc::PTRACE_O_TRACECLONE;
    let others = libc::PTRACE_O_TRACEEXEC | libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_EXITKILL;
    command(libc::PTRACE_SEIZE, tid, children | others)
}

/// Makes the task stop before it runs further in user mode.
pub fn interrupt(tid: Pid) {
    _ = command(libc::PTRACE_INTERRUPT, tid, 0);
}

impl Stopped {
    pub fn tid(&self) -> Pid {
        self.0
    }

    /// # Safety
    /// `request` must fill a `T`.
    pub unsafe fn get<T>(&self, request: libc::c_uint) -> Result<T> {
        let mut value = MaybeUninit::<T>::uninit();
        // SAFETY: the caller's promise.
        unsafe {
            ptrace(request, self.0, size_of::<T>(), value.as_mut_ptr().expose_provenance())?;
            Ok(value.assume_init())
        }
    }

    /// # Safety
    /// `request` must read a `T`.
    pub unsafe fn set<T>(&self, request: libc::c_uint, value: &T) {
        let data = std::ptr::from_ref(value).expose_provenance();
        // SAFETY: the caller's promise.
        _ = unsafe { ptrace(request, self.0, size_of::<T>(), data) };
    }

    /// Reads the register set that an ELF note's type names.
    ///
    /// # Safety
    /// Any bytes must be a valid `T`.
    #[cfg(target_arch = "aarch64")]
    pub unsafe fn read_set<T>(&self, note: i32) -> Result<T> {
        let mut value = MaybeUninit::<T>::zeroed();
        let mut buffer =
            libc::iovec { iov_base: value.as_mut_ptr().cast(), iov_len: size_of::<T>() };
        let (note, data) = (note.cast_unsigned() as usize, (&raw mut buffer).expose_provenance());
        // SAFETY: the kernel fills no more than the buffer, and the rest is the caller's promise.
        unsafe { ptrace(libc::PTRACE_GETREGSET, self.0, note, data).map(|()| value.assume_init()) }
    }

    #[cfg(target_arch = "aarch64")]
    pub fn write_set<T>(&self, note: i32, value: &T) {
        let iov_base = std::ptr::from_ref(value).cast_mut().cast();
        let mut buffer = libc::iovec { iov_base, iov_len: size_of::<T>() };
        let (note, data) = (note.cast_unsigned() as usize, (&raw mut buffer).expose_provenance());
        // SAFETY: the kernel only reads the value.
        _ = unsafe { ptrace(libc::PTRACE_SETREGSET, self.0, note, data) };
    }

    /// Whether this is a [`Stop::Syscall`] at the start of a call.
    #[cfg(target_arch = "aarch64")]
    pub fn is_at_entry(&self) -> bool {
        // SAFETY: this request fills as many bytes as the address says, and the first is the kind.
        let kind = unsafe { self.get::<u8>(libc::PTRACE_GET_SYSCALL_INFO) };
        kind == Ok(libc::PTRACE_SYSCALL_INFO_ENTRY)
    }

    /// The first argument of the task's last call, which no register has any more.
    ///
    /// The kernel tells it only at the stops of a call, and knows those by their `siginfo`. `/proc`
    /// would show it once the task is given a call's number, but newer kernels then overwrite it.
    #[cfg(target_arch = "aarch64")]
    pub fn last_first_argument(&self) -> Result<u64> {
        let (own, mut of_seccomp_stop) = (self.signal_info()?, SignalInfo::default());
        let code = libc::SIGTRAP | libc::PTRACE_EVENT_SECCOMP << 8;
        [of_seccomp_stop[0], of_seccomp_stop[1]] =
            [libc::SIGTRAP, code].map(crate::abi::numbers::register);
        self.set_signal_info(&of_seccomp_stop);
        // SAFETY: this request fills as many bytes as the address says.
        let info = unsafe { self.get::<[u64; 5]>(libc::PTRACE_GET_SYSCALL_INFO) };
        self.set_signal_info(&own);
        let [kind, _pc, _stack, _number, first] = info?;
        let is_told = kind & 0xff == libc::PTRACE_SYSCALL_INFO_SECCOMP.into();
        is_told.then_some(first).ok_or(Errno::EINVAL)
    }

    /// The new task of a [`Stop::Clone`], or the former id of the task of a [`Stop::Exec`].
    pub fn event_task(&self) -> Result<Pid> {
        // SAFETY: this request fills an unsigned long.
        let message: u64 = unsafe { self.get(libc::PTRACE_GETEVENTMSG) }?;
        i32::try_from(message).map(Pid::from_raw).map_err(|_| Errno::ESRCH)
    }

    pub fn blocked_signals(&self) -> Result<u64> {
        // SAFETY: this request fills a kernel signal set, whose size goes in the address.
        unsafe { self.get(libc::PTRACE_GETSIGMASK) }
    }

    pub fn set_blocked_signals(&self, signals: u64) {
        // SAFETY: this request reads a kernel signal set, whose size goes in the address.
        unsafe { self.set(libc::PTRACE_SETSIGMASK, &signals) }
    }

    /// At a [`Stop::Signal`]: whether the task's own instruction raised it.
    pub fn is_fault(&self) -> bool {
        // SAFETY: this request fills a `siginfo_t`.
        let info = unsafe { self.get::<libc::siginfo_t>(libc::PTRACE_GETSIGINFO) };
        info.is_ok_and(|it| [libc::SIGSEGV, libc::SIGBUS].contains(&it.si_signo) && it.si_code > 0)
    }

    pub fn signal_info(&self) -> Result<SignalInfo> {
        // SAFETY: this request fills a `siginfo_t`.
        unsafe { self.get(libc::PTRACE_GETSIGINFO) }
    }

    pub fn set_signal_info(&self, info: &SignalInfo) {
        // SAFETY: this request reads a `siginfo_t`.
        unsafe { self.set(libc::PTRACE_SETSIGINFO, info) }
    }

    /// The word at an aligned address.
    pub fn read_code(&self, address: u64) -> Result<[u8; WORD]> {
        let mut word = [0; WORD];
        let data = word.as_mut_ptr().expose_provenance();
        // SAFETY: this request fills one word.
        unsafe { ptrace(libc::PTRACE_PEEKTEXT, self.0, to_usize(address), data) }.map(|()| word)
    }

    /// Writes to a private mapping, also to one that the task itself cannot write.
    pub fn write_code(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let (mut at, mut rest) = (to_usize(address), bytes);
        while !rest.is_empty() {
            let (start, skipped) = (at - at % WORD, at % WORD);
            let count = rest.len().min(WORD - skipped);
            let mut word = if count < WORD { self.read_code(start as u64)? } else { [0; WORD] };
            word[skipped..][..count].copy_from_slice(&rest[..count]);
            // SAFETY: this request takes the word itself.
            unsafe { ptrace(libc::PTRACE_POKETEXT, self.0, start, usize::from_ne_bytes(word)) }?;
            (at, rest) = (at + count, &rest[count..]);
        }
        Ok(())
    }

    /// Keeps this stop from being reported again while the task is left in it.
    ///
    /// Returns the stop that it consumed. That is a newer one if another thread's exec has taken
    /// over the task's id meanwhile.
    pub fn acknowledge(&self) -> Option<Stop> {
        match wait(Some(self.0), libc::WSTOPPED | libc::WNOHANG) {
            Ok(Some((_, Report::Stopped(_, stop)))) => Some(stop),
            _ => None,
        }
    }

    /// Resumes the task, delivering `signal` unless it is 0.
    pub fn run(self, signal: i32) {
        _ = command(libc::PTRACE_CONT, self.0, signal);
    }

    /// As [`Self::run`], up to the next entry or exit of a syscall.
    pub fn run_to_syscall(self, signal: i32) {
        _ = command(libc::PTRACE_SYSCALL, self.0, signal);
    }

    /// Leaves the task in its group stop, until SIGCONT.
    pub fn listen(self) {
        _ = command(libc::PTRACE_LISTEN, self.0, 0);
    }
}

fn wait(tid: Option<Pid>, options: i32) -> Result<Option<(Pid, Report)>> {
    let (kind, id) = tid.map_or((libc::P_ALL, 0), |tid| (libc::P_PID, tid.as_raw()));
    let options = options | libc::__WALL | libc::__WNOTHREAD;
    // SAFETY: zeros are a valid `siginfo_t`, and waitid fills in the fields of a child's.
    let (tid, code, status) = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        Errno::result(libc::waitid(kind, id.cast_unsigned(), &raw mut info, options))?;
        (Pid::from_raw(info.si_pid()), info.si_code, info.si_status())
    };
    let stop = match (code, status >> 8, status & 0xff) {
        _ if tid.as_raw() == 0 => return Ok(None),
        (libc::CLD_EXITED, ..) => return Ok(Some((tid, Report::Ended(Exit::Code(status))))),
        (libc::CLD_KILLED | libc::CLD_DUMPED, ..) => {
            return Ok(Some((tid, Report::Ended(Exit::Signal(status)))));
        }
        (_, 0, signal) if signal == libc::SIGTRAP | 0x80 => Stop::Syscall,
        (_, 0, signal) => Stop::Signal(signal),
        (_, libc::PTRACE_EVENT_STOP, libc::SIGTRAP) => Stop::Interrupt,
        (_, libc::PTRACE_EVENT_STOP, signal) => Stop::Group(signal),
        (_, libc::PTRACE_EVENT_EXEC, _) => Stop::Exec,
        _ => Stop::Clone,
    };
    Ok(Some((tid, Report::Stopped(Stopped(tid), stop))))
}

/// The next report of one task or of any, if one waits. ECHILD means that there is no such task.
///
/// The report stays until the task is resumed or [`reap`]ed, so a dead task's id is not free yet.
pub fn peek(tid: Option<Pid>) -> Result<Option<(Pid, Report)>> {
    wait(tid, libc::WEXITED | libc::WSTOPPED | libc::WNOWAIT | libc::WNOHANG)
}

/// As [`peek`], but waits for a report.
pub fn await_report(tid: Option<Pid>) -> Result<(Pid, Report)> {
    wait(tid, libc::WEXITED | libc::WSTOPPED | libc::WNOWAIT)?.ok_or(Errno::ECHILD)
}

/// Hands a dead task to its parent. From here on its id may be reused.
pub fn reap(tid: Pid) {
    _ = wait(Some(tid), libc::WEXITED | libc::WNOHANG);
}
