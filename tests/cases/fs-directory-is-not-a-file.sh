# Reading a directory fails with EISDIR, and an O_PATH descriptor permits no I/O.
before() {
    mkdir dir; touch file
}
run() {
    /usr/bin/python3 -u - <<'EOF'
import errno, fcntl, os, subprocess

def attempt(action, *args):
    try:
        return action(*args)
    except OSError as error:
        return errno.errorcode[error.errno]

folder, handle = os.open("dir", os.O_RDONLY), os.open("file", os.O_PATH)
print(attempt(os.read, folder, 1), attempt(os.write, folder, b"x"), attempt(os.fsync, folder))
print(attempt(os.read, handle, 1), attempt(os.fchmod, handle, 0), attempt(fcntl.flock, handle, fcntl.LOCK_SH))
print(subprocess.run(["cat", "dir"], capture_output=True).stderr)
for call in "fs.readFileSync('dir')", "await fs.promises.readFile('dir')":
    subprocess.run(["node", "-e", f"(async () => {call})().catch((error) => console.log(error.code))"])
EOF
}
