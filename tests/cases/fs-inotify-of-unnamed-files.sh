# Each of many O_TMPFILE files is opened and closed, and nothing else.
run() {
    /usr/bin/python3 -u - <<'EOF'
import collections, ctypes, os, struct, time
libc = ctypes.CDLL(None)
MODIFY, ATTRIB, CLOSE_WRITE, OPEN, CREATE = 2, 4, 8, 0x20, 0x100
os.mkdir("dir")
fd = libc.inotify_init1(0)
libc.inotify_add_watch(fd, b"dir", MODIFY | ATTRIB | CLOSE_WRITE | OPEN | CREATE)
for _ in range(100):
    os.close(os.open("dir", os.O_TMPFILE | os.O_WRONLY))
    time.sleep(0.001)
os.mkdir("dir/end")
masks, data = collections.Counter(), b""
while not any(mask & CREATE for mask in masks):
    data = data or os.read(fd, 4096)
    _, mask, _, length = struct.unpack_from("iIII", data)
    masks[mask] += 1
    data = data[16 + length :]
print(masks[OPEN], masks[ATTRIB], masks[MODIFY])
EOF
}
