# Duplicates share their offset across a copy-up, and separate opens at the same place do not.
before() {
    printf aabbccddee >file; printf aabbccddee >sent
}
run() {
    /usr/bin/python3 -u - <<'EOF'
import os, socket
one, separate = os.open("file", os.O_RDONLY), os.open("file", os.O_RDONLY)
twin = os.dup(one)
os.read(one, 2); os.read(separate, 2)
open("file", "a").write("x")
print(os.read(one, 2), os.read(twin, 2), os.read(separate, 2))

sender, receiver = socket.socketpair()
travelling = os.open("sent", os.O_RDONLY)
socket.send_fds(sender, [b"!"], [travelling]); os.close(travelling)
os.write(os.open("sent", os.O_WRONLY), b"XX")
print(os.read(socket.recv_fds(receiver, 1, 1)[1][0], 4))
EOF
}
