# Readers in other processes see later writes, keep shared and separate offsets, and sleep on.
before() {
    echo 0123456789 >log
}
run() {
    /usr/bin/python3 -u - <<'EOF'
import ctypes, os, select, time
shared, separate = os.open("log", os.O_RDONLY), os.open("log", os.O_RDONLY)
os.read(shared, 2)
wake, waker = os.pipe()
if os.fork() == 0:
    poller = select.epoll()
    poller.register(wake, select.EPOLLIN)
    print("woken", ctypes.CDLL(None).epoll_wait(poller.fileno(), ctypes.create_string_buffer(16), 1, 10000))
    print(os.read(shared, 2), os.pread(separate, 20, 0), os.get_inheritable(shared))
    os._exit(0)
time.sleep(0.1)
os.write(os.open("log", os.O_WRONLY | os.O_APPEND), b"more")
os.write(waker, b"!")
os.wait()
print(os.read(shared, 20), os.read(separate, 3))
EOF
}
