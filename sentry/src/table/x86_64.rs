//! The rows of the syscalls that x86-64 has and newer architectures lack. Most are old spellings.

use nix::errno::Errno::*;
use syscalls::Sysno::*;

use super::row::Builder;
use crate::syscalls::{
    attributes, clocks, directories, events, inotify, legacy, names, open, processes, status,
};

/// The segment bases that hold thread-local storage, and asking for or about processor features.
const PASSED_ARCH_PRCTLS: &[i32] =
    &[0x1002, 0x1001, 0x1003, 0x1004, 0x1011, 0x1021, 0x1022, 0x1023];

pub(super) fn add(table: &mut Builder) {
    table.because_of(ppoll);
    table.pass_blocking(&[poll, select, epoll_wait]);

    table.because_of(dup3);
    table.check(dup2, inotify::dup3).pass_unless_on(inotify::NUMBERS, &[]);

    table.because_of(eventfd2);
    table.serve(eventfd, events::eventfd);
    table.serve(epoll_create, events::epoll_create);

    table.because_of(tkill);
    table.serve(pipe, legacy::pipe);
    table.serve(pause, legacy::pause);
    table.serve(signalfd, legacy::signalfd);

    table.because_of(openat);
    table.serve(open, open::open);
    table.serve(creat, open::creat);

    table.because_of(mkdirat);
    table.serve(mkdir, names::mkdir);
    table.serve(mknod, names::mknod);
    table.serve(symlink, names::symlink);
    table.serve(link, names::link);
    table.serve(unlink, names::unlink);
    table.serve(rmdir, names::rmdir);
    table.serve(rename, names::rename);

    table.because_of(getdents64);
    table.serve(getdents, directories::getdents);

    table.because_of(inotify_init1);
    table.serve(inotify_init, inotify::inotify_init);

    table.because_of(statx);
    table.serve(stat, status::stat).repeatable();
    table.serve(lstat, status::lstat).repeatable();
    table.serve(access, status::access).repeatable();
    table.serve(readlink, status::readlink).repeatable();

    table.because_of(fchmodat);
    table.serve(chmod, attributes::chmod);
    table.serve(chown, attributes::chown);
    table.serve(lchown, attributes::lchown);
    table.serve(utime, attributes::utime);
    table.serve(utimes, attributes::utimes);
    table.serve(futimesat, attributes::futimesat);

    table.because_of(clone);
    table.check(fork, processes::fork).repeatable();
    table.check(vfork, processes::fork).repeatable();

    table.because("Only the caller's own segment bases and processor features pass");
    table.limit(arch_prctl, EINVAL).pass_values(0, PASSED_ARCH_PRCTLS);

    table.because_of(getpgid);
    table.serve(getpgrp, processes::getpgrp).repeatable();

    table.because_of(setitimer);
    table.pass(&[alarm]);

    table.because_of(gettimeofday);
    table.serve(time, clocks::time).repeatable();

    refusals(table);
}

#[rustfmt::skip]
fn refusals(table: &mut Builder) {
    table.because_of(reboot);
    table.refuse(EPERM, &[iopl, ioperm]);

    table.because_of(bpf);
    table.refuse(ENOSYS, &[modify_ldt]);

    table.because("Only the kernel's own probes make it");
    table.refuse(ENOSYS, &[uretprobe, uprobe]);

    table.because_of(nfsservctl);
    table.refuse(ENOSYS, &[
        uselib, ustat, sysfs, _sysctl, create_module, get_kernel_syms, query_module, getpmsg,
        putpmsg, afs_syscall, tuxcall, security, vserver, set_thread_area, get_thread_area,
        epoll_ctl_old, epoll_wait_old,
    ]);
}
