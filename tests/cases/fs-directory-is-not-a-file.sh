# Reading a directory fails with EISDIR, and an O_PATH descriptor permits no I/O.
before() {
    mkdir dir; touch file
}
run() {
    /usr/bin/python3 -u - <<'EOF'
import errno, fcntl, itertools, os, subprocess, time
from concurrent import futures

def attempt(action, *args):
    try:
        return action(*args)
    except OSError as error:
        return errno.errorcode[error.errno]

folder, handle = os.open("dir", os.O_RDONLY), os.open("file", os.O_PATH)
print(attempt(os.read, folder, 1), attempt(os.write, folder, b"x"), attempt(os.fsync, folder))
print(attempt(os.read, handle, 1), attempt(os.fchmod, handle, 0), attempt(fcntl.flock, handle, fcntl.LOCK_SH))
# As in a thread pool, whichever threads open, ask and read.
pool = [futures.ThreadPoolExecutor(1) for _ in range(2)]
[thread.submit(int).result() for thread in pool]
for opener, asker, reader in itertools.product(pool, repeat=3):
    folder = opener.submit(os.open, "dir", os.O_RDONLY).result()
    time.sleep(0.01)
    asker.submit(os.fstat, folder).result()
    print(reader.submit(attempt, os.read, folder, 1).result())
    [thread.submit(os.close, os.dup(folder)).result() for thread in pool]
print(subprocess.run(["cat", "dir"], capture_output=True).stderr)
for call in "fs.readFileSync('dir')", "await fs.promises.readFile('dir')":
    subprocess.run(["node", "-e", f"(async () => {call})().catch((error) => console.log(error.code))"])
EOF
}
