"""Makes seeded, senseless socket calls: nonsense.py PORT, where site.test:PORT is a mock server.

Run it only in a sandbox. Its addresses are the sandbox's own, its name server's and the mock's.
"""

import contextlib
import random
import socket
import sys

chance = random.Random(4)
KINDS = [(1, 1, 0), (1, 2, 0), (1, 5, 0), (2, 1, 0), (2, 2, 0), (2, 2, 1), (10, 1, 0), (10, 2, 0), (10, 2, 58), (16, 3, 0)]
SITE = (socket.gethostbyname("site.test"), int(sys.argv[1]))
OPENINGS = [b"", b"\x16\x03\x01\x00", b"GET / HTTP/1.1\r\n", b"\x08\0", b"\x80\0", b"\x14\0\0\0\x12\0", b"ab\1\0\0\1\0\0\0\0\0\0"]


def fresh() -> socket.socket:
    family, kind, protocol = chance.choice(KINDS)
    return socket.socket(family, kind | socket.SOCK_NONBLOCK, protocol)


def address(sock: socket.socket) -> str | tuple[str | int, int]:
    port = chance.randrange(3)
    return chance.choice({
        1: ["", "\0a", "\0b", "file", "."],
        2: [("127.0.0.1", port), ("0.0.0.0", port), ("198.18.0.2", port), ("198.18.0.1", 53), SITE],
        10: [("::1", port), ("::", port), ("::ffff:127.0.0.1", port), ("::ffff:0.0.0.0", port)],
        16: [(0, 0), (7, 1)],
    }[sock.family])  # fmt: skip


def noise() -> bytes:
    return chance.choice(OPENINGS) + chance.randbytes(chance.choice([0, 1, 4, 16, 40, 65500]))


def option() -> tuple[int, int]:
    return chance.choice([0, 1, 6, 41, 58, 270]), chance.randrange(70)


def misuse(slot: int) -> None:
    sock = sockets[slot]
    with contextlib.suppress(OSError):
        chance.choice([
            lambda: sockets.__setitem__(slot, fresh()),
            lambda: sock.bind(address(sock)),
            lambda: sock.connect(address(sock)),
            lambda: sock.connect(address(sock)),
            lambda: sock.listen(chance.randrange(2)),
            lambda: sockets.__setitem__(chance.randrange(len(sockets)), accepted := sock.accept()[0]) or accepted.setblocking(False),
            lambda: sock.send(noise()),
            lambda: sock.sendto(noise(), address(sock)),
            lambda: sock.sendmsg([noise()], [(*option(), noise()[:8])]),
            lambda: sock.recvmsg(chance.randrange(99), chance.randrange(64), chance.choice([0, 1, 2, 32])),
            lambda: chance.random() < 0.2 and sock.shutdown(chance.randrange(3)),
            lambda: sock.setsockopt(*option(), noise()[:32]),
            lambda: sock.getsockopt(*option(), 1 + chance.randrange(32)),
        ])()  # fmt: skip


sockets = [fresh() for _ in range(24)]
for _ in range(6000):
    misuse(chance.randrange(len(sockets)))
