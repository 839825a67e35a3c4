"""The blocking classes. Each call runs its asyncio twin on one thread that they all share."""

import asyncio
import functools
import os
import threading
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack

from ._sandbox import AsyncSandbox
from ._server import Server
from ._streams import AsyncCommand, AsyncForward, AsyncTerminal, AsyncTunnel, Closing
from ._types import Chunk, SandboxInfo, SandboxOptions

A = TypeVar("A")
C = TypeVar("C", bound=Closing)
Twin_co = TypeVar("Twin_co", covariant=True)
P = ParamSpec("P")
R = TypeVar("R")
W = TypeVar("W")

_loops: dict[int, asyncio.AbstractEventLoop] = {}
_starting = threading.Lock()


def _wait(work: Coroutine[Any, Any, R]) -> R:
    with _starting:
        # A forked child has no copy of the thread.
        if os.getpid() not in _loops:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="usrun", daemon=True).start()
    future = asyncio.run_coroutine_threadsafe(work, _loops[os.getpid()])
    try:
        return future.result()
    finally:
        # After a KeyboardInterrupt it is still under way.
        future.cancel()


class Blocking(Generic[Twin_co]):
    def __init__(self, twin: Twin_co) -> None:
        self._twin = twin


class BlockingClosing(Blocking[C]):
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _wait(self._twin.close())


def _wrapping(
    wrap: Callable[[R], W], method: Callable[Concatenate[A, P], Coroutine[Any, Any, R]]
) -> Callable[Concatenate[Blocking[A], P], W]:
    @functools.wraps(method)
    def call(self: Blocking[A], /, *args: P.args, **kwargs: P.kwargs) -> W:
        return wrap(_wait(method(self._twin, *args, **kwargs)))

    return call


def _blocking(
    method: Callable[Concatenate[A, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[Blocking[A], P], R]:
    return _wrapping(lambda result: result, method)


class Command(Blocking[AsyncCommand]):
    """A command that has been started."""

    wait = _blocking(AsyncCommand.wait)
    write = _blocking(AsyncCommand.write)
    close_stdin = _blocking(AsyncCommand.close_stdin)
    kill = _blocking(AsyncCommand.kill)

    def output(self) -> Iterator[Chunk]:
        """Its output as it comes, from where the last call left off, until it ends."""
        chunks = self._twin.output()

        async def take() -> Chunk | None:
            return await anext(chunks, None)

        # If it is left unfinished, the loop closes it once it is garbage.
        while chunk := _wait(take()):
            yield chunk


class Terminal(BlockingClosing[AsyncTerminal]):
    """A command on a terminal. Closing it hangs up."""

    send = _blocking(AsyncTerminal.send)
    receive = _blocking(AsyncTerminal.receive)
    resize = _blocking(AsyncTerminal.resize)
    wait = _blocking(AsyncTerminal.wait)
    close = _blocking(AsyncTerminal.close)


class Tunnel(BlockingClosing[AsyncTunnel]):
    """A TCP connection to a port inside."""

    send = _blocking(AsyncTunnel.send)
    send_eof = _blocking(AsyncTunnel.send_eof)
    receive = _blocking(AsyncTunnel.receive)
    close = _blocking(AsyncTunnel.close)


class Forward(BlockingClosing[AsyncForward]):
    """A port on this machine's loopback that leads to one inside."""

    close = _blocking(AsyncForward.close)

    @property
    def port(self) -> int:
        return self._twin.port


class Sandbox(BlockingClosing[AsyncSandbox]):
    """A sandbox, with the calls of `AsyncSandbox`. Threads may share it."""

    @staticmethod
    def create(server: Server | None = None, **options: Unpack[SandboxOptions]) -> "Sandbox":
        """Makes one on `server`, or on that of `Server.from_env`, or else on this machine."""
        return Sandbox(_wait(AsyncSandbox.create(server, **options)))

    @staticmethod
    def get(server: Server, name: str) -> "Sandbox":
        """Finds one that exists. Closing it does not delete it."""
        return Sandbox(_wait(AsyncSandbox.get(server, name)))

    @staticmethod
    def list_all(server: Server) -> list[SandboxInfo]:
        return _wait(AsyncSandbox.list_all(server))

    @property
    def name(self) -> str:
        return self._twin.name

    @property
    def server(self) -> Server:
        return self._twin.server

    def fork(self, name: str | None = None) -> "Sandbox":
        """Copies its files, and none of its processes, to a new sandbox."""
        return Sandbox(_wait(self._twin.fork(name)))

    info = _blocking(AsyncSandbox.info)
    run = _blocking(AsyncSandbox.run)
    start = _wrapping(Command, AsyncSandbox.start)
    terminal = _wrapping(Terminal, AsyncSandbox.terminal)
    connect = _wrapping(Tunnel, AsyncSandbox.connect)
    forward = _wrapping(Forward, AsyncSandbox.forward)
    read_bytes = _blocking(AsyncSandbox.read_bytes)
    read_text = _blocking(AsyncSandbox.read_text)
    write = _blocking(AsyncSandbox.write)
    remove = _blocking(AsyncSandbox.remove)
    list_folder = _blocking(AsyncSandbox.list_folder)
    upload = _blocking(AsyncSandbox.upload)
    download = _blocking(AsyncSandbox.download)
    changes = _blocking(AsyncSandbox.changes)
    patch = _blocking(AsyncSandbox.patch)
    checkpoint = _blocking(AsyncSandbox.checkpoint)
    checkpoints = _blocking(AsyncSandbox.checkpoints)
    rewind = _blocking(AsyncSandbox.rewind)
    commit = _blocking(AsyncSandbox.commit)
    stop = _blocking(AsyncSandbox.stop)
    delete = _blocking(AsyncSandbox.delete)
    close = _blocking(AsyncSandbox.close)
