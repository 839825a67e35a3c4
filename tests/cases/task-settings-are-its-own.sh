# Limits, priority, affinity and clocks can be read and set, for the caller and for a child.
run() {
    /usr/bin/python3 -u - <<'EOF'
import os, resource, threading, time
reader, writer = os.pipe()
child = os.fork() or os.read(reader, 1) and os._exit(0)
resource.prlimit(child, resource.RLIMIT_NOFILE, (50, 60))
os.setpriority(os.PRIO_PROCESS, child, 19)
one = {min(os.sched_getaffinity(0))}
os.sched_setaffinity(child, one)
os.sched_setscheduler(child, os.SCHED_BATCH, os.sched_param(0))
print(resource.prlimit(child, resource.RLIMIT_NOFILE), os.getpriority(os.PRIO_PROCESS, child))
print(os.sched_getaffinity(child) == one, os.sched_getscheduler(child), os.sched_getscheduler(0))
print(os.getpgid(child) == os.getpgrp(), os.getsid(child) == os.getsid(0))
print(time.clock_gettime(time.pthread_getcpuclockid(threading.get_ident())) > 0, os.times().elapsed > 0)
os.write(writer, b"!")
thread = threading.Thread(target=lambda: (os.chdir("/"), os.umask(0o77)))
thread.start()
thread.join()
print(os.getcwd(), oct(os.umask(0)), os.wait()[1])
EOF
}
