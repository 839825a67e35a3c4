//! Makes the sandbox's first process: seized before it runs, confined before it executes.
//!
//! Once its filter is on, the child can make no call until someone serves the listener. So it
//! shares the sentry's descriptor table, where the listener appears, and reports through a
//! breakpoint. Its exec of the stub ends the sharing.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::sys::uio::{process_vm_readv, process_vm_writev};
use nix::unistd::{Pid, getpid, pipe, write};
use seccompiler::sock_filter;

use super::ptrace::{self, Report, Stop, Stopped};
use super::{descriptors, processes};

/// The step at which the first process could not be made.
#[derive(Debug)]
pub enum FirstChildError {
    Fork(Errno),
    Trace(Errno),
    Memory(Errno),
    Confine(Errno),
    Filter(Errno),
}

/// The architecture's way to pass a step and its result to the tracer without a syscall.
#[derive(Clone, Copy)]
pub struct Breakpoint {
    pub raise: fn(u64, i64),
    pub read: fn(&Stopped) -> nix::Result<(u64, i64)>,
    /// Moves the task past it.
    pub pass: fn(&Stopped),
}

const CONFINE_STEP: u64 = 1;
const FILTER_STEP: u64 = 2;

/// The first process while it confines itself. Its filter takes a while to install.
pub struct FirstChild {
    pub pid: Pid,
    breakpoint: Breakpoint,
    /// The child waits on this until it is traced. The descriptor table is shared, so both ends
    /// stay open until it reports.
    _pipe: (OwnedFd, OwnedFd),
}

/// Starts the stub under `filter`, with `flags`, and the Landlock `ruleset`, which must stay open until the
/// listener is taken. The calling thread is its tracer, and must be the process's only thread.
pub fn start_first_child(
    stub: BorrowedFd<'_>,
    filter: &[sock_filter],
    flags: libc::c_ulong,
    ruleset: Option<BorrowedFd<'_>>,
    breakpoint: Breakpoint,
) -> Result<FirstChild, FirstChildError> {
    let sentry = getpid();
    let (reader, writer) = pipe().map_err(FirstChildError::Fork)?;
    let sharing = libc::c_long::from(libc::CLONE_FILES | libc::SIGCHLD);
    // SAFETY: without CLONE_VM this is a fork, and the child only makes raw syscalls.
    let cloned = unsafe { libc::syscall(libc::SYS_clone, sharing, 0, 0, 0, 0) };
    let child = match Errno::result(cloned).map_err(FirstChildError::Fork)? {
        0 => run_child(sentry, reader.as_raw_fd(), stub, filter, flags, ruleset, breakpoint),
        pid => Pid::from_raw(crate::abi::numbers::low_i32(pid.cast_unsigned())),
    };
    ptrace::seize(child).and_then(|()| write(&writer, b"!")).map_err(|errno| {
        _ = kill(child, Signal::SIGKILL);
        FirstChildError::Trace(errno)
    })?;
    Ok(FirstChild { pid: child, breakpoint, _pipe: (reader, writer) })
}

impl FirstChild {
    pub fn into_listener(self) -> Result<OwnedFd, FirstChildError> {
        take_listener(self.pid, self.breakpoint)
            .inspect_err(|_| _ = kill(self.pid, Signal::SIGKILL))
    }
}

fn take_listener(child: Pid, breakpoint: Breakpoint) -> Result<OwnedFd, FirstChildError> {
    let (_, report) = ptrace::await_report(Some(child)).map_err(FirstChildError::Trace)?;
    let Report::Stopped(stopped, Stop::Signal(libc::SIGTRAP)) = report else {
        return Err(FirstChildError::Trace(Errno::ESRCH));
    };
    let (step, result) = (breakpoint.read)(&stopped).map_err(FirstChildError::Trace)?;
    let errno = Errno::from_raw(crate::abi::numbers::low_i32(result.unsigned_abs()));
    match step {
        CONFINE_STEP => Err(FirstChildError::Confine(errno)),
        _ if result < 0 => Err(FirstChildError::Filter(errno)),
        _ => {
            // SAFETY: the child made this descriptor in our table, and never uses it.
            let listener = unsafe { descriptors::own(result) }.map_err(FirstChildError::Filter)?;
            // With nothing to copy, these fail only where the calls themselves are forbidden.
            process_vm_readv(child, &mut [], &[])
                .and(process_vm_writev(child, &[], &[]))
                .map_err(FirstChildError::Memory)?;
            (breakpoint.pass)(&stopped);
            stopped.run(0);
            Ok(listener)
        }
    }
}

fn run_child(
    sentry: Pid,
    reader: i32,
    stub: BorrowedFd<'_>,
    filter: &[sock_filter],
    flags: libc::c_ulong,
    ruleset: Option<BorrowedFd<'_>>,
    breakpoint: Breakpoint,
) -> ! {
    let program = libc::sock_fprog {
        len: u16::try_from(filter.len()).unwrap_or(0),
        filter: filter.as_ptr().cast_mut().cast(),
    };
    let (args, env) = ([c"usrun-init".as_ptr(), std::ptr::null()], [std::ptr::null::<u8>()]);
    let mut byte = 0u8;
    // SAFETY: every pointer is to a live local of the type that its call takes.
    unsafe {
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
        if libc::getppid() != sentry.as_raw() || libc::read(reader, (&raw mut byte).cast(), 1) != 1
        {
            libc::_exit(1);
        }
        let (step, result) = match confine(ruleset) {
            Err(errno) => (CONFINE_STEP, Err(errno)),
            Ok(()) => {
                let mode = libc::SECCOMP_SET_MODE_FILTER;
                let listener = libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program);
                (FILTER_STEP, Errno::result(listener))
            }
        };
        let value = result.unwrap_or_else(|errno| -(errno as i64));
        (breakpoint.raise)(step, value);
        if result.is_ok() {
            let (stub, path, flags) = (stub.as_raw_fd(), c"".as_ptr(), libc::AT_EMPTY_PATH);
            libc::syscall(libc::SYS_execveat, stub, path, args.as_ptr(), env.as_ptr(), flags);
        }
        libc::_exit(1)
    }
}

fn confine(ruleset: Option<BorrowedFd<'_>>) -> nix::Result<()> {
    use nix::sys::resource::{Resource, getrlimit, setrlimit};
    // One byte is too little for a core file, and unlike zero also stops a core's pipe handler.
    let core = getrlimit(Resource::RLIMIT_CORE)?.1.min(1);
    setrlimit(Resource::RLIMIT_CORE, core, core)?;
    nix::sys::prctl::set_no_new_privs()?;
    processes::keep_only_capabilities(0)?;
    ruleset.map_or(Ok(()), processes::enter_landlock_domain)
}
