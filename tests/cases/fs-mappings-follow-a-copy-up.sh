# Mappings of an existing file show later writes, in any process, but for pages of their own.
before() {
    for name in shared private closed; do printf 'old old' >$name; done
    head -c 12288 /dev/zero | tr "\0" a >pages
}
run() {
    /usr/bin/python3 -u - <<'EOF'
import ctypes, mmap, os, resource
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
def view(name, flags):
    file = os.open(name, os.O_RDONLY)
    address = libc.mmap(None, 7, mmap.PROT_READ, flags, file, ctypes.c_long(0))
    if name == "closed":
        os.close(file)
    return lambda: ctypes.string_at(address, 7)
views = [view("shared", mmap.MAP_SHARED), view("private", mmap.MAP_PRIVATE), view("closed", mmap.MAP_SHARED)]
print([read() for read in views])
wait, wake = os.pipe()
if os.fork() == 0:
    os.read(wait, 1)
    print("child", [read() for read in views])
    os._exit(0)
for name in "shared", "private", "closed":
    os.write(os.open(name, os.O_WRONLY), b"new")
os.write(wake, b"!"); os.wait()
print([read() for read in views])

# Also with a descriptor above the soft limit.
high = os.dup2(os.open("pages", os.O_RDONLY), 100)
pages = mmap.mmap(high, 0, mmap.MAP_PRIVATE)
pages[4096] = ord("X")
resource.setrlimit(resource.RLIMIT_NOFILE, (50, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
os.write(os.open("pages", os.O_WRONLY), b"b" * 12288)
print(pages[::2048], os.read(high, 1), resource.getrlimit(resource.RLIMIT_NOFILE)[0])
EOF
}
