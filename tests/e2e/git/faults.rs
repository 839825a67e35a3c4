//! A kill or a full disk at the steps of a commit and of an undo.
//!
//! The command is traced, and stopped at its n-th call that writes. `scripts/test-git` tries each.

use std::io::Write;
use std::process::Stdio;

use nix::sys::ptrace::{self, Options};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid, waitpid};
use nix::unistd::Pid;

use super::{Git, model};
use crate::harness::{Execute, Host, User, effort};

/// The quick tests cut at calls this far apart, with each of the three faults in turn.
const SPACING: usize = 81;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Kill,
    /// The one call fails with ENOSPC.
    FullOnce,
    /// From that call on, all that need space fail.
    FullFromThenOn,
}

/// Whether a call changes files and, if it does, whether it needs space.
fn writes(registers: &libc::user_regs_struct) -> Option<bool> {
    match registers.orig_rax.cast_signed() {
        libc::SYS_write => (registers.rdi > 2).then_some(true),
        libc::SYS_pwrite64
        | libc::SYS_copy_file_range
        | libc::SYS_mkdir
        | libc::SYS_mkdirat
        | libc::SYS_linkat
        | libc::SYS_symlink
        | libc::SYS_symlinkat => Some(true),
        libc::SYS_rename
        | libc::SYS_renameat
        | libc::SYS_renameat2
        | libc::SYS_unlink
        | libc::SYS_unlinkat
        | libc::SYS_rmdir
        | libc::SYS_fchmod
        | libc::SYS_fsync
        | libc::SYS_fdatasync
        | libc::SYS_syncfs => Some(false),
        _ => None,
    }
}

/// Whether the call's descriptor is one that no full disk can fail, such as an eventfd.
fn is_in_memory(process: Pid, registers: &libc::user_regs_struct) -> bool {
    let target = std::fs::read_link(format!("/proc/{process}/fd/{}", registers.rdi));
    target.is_ok_and(|target| {
        !target.is_absolute() || target.to_string_lossy().starts_with("/memfd:")
    })
}

/// Runs usrun with a fault at its `nth` writing call. Returns whether it got that far, and its status.
fn run(host: &Host, args: &str, fault: Fault, nth: usize) -> (bool, i32) {
    let script = format!("echo; read; TMPDIR=$HOME exec {} {args}", host.usrun_binary().display());
    let mut running = host.native_command(&script).stdin(Stdio::piped()).start();
    running.wait_for("\n");
    let process = running.pid();
    ptrace::seize(process, Options::PTRACE_O_TRACESYSGOOD | Options::PTRACE_O_EXITKILL).unwrap();
    ptrace::interrupt(process).unwrap();
    running.take_stdin().write_all(b"\n").unwrap();
    let (mut count, mut is_failing) = (0, false);
    loop {
        // The end is left for `finish` to collect.
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WSTOPPED | WaitPidFlag::WNOWAIT;
        if matches!(
            waitid(Id::Pid(process), flags),
            Ok(WaitStatus::Exited(..) | WaitStatus::Signaled(..))
        ) {
            return (count > nth, running.finish().code);
        }
        let signal = match waitpid(process, None).unwrap() {
            WaitStatus::Stopped(_, signal) => Some(signal),
            WaitStatus::PtraceSyscall(_) => {
                let mut registers = ptrace::getregs(process).unwrap();
                let is_entry = registers.rax.cast_signed() == -i64::from(libc::ENOSYS);
                if std::mem::take(&mut is_failing) {
                    registers.rax = i64::from(-libc::ENOSPC).cast_unsigned();
                } else if let Some(needs_space) =
                    writes(&registers).filter(|_| is_entry && !is_in_memory(process, &registers))
                {
                    count += 1;
                    is_failing = count == nth + 1
                        || fault == Fault::FullFromThenOn && count > nth && needs_space;
                    registers.orig_rax = if is_failing { u64::MAX } else { registers.orig_rax };
                }
                ptrace::setregs(process, registers).unwrap();
                if is_failing && fault == Fault::Kill {
                    kill(process, Signal::SIGKILL).unwrap();
                }
                None
            }
            _ => None,
        };
        // A killed process cannot be resumed, and needs no resuming.
        _ = ptrace::syscall(process, signal);
    }
}

/// The guest's work and the user's: one of each kind of step for seed 0, and else random.
fn work(seed: u64) -> [String; 2] {
    let random = &mut fastrand::Rng::with_seed(seed);
    let mut steps = |side| {
        (0..4).map(|_| model::step(random, side).replace("20s/", "99s/")).collect::<String>()
    };
    let guest =
        "save g0; git branch -qD topic; git branch topic/new; echo x >>g1; git stash -q; echo y >g2
        git add g2; git config user.name Agent; git init -q deep/nested; git worktree add -q tree";
    match seed {
        0 => [guest.to_owned(), "git gc -q; save u0; echo z >u1; git add u1".to_owned()],
        _ => [steps('g') + "save g0", steps('u')],
    }
}

fn cut(seed: u64, is_undo: bool, steps: impl Fn(usize) -> bool) {
    let [guest, user] = work(seed);
    let prepare = || {
        let host = Host::new(User::LockedDown);
        host.user(model::START);
        host.agent("t", &guest);
        host.user(&user);
        host
    };
    let state = |host: &Host| {
        host.describe() + &host.user("git config --local --list; git worktree list | wc -l; find . -name .git -print -prune -o -print | sort")
    };
    let (before, after) = {
        let host = prepare();
        let before = state(&host);
        host.land("t").exits(0);
        (before, state(&host))
    };
    let mut ends = [0, 0];
    for (number, fault) in
        [Fault::Kill, Fault::FullOnce, Fault::FullFromThenOn].into_iter().enumerate()
    {
        for nth in (0..).filter(|nth| steps(nth + SPACING * number)) {
            let (host, what) = (prepare(), format!("seed {seed}: {fault:?} at call {nth}"));
            if is_undo {
                host.land("t").exits(0);
            }
            let (was_cut, code) = run(&host, if is_undo { "undo" } else { "commit t" }, fault, nth);
            // Any command settles what was cut off.
            host.usrun(&["list"]).exits(0);
            let now = state(&host);
            assert!(
                now == before || now == after,
                "{what}:\n{now}\nis neither\n{before}\nnor\n{after}"
            );
            let stands = now == after;
            assert!(code != 0 || stands != is_undo, "{what}: success was reported wrongly");
            // And the way on is open.
            let next = host.usrun(if stands { &["undo"] } else { &["commit", "t"] });
            assert_eq!(
                (next.code, &state(&host)),
                (0, if stands { &before } else { &after }),
                "{what}: {next:?}"
            );
            ends[usize::from(stands)] += 1;
            if !was_cut {
                break;
            }
        }
    }
    println!("seed {seed}, undo {is_undo}: {} cuts ended before and {} after", ends[0], ends[1]);
    assert!(ends[0] > 0 && ends[1] > 0);
}

#[test]
fn a_commit_ends_wholly_before_or_after() {
    cut(0, false, |nth| nth % (effort(6, 3) * SPACING) == 40);
}

#[test]
fn an_undo_ends_wholly_before_or_after() {
    cut(0, true, |nth| nth % (effort(6, 3) * SPACING) == 40);
}

#[test]
#[ignore = "run by scripts/test-git"]
fn at_every_step_of_a_commit() {
    model::seeds(0..2).for_each(|seed| cut(seed, false, |_| true));
}

#[test]
#[ignore = "run by scripts/test-git"]
fn at_every_step_of_an_undo() {
    model::seeds(0..2).for_each(|seed| cut(seed, true, |_| true));
}
