# Without address randomisation a program's stack is the same each time. A container refuses that.
run() {
    /usr/bin/python3 -u - <<'EOF'
import ctypes, subprocess
libc = ctypes.CDLL(None)
def stack():
    return subprocess.check_output("grep stack /proc/self/maps", shell=True)
print(libc.personality(-1), libc.personality(0x40000), libc.personality(-1), stack() == stack())
EOF
}
