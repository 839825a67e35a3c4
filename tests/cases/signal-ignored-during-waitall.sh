# A child's exit, which is ignored, does not cut a receive with MSG_WAITALL short.
run() {
    python3 - <<'END'
import socket, subprocess, threading
listener = socket.create_server(("127.0.0.1", 0))
tcp = socket.create_connection(listener.getsockname()), listener.accept()[0]
for sender, receiver in [socket.socketpair(), tcp]:
    sender.send(b"a")
    threading.Timer(0.4, sender.send, [b"bc"]).start()
    child = subprocess.Popen(["sleep", "0.1"])
    print(receiver.recv(3, socket.MSG_WAITALL), child.wait())
END
}
