# A refused datagram ends any kind of wait, also one that began before it, and a read takes it once.
run() {
    /usr/bin/python3 -u - <<'EOF'
import os, select, signal, socket, threading, time

def refused_client():
    with socket.socket(type=socket.SOCK_DGRAM) as closed:
        closed.bind(("127.0.0.1", 0))
        client = socket.socket(type=socket.SOCK_DGRAM)
        client.connect(closed.getsockname())
    return client

idle, _ = os.pipe()

def by_poll(client):
    waiter = select.poll()
    waiter.register(idle, select.POLLIN)
    waiter.register(client, select.POLLIN)
    return [(fd == client.fileno(), events) for fd, events in waiter.poll(20_000)]

def by_select(client):
    return [[it is client for it in ready] for ready in select.select([idle, client], [], [idle], 20)]

def by_epoll(client):
    waiter = select.epoll()
    waiter.register(idle, select.EPOLLIN)
    waiter.register(client, select.EPOLLIN | select.EPOLLET)
    return [(fd == client.fileno(), events) for fd, events in waiter.poll(20)], waiter.poll(0)

def read(client):
    try:
        return os.read(client.fileno(), 9)
    except OSError as error:
        return type(error).__name__

def send_later(client):
    time.sleep(0.05)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGCHLD)
    time.sleep(0.05)
    client.send(b"?")

for wait in by_poll, by_select, by_epoll, read:
    for is_late in False, True:
        client = refused_client()
        if is_late:
            threading.Thread(target=send_later, args=[client]).start()
        else:
            client.send(b"?")
        found = wait(client)
        client.setblocking(False)
        print(wait.__name__, found, read(client), read(client))
EOF
}
