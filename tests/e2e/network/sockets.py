"""Socket behaviour that must be the same natively and in a sandbox: sockets.py CASE prints it."""

import ctypes
import errno
import fcntl
import os
import select
import signal
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from socket import AF_INET6, AF_UNIX, SOCK_DGRAM, SOCK_SEQPACKET, SOL_SOCKET

ANY_PORT = ("127.0.0.1", 0)
libc = ctypes.CDLL(None, use_errno=True)


def outcome(action: Callable[..., object], *args: object) -> object:
    try:
        return action(*args)
    except OSError as error:
        return errno.errorcode[error.errno]


def connection() -> tuple[socket.socket, socket.socket]:
    with socket.create_server(ANY_PORT) as listener:
        client = socket.create_connection(listener.getsockname())
        return client, listener.accept()[0]


def bound(kind: int = socket.SOCK_STREAM) -> socket.socket:
    sock = socket.socket(type=kind)
    sock.bind(ANY_PORT)
    return sock


def half_close() -> None:
    client, server = connection()
    client.sendall(b"ask")
    client.shutdown(socket.SHUT_WR)
    print(server.recv(2, socket.MSG_PEEK), server.makefile("rb").read(), outcome(client.send, b"more"))
    server.sendall(b"answer")
    server.close()
    print(client.recv(6, socket.MSG_WAITALL), client.recv(9))


def resets() -> None:
    client, server = connection()
    server.setsockopt(SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    server.close()
    print(outcome(client.recv, 9), outcome(client.send, b"late"), outcome(client.getpeername))
    client, server = connection()
    client.sendall(b"unread")
    select.select([server], [], [])
    server.close()
    print(outcome(client.recv, 9))
    client, server = connection()
    client.sendall(bytes(200_000))
    server.recv(199_999, socket.MSG_WAITALL)
    server.recv(1, socket.MSG_PEEK)
    server.close()
    print(outcome(client.recv, 9))
    listener = socket.create_server(ANY_PORT)
    client = socket.create_connection(listener.getsockname())
    listener.close()
    print(outcome(client.recv, 9))


def data_outlives_its_sender() -> None:
    data = os.urandom(3 << 20)
    listener = socket.create_server(ANY_PORT)
    if os.fork() == 0:
        socket.create_connection(listener.getsockname()).sendall(data)
        os._exit(0)
    reader, received = listener.accept()[0], bytearray()
    while chunk := reader.recv(1 << 16):
        received += chunk
        time.sleep(0.001)
    print(received == data)


def sendfile_and_splice() -> None:
    data, (first, second), (third, last) = os.urandom(3 << 20), connection(), connection()
    with open("payload", "wb") as file:
        file.write(data)

    def send() -> None:
        with first, open("payload", "rb") as file:
            first.sendfile(file)

    def relay() -> None:
        reader, writer = os.pipe()
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 1 << 20)
        while left := os.splice(second.fileno(), writer, 1 << 20):
            while left:
                select.select([], [third], [])
                left -= os.splice(reader, third.fileno(), left)
        third.close()

    for job in send, relay:
        threading.Thread(target=job).start()
    print(last.makefile("rb").read() == data)


def refusal_and_retry() -> None:
    target, client = bound(), socket.socket()
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print([outcome(client.connect, target.getsockname()) for _ in range(2)])
    eager = socket.socket()
    eager.setblocking(False)
    print(outcome(eager.connect, target.getsockname()))
    poll = select.poll()
    poll.register(eager, select.POLLOUT)
    print(poll.poll()[0][1], [eager.getsockopt(SOL_SOCKET, socket.SO_ERROR) for _ in range(2)])
    target.listen()
    print([outcome(client.connect, target.getsockname()) for _ in range(2)])
    print(client.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY), client.get_inheritable())


def edges_registered_before_connect() -> None:
    listener, client, epoll = socket.create_server(ANY_PORT), socket.socket(), select.epoll()
    client.setblocking(False)
    epoll.register(client, select.EPOLLIN | select.EPOLLOUT | select.EPOLLRDHUP | select.EPOLLET)
    epoll.poll(0)
    print(outcome(client.connect, listener.getsockname()), epoll.poll()[0][1])
    server = listener.accept()[0]
    for message in b"one", b"two":
        server.sendall(message)
        while not epoll.poll()[0][1] & select.EPOLLIN:
            pass
        print(client.recv(9), outcome(client.recv, 9))
    server.close()
    while not epoll.poll()[0][1] & select.EPOLLRDHUP:
        pass
    print(client.recv(9))


def backlog() -> None:
    listener = socket.create_server(ANY_PORT, backlog=1)
    clients = [socket.socket() for _ in range(3)]
    for client in clients:
        client.setblocking(False)
        client.connect_ex(listener.getsockname())
        print(outcome(lambda client=client: bool(client.getpeername())))
    print(select.select([], clients[2:], [], 0.1)[1], outcome(clients[2].connect, listener.getsockname()))
    accepted = [listener.accept() for _ in clients]
    print([source for _, source in accepted] == [client.getsockname() for client in clients])


def long_backlog() -> None:
    listener = socket.create_server(ANY_PORT, backlog=450)
    clients = [socket.create_connection(listener.getsockname()) for _ in range(450)]
    listener.setblocking(False)
    count = 0
    while select.select([listener], [], [], 0)[0]:
        listener.accept()[0].close()
        count += 1
    print(count == len(clients), outcome(listener.accept))


def port_sharing() -> None:
    def bind(address: tuple[str, int], *options: int) -> socket.socket:
        sock = socket.socket()
        for option in options:
            sock.setsockopt(SOL_SOCKET, option, 1)
        sock.bind(address)
        return sock

    def try_bind(address: tuple[str, int], *options: int) -> object:
        return outcome(lambda: bind(address, *options).close())

    first = bind(ANY_PORT, socket.SO_REUSEADDR)
    address = first.getsockname()
    print(try_bind(address), try_bind(address, socket.SO_REUSEADDR), try_bind(("127.0.0.2", address[1])))
    first.listen()
    print(try_bind(address, socket.SO_REUSEADDR), outcome(first.bind, ANY_PORT))
    first.close()
    print(try_bind(address), try_bind(("192.0.2.1", 0)))
    twins = [bind(address, socket.SO_REUSEPORT) for _ in range(2)]
    for twin in twins:
        twin.listen()
    clients = [socket.create_connection(address) for _ in range(64)]
    print(len(select.select(twins, [], [], 0)[0]), len(clients))


def dual_stack() -> None:
    for v6_only in False, True:
        listener = socket.create_server(("::1" if v6_only else "::", 0), family=AF_INET6, dualstack_ipv6=not v6_only)
        for host in "::1", "127.0.0.1":
            client = outcome(socket.create_connection, (host, listener.getsockname()[1]))
            print(client if isinstance(client, str) else listener.accept()[1][0])


def timeouts_and_signals() -> None:
    brief = struct.pack("ll", 0, 50_000)
    listener, datagram = socket.create_server(ANY_PORT), bound(SOCK_DGRAM)
    for sock in listener, datagram:
        sock.setsockopt(SOL_SOCKET, socket.SO_RCVTIMEO, brief)
    print(outcome(listener.accept), outcome(datagram.recvfrom, 9))
    client = socket.create_connection(listener.getsockname())
    print(outcome(listener.accept()[0].recv, 9), outcome(client.recv, 9))
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
    idle, silent = socket.create_server(ANY_PORT), bound(SOCK_DGRAM)
    print(libc.accept(idle.fileno(), None, None), ctypes.get_errno())
    name, length = ctypes.create_string_buffer(16), ctypes.c_int(16)
    print(libc.recvfrom(silent.fileno(), name, 9, 0, name, ctypes.byref(length)), ctypes.get_errno())
    signal.setitimer(signal.ITIMER_REAL, 0)
    threading.Timer(0.05, idle.shutdown, [socket.SHUT_RDWR]).start()
    print(outcome(idle.accept))


def unconnected() -> None:
    for sock in socket.socket(), socket.create_server(ANY_PORT), socket.socket(AF_UNIX):
        print(outcome(sock.recv, 1), outcome(sock.send, b"x"), outcome(sock.getpeername))
    print(outcome(socket.socket().shutdown, socket.SHUT_WR), outcome(socket.socket().accept))
    print(outcome(bound(SOCK_DGRAM).send, b"x"), outcome(bound(SOCK_DGRAM).listen))
    print(outcome(socket.socket().getsockopt, socket.IPPROTO_TCP, 9999), outcome(socket.socket, AF_UNIX, 4))


def datagram_sources() -> None:
    server, senders = bound(SOCK_DGRAM), [bound(SOCK_DGRAM) for _ in range(4)]
    server.setsockopt(socket.IPPROTO_IP, 8, 1)  # IP_PKTINFO
    names = [sender.getsockname() for sender in senders]
    for sender, message in zip(senders, [b"plain", b"", b"far too long", b"last"]):
        sender.sendto(message, server.getsockname())
    print(os.read(server.fileno(), 9))
    for flags in socket.MSG_PEEK, 0, 0, 0:
        data, control, result_flags, source = server.recvmsg(4, 64, flags)
        print(data, control, result_flags, names.index(source))
    print(outcome(senders[0].sendto, bytes(65508), names[1]))
    server.connect(names[0])
    senders[1].sendto(b"stranger", server.getsockname())
    senders[0].sendto(b"peer", server.getsockname())
    print(server.recv(9), os.write(server.fileno(), b"back"), senders[0].recvfrom(9)[0])
    senders[0].close()
    server.send(b"gone")
    print(outcome(server.recvfrom, 9))


def datagram_readers_in_parallel() -> None:
    server, mismatches = bound(SOCK_DGRAM), []

    def serve() -> None:
        while (received := server.recvfrom(16))[0]:
            mismatches.extend([received] if int(received[0]) != received[1][1] else [])
            server.sendto(b"ok", received[1])

    threads = [threading.Thread(target=serve) for _ in range(4)]
    for thread in threads:
        thread.start()
    clients = [bound(SOCK_DGRAM) for _ in range(8)]
    for _ in range(25):
        for client in clients:
            client.sendto(b"%d" % client.getsockname()[1], server.getsockname())
        for client in clients:
            client.recv(9)
    for thread in threads:
        clients[0].sendto(b"", server.getsockname())
    for thread in threads:
        thread.join()
    print(mismatches)


def many_messages() -> None:
    server, client = bound(SOCK_DGRAM), bound(SOCK_DGRAM)
    client.connect(server.getsockname())
    buffers = [ctypes.create_string_buffer(b"%d" % n * 8) for n in range(4)]
    names = [ctypes.create_string_buffer(16) for _ in buffers]
    vectors = [(ctypes.c_size_t * 2)(ctypes.addressof(b), 2 + n) for n, b in enumerate(buffers)]

    def headers(name_size: int) -> ctypes.Array[ctypes.c_size_t]:
        rows = [[name_size and ctypes.addressof(n), name_size, ctypes.addressof(v), 1, 0, 0, 0, 0] for n, v in zip(names, vectors)]
        return (ctypes.c_size_t * 32)(*(word for row in rows for word in row))

    sent, received = headers(0), headers(16)
    print(libc.sendmmsg(client.fileno(), sent, 3, 0), sent[7::8])
    ctypes.memset(buffers[1], 0, 8)
    print(libc.recvmmsg(server.fileno(), received, 4, 0x10000, None), received[7::8], buffers[1].value)
    print([struct.unpack_from("!H", name, 2)[0] == client.getsockname()[1] for name in names])


def unix_connections() -> None:
    for kind, name in (socket.SOCK_STREAM, f"socket{os.getpid()}"), (SOCK_SEQPACKET, f"\0usrun{os.getpid()}"):
        listener, client = socket.socket(AF_UNIX, kind), socket.socket(AF_UNIX, kind)
        print(outcome(client.connect, name), listener.bind(name), outcome(client.connect, name))
        print(outcome(socket.socket(AF_UNIX, kind).bind, name), listener.listen(0), client.bind(""))
        client.connect(name)
        eager = socket.socket(AF_UNIX, kind | socket.SOCK_NONBLOCK)
        print(outcome(eager.connect, name))
        server, source = listener.accept()
        print(source == client.getsockname(), client.getpeername() == server.getsockname())
        credentials = struct.unpack("iII", server.getsockopt(SOL_SOCKET, socket.SO_PEERCRED, 12))
        print(credentials == (os.getpid(), os.geteuid(), os.getegid()))
        reader, writer = os.pipe()
        socket.send_fds(client, [b"fd"], [writer])
        os.write(socket.recv_fds(server, 9, 1)[1][0], b"through")
        listener.close()
        print(os.read(reader, 9), outcome(eager.connect, name))


def unix_datagrams() -> None:
    server, client = socket.socket(AF_UNIX, SOCK_DGRAM), socket.socket(AF_UNIX, SOCK_DGRAM)
    name = f"mailbox{os.getpid()}"
    server.bind(name)
    server.setsockopt(SOL_SOCKET, socket.SO_PASSCRED, 1)
    reader, writer = os.pipe()
    client.sendmsg([b"fd"], [(SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", writer))], 0, name)
    data, (credentials, rights), _, source = server.recvmsg(9, 128)
    os.write(struct.unpack("i", rights[2])[0], b"through")
    print(data, source, struct.unpack("iII", credentials[2])[0] == os.getpid(), os.read(reader, 9))
    print(outcome(socket.socket(AF_UNIX).connect, name), client.getsockopt(SOL_SOCKET, socket.SO_TYPE))

    def flood() -> None:
        with client:
            for number in range(600):
                client.sendto(b"%d" % number, name)
            client.connect(name)
            for number in range(600, 1500):
                client.send(b"%d" % number)

    threading.Thread(target=flood).start()
    time.sleep(0.2)
    print(all(int(server.recv(9)) == number for number in range(1500)))
    server.close()
    print(outcome(socket.socket(AF_UNIX, SOCK_DGRAM).sendto, b"late", name))


def loopback_interface() -> None:
    print(socket.if_nametoindex("lo"), socket.if_indextoname(1), socket.if_nameindex()[0])
    listener = socket.create_server(ANY_PORT)
    with open("/proc/net/tcp") as table:
        rows = [row.split() for row in table]
    print([(row[1][:8], row[3]) for row in rows if row[9] == str(os.fstat(listener.fileno()).st_ino)])


globals()[sys.argv[1]]()
