# A watch reports each step of an editor's save under the name that the file had, and then ends.
before() {
    mkdir dir
    echo old >dir/file
}
run() {
    /usr/bin/python3 -u - <<'EOF'
import ctypes, errno, os, struct
libc = ctypes.CDLL(None, use_errno=True)
def call(name, *args):
    result = getattr(libc, "inotify_" + name)(*args)
    return result if result >= 0 else errno.errorcode[ctypes.get_errno()]

CLOSE_WRITE, MOVE, CREATE, DELETE, DELETE_SELF, IGNORED = 8, 0xC0, 0x100, 0x200, 0x400, 0x8000
fd = call("init1", os.O_CLOEXEC)
print(call("add_watch", fd, b"missing", CREATE), call("add_watch", 1, b"dir", CREATE))
print(call("add_watch", fd, b"dir", CLOSE_WRITE | MOVE | CREATE | DELETE | DELETE_SELF))
print(call("rm_watch", fd, 7), call("init1", 1))
with open("dir/draft", "w") as draft:
    draft.write("new")
os.rename("dir/draft", "dir/file")
os.unlink("dir/file")
os.rmdir("dir")
mask, data = 0, b""
while mask != IGNORED:
    data = data or os.read(fd, 4096)
    wd, mask, cookie, length = struct.unpack_from("iIII", data)
    print(wd, hex(mask), cookie != 0, data[16 : 16 + length].rstrip(b"\0"))
    data = data[16 + length :]
EOF
}
