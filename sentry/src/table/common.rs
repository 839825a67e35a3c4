//! The table's rows for files, processes, signals and the system that every architecture has.

use nix::errno::Errno::*;
use syscalls::Sysno::*;

use super::row::{Builder, Test};
use crate::abi::F_GETSIG;
use crate::answers::layout::MARK;
use crate::arch;
use crate::syscalls::{
    attributes, clocks, control, directories, events, exec, futex, identity, inotify, legacy,
    locks, messages, names, open, posix_queues, processes, scheduling, semaphores, shared_memory,
    signals, status, sync, system, xattrs,
};

#[rustfmt::skip]
const PASSED_ADVICE: [i32; 18] = {
    use libc::*;
    [
        MADV_DONTNEED, MADV_FREE, MADV_NORMAL, MADV_RANDOM, MADV_SEQUENTIAL, MADV_WILLNEED,
        MADV_REMOVE, MADV_DONTFORK, MADV_DOFORK, MADV_HUGEPAGE, MADV_NOHUGEPAGE, MADV_DONTDUMP,
        MADV_DODUMP, MADV_WIPEONFORK, MADV_KEEPONFORK, MADV_COLD, MADV_POPULATE_READ,
        MADV_POPULATE_WRITE,
    ]
};

#[rustfmt::skip]
const PASSED_FUTEX_OPERATIONS: [i32; 8] = {
    use libc::*;
    [
        FUTEX_WAKE, FUTEX_WAIT_BITSET, FUTEX_WAIT, FUTEX_WAKE_BITSET, FUTEX_WAKE_OP,
        FUTEX_LOCK_PI, FUTEX_UNLOCK_PI, FUTEX_TRYLOCK_PI,
    ]
};

pub(super) fn add(table: &mut Builder) {
    descriptors(table);
    paths(table);
    metadata(table);
    memory(table);
    tasks(table);
    signals_and_time(table);
    users(table);
    system(table);
}

fn descriptors(table: &mut Builder) {
    table.because("Moves data through a descriptor, within the rights that it was opened with");
    table.pass_blocking(&[write, writev, pwritev2, sendfile, splice]);
    table.pass(&[pread64, pwrite64, preadv, pwritev, lseek, copy_file_range]);

    table.because("Passes, but on the descriptor numbers that inotify instances are given");
    table.check(read, inotify::read).pass_unless_on(inotify::NUMBERS, &[]).blocks();
    table.check(readv, inotify::readv).pass_unless_on(inotify::NUMBERS, &[]).blocks();
    table.check(preadv2, inotify::preadv2).pass_unless_on(inotify::NUMBERS, &[]).blocks();
    table.check(dup, inotify::dup).pass_unless_on(inotify::NUMBERS, &[]);
    table.check(dup3, inotify::dup3).pass_unless_on(inotify::NUMBERS, &[]);

    table.because("Needs a descriptor open for writing, which is never one of a host file");
    table.pass(&[ftruncate]);

    table.because("Needs a descriptor open for writing; space past the end of a file counts against the disk limit");
    table
        .check(fallocate, sync::fallocate_past_end)
        .pass_when([Test::clear(1, libc::FALLOC_FL_KEEP_SIZE.cast_unsigned().into())]);

    table.because("Changes only the caller's descriptor table");
    table.pass(&[close, close_range, pipe2, signalfd4]);

    table.because("Waits on descriptors that the caller holds");
    table.pass_blocking(&[ppoll, pselect6, epoll_pwait, epoll_pwait2]);
    table.pass(&[epoll_ctl, timerfd_settime, timerfd_gettime]);

    table.because("Only requests that are harmless on any descriptor pass; the rest are served");
    table
        .check(ioctl, control::ioctl)
        .pass_values(1, control::PASSED_IOCTLS)
        .pass_unless_on(inotify::NUMBERS, &[Test::int(1, libc::FIONREAD)])
        .blocks();
    table
        .check(fcntl, control::fcntl)
        .pass_values(1, control::PASSED_FCNTLS)
        .pass_when([Test::int(1, F_GETSIG), Test::equal(5, MARK)])
        .pass_when([Test::int(1, libc::F_GETFL), Test::equal(5, MARK)])
        .pass_unless_on(inotify::NUMBERS, &[Test::int(1, libc::F_DUPFD_CLOEXEC)])
        .pass_unless_on(inotify::NUMBERS, &[Test::int(1, libc::F_DUPFD)])
        .gaps("No leases and no F_NOTIFY; F_SETOWN_EX cannot name a thread");

    table.because("The sentry keeps the locks, so that none can block the host");
    table.serve(flock, locks::flock);

    table.because("Made by the sentry from checked flags, and handed over");
    table.serve(eventfd2, events::eventfd2);
    table.serve(epoll_create1, events::epoll_create1);
    table.serve(timerfd_create, events::timerfd_create);
    table.serve(memfd_create, events::memfd_create).gaps("No huge pages");

    table.because("An old spelling, run as its successor");
    table.serve(tkill, legacy::tkill);

    table.because("A hint that promises nothing: its arguments are checked, and it is dropped");
    table.serve(fadvise64, sync::fadvise64).repeatable();
    table.serve(readahead, sync::readahead).repeatable();

    table.because("Must cover the overlay's journal too");
    table.serve(fsync, sync::fsync).repeatable();
    table.serve(fdatasync, sync::fsync).repeatable();
    table.serve(sync_file_range, sync::sync_file_range).repeatable();
    table.serve(syncfs, sync::syncfs).repeatable();
    table.serve(sync, sync::sync).repeatable();
}

fn paths(table: &mut Builder) {
    table.because("Opens a file of the overlay, and hands over a real descriptor");
    table.serve(openat, open::openat);
    table.serve(openat2, open::openat2);

    table.because("Changes names in the overlay");
    table.serve(mkdirat, names::mkdirat);
    table.serve(mknodat, names::mknodat).gaps("A device node can be made, but not opened");
    table.serve(symlinkat, names::symlinkat);
    table.serve(linkat, names::linkat);
    table.serve(unlinkat, names::unlinkat);
    table.serve(renameat, names::renameat);
    table.serve(renameat2, names::renameat2).gaps("No RENAME_WHITEOUT");

    table.because("Directories, the working one included, exist only in the sentry");
    table.serve(getdents64, directories::getdents64);
    table.serve(getcwd, directories::getcwd).repeatable();
    table.serve(chdir, directories::chdir);
    table.serve(fchdir, directories::fchdir);
    table.serve(umask, directories::umask);

    table.because("Watches files of the overlay, for the guest's changes and the host's");
    table
        .serve(inotify_init1, inotify::inotify_init1)
        .gaps("The descriptor is a pipe, with a number from 1,008 up");
    table
        .serve(inotify_add_watch, inotify::inotify_add_watch)
        .gaps("The event of a write or a close comes just after that call returns");
    table.serve(inotify_rm_watch, inotify::inotify_rm_watch);
}

fn metadata(table: &mut Builder) {
    table.because("Answered from the overlay; the shortcut's own, which has a mark, tells only of the real file");
    table.serve(fstat, status::fstat).pass_when([Test::equal(5, MARK)]).repeatable();

    table.because("Answered from the overlay");
    table.serve(arch::FSTATAT, status::newfstatat).repeatable();
    table.serve(statx, status::statx).repeatable();
    table.serve(statfs, status::statfs).repeatable();
    table.serve(fstatfs, status::fstatfs).repeatable();
    table.serve(faccessat, status::faccessat).repeatable();
    table.serve(faccessat2, status::faccessat2).repeatable();
    table.serve(readlinkat, status::readlinkat).repeatable();
    table.serve(getxattr, xattrs::get::<xattrs::ByPath>).repeatable();
    table.serve(lgetxattr, xattrs::get::<xattrs::ByLink>).repeatable();
    table.serve(fgetxattr, xattrs::get::<xattrs::ByDescriptor>).repeatable();
    table.serve(listxattr, xattrs::list::<xattrs::ByPath>).repeatable();
    table.serve(llistxattr, xattrs::list::<xattrs::ByLink>).repeatable();
    table.serve(flistxattr, xattrs::list::<xattrs::ByDescriptor>).repeatable();

    table.because("Recorded in the overlay; even a read-only descriptor would change a host file");
    table.serve(fchmod, attributes::fchmod);
    table.serve(fchmodat, attributes::fchmodat);
    table.serve(fchmodat2, attributes::fchmodat2);
    table.serve(fchown, attributes::fchown);
    table.serve(fchownat, attributes::fchownat);
    table.serve(utimensat, attributes::utimensat);
    table.serve(truncate, attributes::truncate);
    table.serve(setxattr, xattrs::set::<xattrs::ByPath>);
    table.serve(lsetxattr, xattrs::set::<xattrs::ByLink>);
    table.serve(fsetxattr, xattrs::set::<xattrs::ByDescriptor>);
    table.serve(removexattr, xattrs::remove::<xattrs::ByPath>);
    table.serve(lremovexattr, xattrs::remove::<xattrs::ByLink>);
    table.serve(fremovexattr, xattrs::remove::<xattrs::ByDescriptor>);
}

fn memory(table: &mut Builder) {
    table.because("Changes only the caller's address space");
    table.pass(&[mmap, mprotect, munmap, mremap, brk, msync, mlock, munlock, membarrier]);

    table.because("Only advice about the caller's own pages passes");
    table.limit(madvise, EINVAL).pass_values(2, &PASSED_ADVICE);

    table.because("Says which of the caller's own pages are in memory");
    table.pass(&[mincore]);

    table.because("Waiting, waking, plain priority inheritance and private requeueing pass");
    let row = table.serve(futex, futex::futex).blocks();
    row.gaps("A shared requeue wakes the waiters instead; no requeueing onto priority inheritance");
    let mask = u64::from(libc::FUTEX_CMD_MASK.cast_unsigned());
    for operation in PASSED_FUTEX_OPERATIONS {
        row.pass_when([Test { mask, ..Test::int(1, operation) }]);
    }
    row.pass_values(
        1,
        &[libc::FUTEX_REQUEUE, libc::FUTEX_CMP_REQUEUE]
            .map(|operation| operation | libc::FUTEX_PRIVATE_FLAG),
    );

    table.because("System V objects are named host-wide, so the sentry keeps the sandbox's own");
    table.serve(shmget, shared_memory::shmget);
    table.serve(shmat, shared_memory::shmat);
    table.serve(shmdt, shared_memory::shmdt);
    table.serve(shmctl, shared_memory::shmctl);
    table.serve(semget, semaphores::semget);
    table.serve(semop, semaphores::semop);
    table.serve(semtimedop, semaphores::semtimedop);
    table.serve(semctl, semaphores::semctl);
    table.serve(msgget, messages::msgget);
    table.serve(msgsnd, messages::msgsnd);
    table.serve(msgrcv, messages::msgrcv).gaps("No MSG_COPY");
    table.serve(msgctl, messages::msgctl).gaps("A queue holds at most 16 KiB, also for root");

    table.because("POSIX queues are named host-wide, so the sentry keeps the sandbox's own");
    table.serve(mq_open, posix_queues::mq_open).gaps("The descriptor is a pipe, not to be read");
    table.serve(mq_unlink, posix_queues::mq_unlink);
    table.serve(mq_timedsend, posix_queues::mq_timedsend);
    table.serve(mq_timedreceive, posix_queues::mq_timedreceive);
    table.serve(mq_notify, posix_queues::mq_notify);
    table.serve(mq_getsetattr, posix_queues::mq_getsetattr);
}

fn tasks(table: &mut Builder) {
    table.because("Counted, and refused if it asks for a namespace or to escape the tracer");
    table.check(clone, processes::clone).repeatable();

    table.because("The kernel executes only the stub, which maps the program from the overlay");
    table.serve(execve, exec::execve).gaps("64-bit ELF and #! only; setuid bits have no effect");
    table.check(execveat, exec::execveat);

    table.because("Concerns only the caller and its children");
    table.pass_blocking(&[wait4, waitid]);
    table.pass(&[exit, exit_group, getpid, gettid, setpgid, setsid, getrusage]);
    table.pass(&[set_tid_address, set_robust_list, rseq, sched_yield]);

    table.because("Only settings of the caller itself pass; the sentry keeps or refuses the rest");
    table
        .serve(prctl, processes::prctl)
        .pass_values(0, processes::PASSED_PRCTLS)
        .pass_values(0, arch::PROCESSOR_PRCTLS)
        // With no capability, this only tells the kernel where the caller's heap and arguments are.
        .pass_when([Test::int(0, libc::PR_SET_MM), Test::int(1, libc::PR_SET_MM_MAP)]);

    table.because("Only asking, and switching the caller's address randomisation off or on, pass");
    let personas = [u32::MAX, 0, libc::ADDR_NO_RANDOMIZE.cast_unsigned()];
    table.limit(personality, EINVAL).pass_values(0, &personas);

    table.because("The sentry can read or set it, which keeps it from the host's surface");
    table.serve(getppid, processes::getppid).repeatable();
    table.serve(rt_sigpending, signals::sigpending).repeatable();
    table.serve(getrlimit, processes::getrlimit).repeatable();
    table.serve(setrlimit, processes::setrlimit);
    table.serve(times, processes::times).repeatable();

    table.because("Names a task, which must be the sandbox's");
    table
        .serve(prlimit64, processes::prlimit)
        .pass_when([Test::int(0, 0), Test::int(1, libc::RLIMIT_STACK)])
        .gaps("No limit brings core files");
    table.serve(getpgid, processes::getpgid).repeatable();
    table.serve(getsid, processes::getsid).repeatable();
    table.serve(pidfd_open, processes::pidfd_open);
    table.serve(getpriority, scheduling::getpriority).repeatable();
    table.serve(setpriority, scheduling::setpriority);
    table.serve(ioprio_get, scheduling::ioprio_get).repeatable();
    table.serve(ioprio_set, scheduling::ioprio_set);
    table.serve(sched_getaffinity, scheduling::getaffinity).repeatable();
    table.serve(sched_setaffinity, scheduling::setaffinity);
    table.serve(sched_getscheduler, scheduling::getscheduler).repeatable();
    table.serve(sched_setscheduler, scheduling::setscheduler);
    table.serve(sched_getparam, scheduling::getparam).repeatable();
    table.serve(sched_setparam, scheduling::setparam);
    table.serve(sched_getattr, scheduling::getattr).repeatable();
    table.serve(sched_setattr, scheduling::setattr);
    table.serve(sched_rr_get_interval, scheduling::rr_get_interval).repeatable();
}

fn signals_and_time(table: &mut Builder) {
    table.because("The caller's own signal handling");
    table.pass(&[rt_sigaction, rt_sigprocmask, rt_sigreturn, sigaltstack]);
    table.pass_blocking(&[rt_sigtimedwait, rt_sigsuspend, restart_syscall]);

    table.because("The guest holds pidfds only of the sandbox's tasks");
    table.pass(&[pidfd_send_signal]);

    table.because("Continued once its target, named in a register, is known to be the sandbox's");
    table.check(kill, signals::kill);
    table.check(tgkill, signals::tgkill);
    table.check(rt_tgsigqueueinfo, signals::tgkill);

    table.because("The caller names the sender, so the sentry can send it");
    table.serve(rt_sigqueueinfo, signals::sigqueueinfo);

    table.because("The caller's own timers");
    table.pass(&[setitimer, getitimer]);
    table.pass(&[timer_settime, timer_gettime, timer_getoverrun, timer_delete]);
    table.pass_blocking(&[nanosleep]);

    table.because("A negative clock names a task, which must be the sandbox's");
    let system_clock = Test::clear(0, 1 << 31);
    table.check(clock_gettime, clocks::on_task_clock).pass_when([system_clock]);
    table.check(clock_nanosleep, clocks::on_task_clock).pass_when([system_clock]).blocks();
    table.check(timer_create, clocks::on_task_clock).pass_when([system_clock]);

    table.because("The vDSO answers these, so the rare real call is served");
    table.serve(clock_getres, clocks::clock_getres).repeatable();
    table.serve(gettimeofday, clocks::gettimeofday).repeatable();
    table.serve(getcpu, scheduling::getcpu).repeatable();
}

fn users(table: &mut Builder) {
    use identity::{Group, User};
    table.because("The sentry keeps the guest's users, groups and capabilities; none is real");
    table.serve(getuid, identity::get_real::<User>).repeatable();
    table.serve(getgid, identity::get_real::<Group>).repeatable();
    table.serve(geteuid, identity::get_effective::<User>).repeatable();
    table.serve(getegid, identity::get_effective::<Group>).repeatable();
    table.serve(getresuid, identity::get_three::<User>).repeatable();
    table.serve(getresgid, identity::get_three::<Group>).repeatable();
    table.serve(getgroups, identity::getgroups).repeatable();
    table.serve(capget, identity::capget).repeatable();
    table.serve(setuid, identity::set_one::<User>);
    table.serve(setgid, identity::set_one::<Group>);
    table.serve(setreuid, identity::set_two::<User>);
    table.serve(setregid, identity::set_two::<Group>);
    table.serve(setresuid, identity::set_three::<User>);
    table.serve(setresgid, identity::set_three::<Group>);
    table.serve(setfsuid, identity::set_filesystem::<User>);
    table.serve(setfsgid, identity::set_filesystem::<Group>);
    table.serve(setgroups, identity::setgroups);
    table.serve(capset, identity::capset).gaps("File permissions go by uid, not by capability");
}

fn system(table: &mut Builder) {
    table.because("Only fills the caller's buffer");
    table.pass(&[getrandom]);

    table.because("Facts about the host that programs size themselves by");
    table.serve(uname, system::uname).repeatable();
    table.serve(sysinfo, system::sysinfo).repeatable();
    table.serve(sched_get_priority_max, scheduling::priority_max).repeatable();
    table.serve(sched_get_priority_min, scheduling::priority_min).repeatable();
}
