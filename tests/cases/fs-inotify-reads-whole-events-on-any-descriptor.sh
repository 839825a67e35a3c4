# No way to get or read an inotify descriptor splits an event, or leaves one behind.
run() {
    /usr/bin/python3 -u - <<'EOF'
import ctypes, errno, fcntl, os, resource
libc = ctypes.CDLL(None)
def check(name, watcher, read=os.read):
    libc.inotify_add_watch(watcher, b".", 0x100)
    os.mkdir(name + " is too long for a short buffer"), os.mkdir(name)
    try:
        print(name, len(read(watcher, 32)))
    except OSError as error:
        print(name, errno.errorcode[error.errno], len(read(watcher, 999)), os.get_inheritable(watcher))

check("dup", libc.dup(libc.inotify_init()))
check("fcntl", fcntl.fcntl(libc.inotify_init(), fcntl.F_DUPFD_CLOEXEC, 10))
check("readv", libc.inotify_init(), lambda fd, size: bytes(os.readv(fd, [bytearray(size), bytearray(1)])))
check("preadv", libc.inotify_init(), lambda fd, size: bytes(os.preadv(fd, [bytearray(size)], -1, os.RWF_HIPRI)))
if resource.getrlimit(resource.RLIMIT_NOFILE)[1] > 65535:
    watcher = libc.inotify_init()
    check("many", [os.dup(watcher) for _ in range(20)][-1])
resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
check("limited", libc.inotify_init())
print(resource.getrlimit(resource.RLIMIT_NOFILE))
EOF
}
