# A process with no descriptor to spare, and a library that is in use, see later writes too.
before() {
    printf old >file
    echo 'char *text(void) { return "old text"; }' | gcc -shared -fPIC -x c -o library.so -
}
run() {
    /usr/bin/python3 -u - <<'EOF'
import ctypes, mmap, os, resource
def attempt(call, *args):
    try:
        return call(*args)
    except (OSError, ValueError) as error:
        return type(error).__name__
library = ctypes.CDLL("./library.so")
library.text.restype = ctypes.c_char_p
file = os.dup2(os.open("file", os.O_RDONLY), 50)
view = mmap.mmap(file, 0, prot=mmap.PROT_READ)
(ready, tell), (wait, wake) = os.pipe(), os.pipe()
if (child := os.fork()) == 0:
    resource.setrlimit(resource.RLIMIT_NOFILE, (2, 3))
    os.write(tell, b"!"), os.read(wait, 1)
    print(view[:], os.read(file, 3), library.text(), attempt(os.dup, 0))
    if os.fork() == 0:
        print(resource.getrlimit(resource.RLIMIT_NOFILE), attempt(resource.setrlimit, resource.RLIMIT_NOFILE, (3, 2)))
        os._exit(0)
    os.wait(), os._exit(0)
os.read(ready, 1)
print([line for line in open(f"/proc/{child}/limits") if "open files" in line])
os.write(os.open("file", os.O_WRONLY), b"new")
os.pwrite(os.open("library.so", os.O_WRONLY), b"new", open("library.so", "rb").read().index(b"old text"))
os.write(wake, b"!")
print(os.wait()[1])
EOF
}
