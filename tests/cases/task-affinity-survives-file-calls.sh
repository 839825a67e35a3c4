# Opening files and starting programs, from any thread, leaves every affinity mask as it was.
run() {
    cat >probe.py <<'END'
import os, subprocess, sys, threading

def masks():
    for _ in range(20):
        open(sys.argv[0]).close()
    status = [line for line in open("/proc/thread-self/status") if line.startswith("Cpus_allowed:")]
    open(sys.argv[0]).close()
    own = os.sched_getaffinity(0)
    open(sys.argv[0]).close()
    return status, own, subprocess.check_output(["nproc"])

print({repr(masks()) for _ in range(30)}, flush=True)
threading.Thread(target=lambda: (masks(), open(sys.argv[0]), os.execvp("nproc", ["nproc"]))).start()
END
    python3 probe.py
}
