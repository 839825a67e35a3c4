# FIONREAD and one read cover all queued events, however many, and a short buffer splits none.
run() {
    /usr/bin/python3 -u - <<'EOF'
import ctypes, errno, fcntl, os, select, struct, termios, threading
libc = ctypes.CDLL(None)
def attempt(size):
    try:
        return len(os.read(watcher, size))
    except OSError as error:
        return errno.errorcode[error.errno]
def queued():
    return struct.unpack("i", fcntl.ioctl(watcher, termios.FIONREAD, bytes(4)))[0]

watcher = libc.inotify_init1(os.O_NONBLOCK)
libc.inotify_add_watch(watcher, b".", 0x104)
for number in range(2000):
    os.symlink("x", str(number))
print(queued(), attempt(20), attempt(70), queued(), attempt(1 << 20), attempt(100), queued())
for _ in range(3):
    os.chmod("case.sh", 0o644)
print("merged", attempt(1000))
os.set_blocking(watcher, True)
threading.Timer(0.05, os.mkdir, ["late"]).start()
print("waited", attempt(1000))

waiter = select.epoll()
waiter.register(watcher, select.EPOLLIN)
os.rmdir("late"); os.mkdir("later")
print("polled", len(waiter.poll(5)))
os.close(watcher)
os.mkdir("last")
print("closed", waiter.poll(0))

# Other descriptors with such numbers are read as ever.
reader, writer = os.pipe()
os.write(writer, b"abc")
watcher = os.dup2(reader, 1010)
print(queued(), attempt(2))
EOF
}
