# F_GETFL gives O_PATH and its flags, also at a site that has been patched.
run() {
    /usr/bin/python3 - <<'EOF'
import fcntl, os
kinds = [os.O_PATH, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_APPEND, os.O_RDONLY | os.O_NONBLOCK]
fds = [os.open(".", flags) for flags in kinds] + [os.open("case.sh", os.O_WRONLY | os.O_APPEND)]
print({tuple(fcntl.fcntl(fd, fcntl.F_GETFL) for fd in fds) for _ in range(100)})
EOF
}
