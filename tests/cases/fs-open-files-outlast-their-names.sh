# Descriptors keep working while thousands of others come and go, also deleted ones.
before() {
    mkdir dir; echo old >old
}
run() {
    /usr/bin/python3 -u - <<'EOF'
import os
open("new", "w").write("new")
held = {name: os.open(name, os.O_RDONLY) for name in ("old", "new", "dir")}
for name in "old", "new":
    os.unlink(name)
for number in range(3000):
    os.listdir("dir")
    held["dir"], old = os.dup(held["dir"]), held["dir"]
    os.close(old)
for name in "old", "new":
    os.fchmod(held[name], 0o600)
    link = f"/proc/self/fd/{held[name]}"
    print(oct(os.fstat(held[name]).st_mode), os.fstat(held[name]).st_nlink, open(link).read(), os.readlink(link)[-13:])
os.mkdir("sub", dir_fd=held["dir"])
print(os.listdir(held["dir"]), os.listdir(held["dir"]))
EOF
}
