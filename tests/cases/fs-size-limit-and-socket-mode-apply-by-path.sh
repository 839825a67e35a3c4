# `truncate` minds `ulimit -f`, and a socket gives its mode to the name that it binds.
run() {
    /usr/bin/python3 -u - <<'EOF'
import errno, os, resource, signal, socket
signal.signal(signal.SIGXFSZ, lambda *_: print("signal"))
open("file", "w").truncate(9000)
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
for size in 8000, 8001, 0, 4096:
    try:
        os.truncate("file", size)
    except OSError as error:
        print(errno.errorcode[error.errno])
    print(os.stat("file").st_size)

server = socket.socket(socket.AF_UNIX)
os.fchmod(server.fileno(), 0o660)
server.bind("socket")
print(oct(os.stat("socket").st_mode))
EOF
}
