# fakeroot, which talks to its daemon over message queues, remembers owners and devices.
run() {
    fakeroot-sysv sh -ec 'touch file; chown 5:6 file; mknod null c 1 3; tar cf all.tar --mtime=@0 file null'
    TZ=UTC tar tvf all.tar --numeric-owner
}
