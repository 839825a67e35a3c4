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

    table.because("A task can have only one tracer, which is the sentry");
    table.refuse(EPERM, &[ptrace]);

    table.because("Can read or change another process's memory or descriptors");
    table.refuse(EPERM, &[
        process_vm_readv, process_vm_writev, process_madvise, process_mrelease,
        pidfd_getfd, kcmp, get_robust_list, move_pages, migrate_pages,
    ]);

    table.because("Administers the host");
    table.refuse(EPERM, &[
        reboot, kexec_load, kexec_file_load, init_module, finit_module, delete_module, swapon,
        swapoff, acct, syslog, vhangup, sethostname, setdomainname, settimeofday,
        clock_settime, quotactl, quotactl_fd,
    ]);

    table.because("Can set the host's clock, and the filter cannot tell that from a query");
    table.refuse(EPERM, &[adjtimex, clock_adjtime]);

    table.because("Would watch the host's files and mounts; inotify is served in its place");
    table.refuse(EPERM, &[fanotify_init, fanotify_mark]);

    table.because("Its requests open files and sockets without passing the filter");
    table.refuse(ENOSYS, &[io_uring_setup, io_uring_enter, io_uring_register]);

    table.because("The kernel's keyrings hold the user's secrets, and are shared with the host");
    table.refuse(ENOSYS, &[add_key, request_key, keyctl]);

    table.because("A large kernel surface, or a common tool of kernel exploits");
    table.refuse(ENOSYS, &[bpf, perf_event_open, userfaultfd, vmsplice]);

    table.because("A second filter or domain would act on the stub and on injected calls");
    table.refuse(ENOSYS, &[
        seccomp, landlock_create_ruleset, landlock_add_rule, landlock_restrict_self,
    ]);

    table.because("Its flags lie in memory, where the filter cannot read them; libc falls back");
    table.refuse(ENOSYS, &[clone3]);

    table.because("A file handle names a host file without a path");
    table.refuse(EOPNOTSUPP, &[name_to_handle_at, open_by_handle_at]);

    table.because("Left out to keep the host's surface small; Linux can be built without it too");
    table.refuse(ENOSYS, &[
        io_setup, io_destroy, io_getevents, io_pgetevents, io_submit, io_cancel, mbind,
        set_mempolicy, get_mempolicy, set_mempolicy_home_node, memfd_secret,
    ]);

    table.because("Left out to keep the host's surface small; many processors lack protection keys");
    table.refuse(ENOSPC, &[pkey_alloc]);
    table.refuse(ENOSYS, &[pkey_mprotect, pkey_free]);

    table.because("Not implemented; it is newer than Linux 6.1, so programs fall back on older calls");
    table.refuse(ENOSYS, &[
        cachestat, map_shadow_stack, mseal, futex_wake, futex_wait, futex_requeue, statmount,
        listmount, lsm_get_self_attr, lsm_set_self_attr, lsm_list_modules, setxattrat, getxattrat,
        listxattrat, removexattrat, file_getattr, file_setattr,
    ]);

    table.because(
        "Seldom used, and left out so that at most 100 syscalls reach the host; a program that needs it fails",
    );
    table.refuse(ENOSYS, &[tee, mlock2, mlockall, munlockall, futex_waitv]);

    table.because("Obsolete, or never implemented for 64-bit programs");
    table.refuse(ENOSYS, &[nfsservctl, lookup_dcookie, remap_file_pages]);
}
