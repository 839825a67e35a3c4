# Threads name each other, a raised out-of-memory score is inherited, and parents lead to the top.
run() {
    /usr/bin/python3 -u - <<'EOF'
import errno, os, subprocess, threading
done = threading.Event()
thread = threading.Thread(target=done.wait)
thread.start()
comm = f"/proc/self/task/{thread.native_id}/comm"
os.write(os.open(comm, os.O_RDWR), b"helper")
print(open(comm).read(), open("/proc/self/comm").read())
done.set()
try:
    os.write(os.open(f"/proc/{os.getppid()}/comm", os.O_WRONLY), b"not mine")
except OSError as error:
    print(errno.errorcode[error.errno])
with open("/proc/self/oom_score_adj", "w") as score:
    score.write("1000")
print(subprocess.check_output(["cat", "/proc/self/oom_score_adj"]))
for parent_of in (lambda pid: open(f"/proc/{pid}/stat").read().rsplit(")")[-1].split()[1],
                  lambda pid: open(f"/proc/{pid}/status").read().split("PPid:")[1].split()[0]):
    pid = os.getpid()
    print(int(parent_of(pid)) == os.getppid())
    while pid:
        pid = int(parent_of(pid))
EOF
}
