//! The table's rows that fail. Where Linux itself can refuse the call, by age, by configuration or
//! to an unprivileged caller, the errno is the same, so that programs take their usual fallback.

use nix::errno::Errno::*;
use syscalls::Sysno::*;

use super::row::Builder;

#[rustfmt::skip]
pub(super) fn add(table: &mut Builder) {
    table.because("A mount, a namespace or a new root would change what paths and ids mean");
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
        swapoff, acct, syslog, vhangup, sethostname, setdomainname, settimeofday,
        clock_settime, adjtimex, clock_adjtime, quotactl, quotactl_fd,
    ]);

    table.because("Would watch the host's files and mounts; inotify is served in its place");
    table.refuse(EPERM, &[fanotify_init, fanotify_mark]);

    table.because("A large kernel surface with a record of escapes, or one that acts unfiltered");
    table.refuse(ENOSYS, &[
        io_uring_setup, io_uring_enter, io_uring_register, io_setup, io_destroy, io_getevents,
        io_pgetevents, io_submit, io_cancel, bpf, perf_event_open, userfaultfd, add_key,
        request_key, keyctl, vmsplice, memfd_secret,
    ]);

    table.because("A second filter or domain would act on the stub and on injected calls");
    table.refuse(ENOSYS, &[
        seccomp, landlock_create_ruleset, landlock_add_rule, landlock_restrict_self,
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

    table.because("Linux can be built without NUMA policies, so programs do without");
    table.refuse(ENOSYS, &[mbind, set_mempolicy, get_mempolicy, set_mempolicy_home_node]);

    table.because("Not every processor has protection keys, so programs do without");
    table.refuse(ENOSPC, &[pkey_alloc]);
    table.refuse(ENOSYS, &[pkey_mprotect, pkey_free]);

    table.because("Newer than Linux 5.19, so programs do without");
    table.refuse(ENOSYS, &[
        cachestat, map_shadow_stack, mseal, futex_wake, futex_wait, futex_requeue, statmount,
        listmount, lsm_get_self_attr, lsm_set_self_attr, lsm_list_modules, setxattrat, getxattrat,
        listxattrat, removexattrat, file_getattr, file_setattr,
    ]);

    table.because(
        "Seldom used, and left out so that at most 100 syscalls reach the host; a program that needs it fails",
    );
    table.refuse(ENOSYS, &[tee, mincore, mlock2, mlockall, munlockall, futex_waitv]);

    table.because("Obsolete, or never implemented for 64-bit programs");
    table.refuse(ENOSYS, &[nfsservctl, lookup_dcookie, remap_file_pages]);
}
