#!/usr/bin/env python3
"""load.py USRUN: puts the network under load, against servers on the loopback, and prints figures.

Each check runs through the gateway and on the guest's own loopback. It takes a few minutes.
"""

import hashlib
import os
import random
import resource
import selectors
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

Place = tuple[str, int]
MIB = 1 << 20
STREAM_MIB, AT_ONCE, SHORT = 1024, 2000, 50_000
MEMORY_LIMIT_MIB, LEFTOVER_LIMIT_MIB = 64, 4
BLOCK = random.Random(1).randbytes(MIB)


def send_stream(sock: socket.socket) -> bytes:
    digest = hashlib.sha1()
    for number in range(STREAM_MIB):
        block = BLOCK[number:] + BLOCK[:number]
        digest.update(block)
        sock.sendall(block)
    sock.shutdown(socket.SHUT_WR)
    return digest.digest()


def read_stream(sock: socket.socket, slow: bool) -> bytes:
    digest, total = hashlib.sha1(), 0
    while chunk := sock.recv(MIB):
        digest.update(chunk)
        if slow and total // MIB != (total + len(chunk)) // MIB:
            time.sleep(0.005 if total // MIB % 256 else 1)
        total += len(chunk)
    return digest.digest()


def serve_one(sock: socket.socket, order: bytes) -> None:
    with sock:
        if order in b"uU":
            sock.sendall(read_stream(sock, slow=order == b"U"))
        elif order == b"d":
            digest = send_stream(sock)
            assert sock.makefile("rb").read() == digest
        elif order == b"z":
            for _ in range(STREAM_MIB):
                sock.sendall(BLOCK)
        elif order == b"s":
            time.sleep(20)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def serve(listener: socket.socket) -> None:
    """The first byte is an order: echo and stay, echo and close, upload, download or stall."""
    selector = selectors.DefaultSelector()
    selector.register(listener, selectors.EVENT_READ)
    while True:
        for key, _ in selector.select():
            sock = key.fileobj
            assert isinstance(sock, socket.socket)
            if sock is listener:
                selector.register(listener.accept()[0], selectors.EVENT_READ)
                continue
            order = sock.recv(1)
            if order in (b"e", b"c"):
                sock.sendall(order)
            if order != b"e":
                selector.unregister(sock)
            if order in (b"", b"c"):
                sock.close()
            elif order != b"e":
                threading.Thread(target=serve_one, args=(sock, order), daemon=True).start()


def start_server() -> int:
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    threading.Thread(target=serve, args=(listener,), name="server", daemon=True).start()
    return int(listener.getsockname()[1])


def order(place: Place, letter: bytes) -> socket.socket:
    sock = socket.create_connection(place, timeout=60)
    sock.sendall(letter)
    return sock


def streams(place: Place) -> None:
    for slow in False, True:
        with order(place, b"U" if slow else b"u") as sock:
            assert send_stream(sock) == sock.makefile("rb").read(), "the upload differs"
        with order(place, b"d") as sock:
            expected = hashlib.sha1()
            for number in range(STREAM_MIB):
                expected.update(BLOCK[number:] + BLOCK[:number])
            digest = read_stream(sock, slow)
            sock.sendall(digest)
            assert digest == expected.digest(), "the download differs"


def download(place: Place) -> None:
    buffer, total = bytearray(MIB), 0
    with order(place, b"z") as sock:
        sock.settimeout(None)
        while count := sock.recv_into(buffer):
            total += count
    assert total == STREAM_MIB * MIB


def at_once(place: Place) -> None:
    sockets = [order(place, b"e") for _ in range(AT_ONCE)]
    assert all(sock.recv(2) == b"e" for sock in sockets)


def short(place: Place) -> None:
    for _ in range(SHORT):
        with order(place, b"c") as sock:
            assert sock.makefile("rb").read() == b"c"


def beside_stalled(place: Place) -> None:
    stalled = [order(place, letter) for letter in [b"s", b"z"] * 10]
    for sock in stalled[::2]:
        sock.settimeout(0.05)
        try:
            sock.sendall(BLOCK * 32)
        except TimeoutError:
            continue
        raise AssertionError("the peer did not stall")
    with order(place, b"e") as sock:
        sock.settimeout(2)
        for _ in range(2000):
            assert sock.recv(2) == b"e"
            sock.sendall(b"e")
        # Closing with it unread would reset the connection.
        assert sock.recv(2) == b"e"


CHECKS = [download, streams, beside_stalled, at_once, short]


def guest(port: int) -> None:
    place = (socket.gethostbyname("load.test"), port) if port else ("127.0.0.1", start_server())
    print(flush=True)
    for line in sys.stdin:
        globals()[line.strip()](place)
        print(flush=True)


def usage(runner: int) -> tuple[int, float, float]:
    """The descriptors of the runner and the sentry, and their memory now and at its peak."""
    pids = [str(runner)]
    for task in Path(f"/proc/{runner}/task").iterdir():
        pids += (task / "children").read_text().split()
    lines = [line.split() for pid in pids for line in Path(f"/proc/{pid}/status").read_text().splitlines()]
    now, peak = (sum(int(line[1]) for line in lines if line[0] == name) / 1024 for name in ("RssAnon:", "VmHWM:"))
    return sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids), now, peak


def drive(usrun: str, way: str, port: int, folder: str) -> None:
    options = ["--allow-net", f"load.test:{port}", "--add-host", "load.test:127.0.0.1"] if port else []
    command = [usrun, "--discard", *options, "--", sys.executable, "load.py", "--guest", str(port)]
    environment = {"PATH": os.environ["PATH"], "HOME": folder, "USRUN_HOME": f"{folder}/state"}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=f"{folder}/project", env=environment) as child:
        assert child.stdin and child.stdout and child.stdout.readline()
        for check in CHECKS:
            before, start = usage(child.pid), time.monotonic()
            print(check.__name__, file=child.stdin, flush=True)
            assert child.stdout.readline(), f"{check.__name__} failed"
            seconds = time.monotonic() - start
            time.sleep(1)
            files, now, peak = usage(child.pid)
            print(f"{way:9}{check.__name__:15}{seconds:7.2f} s{files:6} descriptors{now:7.1f} MiB, peak {peak:.1f}")
            assert check is not streams or peak < MEMORY_LIMIT_MIB, "memory is not bounded"
            assert check is not short or files <= before[0] and now - before[1] < LEFTOVER_LIMIT_MIB, "a leak"
    assert child.returncode == 0


def thread_failed(failure: threading.ExceptHookArgs) -> None:
    # A peer that goes away in the middle of a stream is part of the plan.
    if not issubclass(failure.exc_type, OSError) or threading.current_thread().name == "server":
        traceback.print_exception(failure.exc_value)
        os._exit(1)


def main() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    threading.excepthook = thread_failed
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if sys.argv[1] == "--guest":
        return guest(int(sys.argv[2]))
    port, start = start_server(), time.monotonic()
    download(("127.0.0.1", port))
    print(f"{'native':9}{'download':15}{time.monotonic() - start:7.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        os.mkdir(f"{folder}/project")
        Path(f"{folder}/project/load.py").write_bytes(Path(__file__).read_bytes())
        drive(os.path.abspath(sys.argv[1]), "gateway", port, folder)
        drive(os.path.abspath(sys.argv[1]), "inside", 0, folder)


if __name__ == "__main__":
    main()
