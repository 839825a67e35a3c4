# Record locks split, name their owner, and end with a close or an exit.
before() {
    echo data >file
}
run() {
    /usr/bin/python3 -u - <<'EOF'
import errno, fcntl, os, struct

def ask(start, length):
    if os.fork() == 0:
        query = struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, start, length, 0)
        answer = fcntl.fcntl(os.open("file", os.O_RDONLY), fcntl.F_GETLK, query)
        kind, _, start, length, pid = struct.unpack("hhqqi4x", answer)
        print(kind, start, length, pid == os.getppid())
        os._exit(0)
    os.wait()

reader = os.open("file", os.O_RDONLY)
try:
    fcntl.lockf(reader, fcntl.LOCK_EX)
except OSError as error:
    print(errno.errorcode[error.errno])
fcntl.lockf(reader, fcntl.LOCK_SH)
fcntl.lockf(reader, fcntl.LOCK_UN, 10, 5)
ask(0, 1), ask(5, 10), ask(14, 2)
os.close(reader)
again = os.open("file", os.O_RDWR)
ask(0, 0)
if os.fork() == 0:
    fcntl.lockf(again, fcntl.LOCK_EX)
    os._exit(0)
os.wait()
fcntl.lockf(again, fcntl.LOCK_EX | fcntl.LOCK_NB)
ask(0, 0)
EOF
}
