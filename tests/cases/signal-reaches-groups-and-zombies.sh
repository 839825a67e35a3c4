# Signals find a process group, also one whose founder is gone, and a zombie still exists.
run() {
    /usr/bin/python3 -u - <<'EOF'
import errno, os, select, signal, time

def attempt(pid, number):
    try:
        os.kill(pid, number)
        return "ok"
    except OSError as error:
        return errno.errorcode[error.errno]

def member(group):
    pid = os.fork() or time.sleep(10) or os._exit(0)
    os.setpgid(pid, group or pid)
    return pid

founder = member(0)
second = member(founder)
print(attempt(-founder, signal.SIGSTOP), [os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1]) for pid in (founder, second)])
print(attempt(-founder, signal.SIGCONT), os.WIFCONTINUED(os.waitpid(second, os.WCONTINUED)[1]))
os.kill(founder, signal.SIGKILL)
os.waitid(os.P_PID, founder, os.WEXITED | os.WNOWAIT)
print(attempt(founder, 0), open(f"/proc/{founder}/stat").read().split()[2], str(founder) in os.listdir("/proc"))
pidfd = os.pidfd_open(founder)
print(select.select([pidfd], [], [], 5)[0] == [pidfd], os.waitid(os.P_PIDFD, pidfd, os.WEXITED).si_status)
print(attempt(founder, 0), attempt(-founder, signal.SIGTERM), os.wait()[1], attempt(-founder, 0))
EOF
}
