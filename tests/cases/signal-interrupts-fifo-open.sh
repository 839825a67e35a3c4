# A signal ends the wait for a FIFO's other end, and the abandoned open is no reader.
before() {
    mkfifo fifo
}
run() {
    /usr/bin/python3 -u - <<'EOF'
import ctypes, errno, os, signal
libc = ctypes.CDLL(None, use_errno=True)
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
print(libc.open(b"fifo", os.O_RDONLY), errno.errorcode[ctypes.get_errno()])
print(libc.pause(), errno.errorcode[ctypes.get_errno()])
signal.setitimer(signal.ITIMER_REAL, 0)
print(libc.open(b"fifo", os.O_WRONLY | os.O_NONBLOCK), errno.errorcode[ctypes.get_errno()])
EOF
}
