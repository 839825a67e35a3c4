# Closing any descriptor of a POSIX queue ends the subscription, though the queue is open again.
run() {
    /usr/bin/python3 -u - <<'EOF'
import ctypes, os, signal, struct
libc = ctypes.CDLL(None)
name = b"/usrun-test-%d" % os.getpid()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
def open_queue():
    return libc.mq_open(name, os.O_CREAT | os.O_RDWR, 0o600, None)
def subscribe(queue):
    return libc.mq_notify(queue, struct.pack("qii48x", 0, signal.SIGUSR1, 0))
def is_told(queue):
    libc.mq_send(queue, b"x", 1, 0), libc.mq_receive(queue, bytes(8192), 8192, None)
    return signal.sigtimedwait([signal.SIGUSR1], 0) is not None

queue = open_queue()
subscribe(queue), os.close(queue)
print("reopened", is_told(queue := open_queue()))
subscribe(queue), os.close(open_queue())
print("another closed", is_told(queue))
subscribe(queue), open_queue()
print("another opened", is_told(queue))
subscribe(queue), os.close(queue)
print("free again", subscribe(open_queue()), libc.mq_unlink(name))
EOF
}
