//! The table's rows that fail. Each errno is one that Linux itself can give, by configuration or
//! to an unprivileged caller, so that programs take the fallback they already have.

use nix::errno::Errno::*;
use syscalls::Sysno::*;

use super::Builder;

#[rustfmt::skip]
pub(super) fn add(table: &mut Builder) {
    table.because("Mounts and namespaces would change what paths and ids mean");
    table.refuse(EPERM, &[
        mount, umount2, pivot_root, chroot, unshare, setns, open_tree, open_tree_attr, move_mount,
        fsopen, fsconfig, fsmount, fspick, mount_setattr,
    ]);

    table.because("Reaches into other processes; the sentry is every task's tracer");
    table.refuse(EPERM, &[
        ptrace, process_vm_readv, process_vm_writev, process_madvise, process_mrelease,
        pidfd_getfd, kcmp, get_robust_list, move_pages, migrate_pages,
    ]);

    table.because("Administers the host");
    table.refuse(EPERM, &[
        reboot, kexec_load, kexec_file_load, init_module, finit_module, delete_module, swapon,
        swapoff, acct, syslog, vhangup, iopl, ioperm, sethostname, setdomainname, settimeofday,
        clock_settime, adjtimex, clock_adjtime, quotactl, quotactl_fd, fanotify_init, fanotify_mark,
    ]);

    table.because("A large kernel surface with a record of escapes, or one that acts unfiltered");
    table.refuse(ENOSYS, &[
        io_uring_setup, io_uring_enter, io_uring_register, io_setup, io_destroy, io_getevents,
        io_pgetevents, io_submit, io_cancel, bpf, perf_event_open, userfaultfd, add_key,
        request_key, keyctl, vmsplice, modify_ldt, memfd_secret, uretprobe, uprobe,
    ]);

    table.because("A second filter or domain would act on the stub and on the sentry's diversions");
    table.refuse(ENOSYS, &[
        seccomp, landlock_create_ruleset, landlock_add_rule, landlock_restrict_self,
        lsm_get_self_attr, lsm_set_self_attr, lsm_list_modules,
    ]);

    table.because("Its flags lie in memory, where the filter cannot read them; libc falls back");
    table.refuse(ENOSYS, &[clone3]);

    table.because("A file handle names a host file without a path");
    table.refuse(EOPNOTSUPP, &[name_to_handle_at, open_by_handle_at]);

    table.because("Message queues are named host-wide, and the sentry does not serve them");
    table.refuse(ENOSYS, &[
        msgget, msgsnd, msgrcv, msgctl, mq_open, mq_unlink, mq_timedsend, mq_timedreceive,
        mq_notify, mq_getsetattr,
    ]);

    table.because("Optional in Linux or newer than 5.19, so programs do without");
    table.refuse(ENOSYS, &[
        mbind, set_mempolicy, get_mempolicy, set_mempolicy_home_node, pkey_mprotect, pkey_free,
        mincore, mlock2, mlockall, munlockall, remap_file_pages, tee, cachestat, map_shadow_stack,
        mseal, futex_waitv, futex_wake, futex_wait, futex_requeue, statmount, listmount,
        setxattrat, getxattrat, listxattrat, removexattrat, file_getattr, file_setattr,
    ]);
    table.refuse(ENOSPC, &[pkey_alloc]);

    table.because("Obsolete, or never implemented on x86-64");
    table.refuse(ENOSYS, &[
        uselib, ustat, sysfs, _sysctl, create_module, get_kernel_syms, query_module, nfsservctl,
        getpmsg, putpmsg, afs_syscall, tuxcall, security, vserver, lookup_dcookie,
        set_thread_area, get_thread_area, epoll_ctl_old, epoll_wait_old,
    ]);
}
