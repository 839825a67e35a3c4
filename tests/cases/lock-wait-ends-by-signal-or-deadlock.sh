# A wait for a lock ends with a handled signal, and a cycle of waits is EDEADLK.
before() {
    touch file
}
run() {
    /usr/bin/python3 -u - <<'EOF'
import ctypes, errno, fcntl, os, signal, time
libc = ctypes.CDLL(None, use_errno=True)
one, two = os.open("file", os.O_RDWR), os.open("file", os.O_RDWR)
fcntl.flock(one, fcntl.LOCK_EX)
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
print(libc.flock(two, fcntl.LOCK_EX), errno.errorcode[ctypes.get_errno()])
signal.setitimer(signal.ITIMER_REAL, 0)

def cross(own, other, ready, go):
    fcntl.lockf(one, fcntl.LOCK_EX, 1, own)
    os.write(ready, b"!")
    os.read(go, 1)
    try:
        fcntl.lockf(one, fcntl.LOCK_EX, 1, other)
        os._exit(0)
    except OSError as error:
        os._exit(error.errno)

first, second = os.pipe(), os.pipe()
os.fork() or cross(0, 1, first[1], second[0])
os.fork() or cross(1, 0, second[1], first[0])
print(sorted(os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(2)))
EOF
}
