# ACLs follow the mode, and a folder's default one, the host's too, takes the place of the umask.
before() {
    mkdir hosts; /usr/bin/python3 -c 'import os; os.setxattr("hosts", "system.posix_acl_default", bytes.fromhex("02000000" "01000700ffffffff" "04000700ffffffff" "20000100ffffffff"))'
}
run() {
    /usr/bin/python3 -u - <<'EOF'
import errno, os, struct
ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
def acl(*entries):
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
def attempt(action, *args):
    try:
        return action(*args)
    except OSError as error:
        return errno.errorcode[error.errno]
def show(path):
    lists = {name: os.getxattr(path, name).hex() for name in sorted(os.listxattr(path))}
    print(path, oct(os.stat(path).st_mode), lists)

plain = acl((1, 6, -1), (4, 4, -1), (32, 0, -1))
named = acl((1, 7, -1), (2, 6, 12345), (4, 5, -1), (16, 7, -1), (32, 0, -1))
os.mkdir("own")
os.setxattr("own", DEFAULT, named)
for folder in "own", "hosts":
    os.mkdir(f"{folder}/folder"); os.mkfifo(f"{folder}/fifo", 0o640); open(f"{folder}/file", "w")
    [show(f"{folder}/{name}") for name in (".", "folder", "fifo", "file")]
    os.removexattr(folder, DEFAULT); open(f"{folder}/later", "w"); show(f"{folder}/later")
os.chmod("own/file", 0o444); show("own/file")
os.setxattr("own/file", ACCESS, plain); show("own/file")
print(attempt(os.setxattr, "own/file", DEFAULT, plain), attempt(os.getxattr, "own/file", ACCESS))
print(attempt(os.setxattr, "own/file", ACCESS, plain[:-8]), attempt(os.removexattr, "own/file", ACCESS))
EOF
}
