# A failed exec leaves no descriptor and no blocked signal; descriptors can be executed.
run() {
    /usr/bin/python3 -u - <<'EOF'
import errno, os, shutil, signal

def attempt(action):
    try:
        action()
    except OSError as error:
        print(errno.errorcode[error.errno], os.dup(0), signal.pthread_sigmask(signal.SIG_BLOCK, []))

attempt(lambda: os.execv("/bin/true", ["true", "x" * 33 * os.sysconf("SC_PAGESIZE")]))
shutil.copy("/bin/echo", "echo")
with open("echo", "ab"):
    attempt(lambda: os.execv("./echo", ["echo"]))
memory = os.memfd_create("program")
os.write(memory, open("/bin/echo", "rb").read())
for name, fd in ("file", os.open("echo", os.O_PATH)), ("memory", memory):
    os.fork() or os.execve(fd, ["echo", name], {})
    os.wait()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
os.execv("/bin/grep", ["grep", "SigBlk", "/proc/self/status"])
EOF
}
