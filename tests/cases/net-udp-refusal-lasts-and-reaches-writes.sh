# A refusal waits for whoever holds the socket, however late or busy, and fails one write unsent.
run() {
    /usr/bin/python3 -u - <<'EOF'
import errno, os, select, socket, subprocess, time

def attempt(call, *args):
    try:
        return call(*args)
    except OSError as error:
        return errno.errorcode[error.errno]

def refused():
    with socket.socket(type=socket.SOCK_DGRAM) as closed:
        closed.bind(("127.0.0.1", 0))
        client = socket.socket(type=socket.SOCK_DGRAM)
        client.connect(closed.getsockname())
    client.send(b"?")
    select.select([client], [], [])
    return client

for send in os.write, lambda fd, data: os.writev(fd, [data]):
    client = refused()
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(client.getpeername())
        print(attempt(send, client.fileno(), b"lost"), attempt(send, client.fileno(), b"sent"), server.recv(9))

client = refused()
time.sleep(1.2)
for _ in range(20000):
    os.getpid()
print("late", attempt(client.recv, 9))

client = refused()
print("child", subprocess.run(["cat"], stdin=client, capture_output=True).stderr)
client = socket.socket(type=socket.SOCK_DGRAM)
client.connect(refused().getpeername())
if os.fork() == 0:
    client.send(b"?")
    print("fork", attempt(client.recv, 9))
    os._exit(0)
os.wait()
EOF
}
