"""What goes on after the call that began it: commands, terminals and connections to ports."""

import asyncio
import base64
import json
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from typing import Any, Self

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed, ConnectionClosedOK

from ._errors import UsrunError
from ._http import PIECE_SIZE, Client, pieces
from ._types import Chunk, Exit, decode, with_exit_code


class Closing:
    """Closed at the end of `async with`."""

    async def close(self) -> None:
        raise NotImplementedError

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class AsyncCommand:
    """A command that has been started."""

    def __init__(self, client: Client, url: str) -> None:
        self._client = client
        self._url = url
        self._position = 0
        self._exit: Exit | None = None

    async def output(self) -> AsyncGenerator[Chunk, None]:
        """Its output as it comes, from where the last call left off, until it ends."""
        query = {"encoding": "base64", "from": self._position}
        async with self._client.stream("GET", f"{self._url}/output", query) as reply:
            async for line in reply.aiter_lines():
                event = json.loads(line)
                self._position = event.get("next", self._position)
                if event["type"] == "exit":
                    self._exit = decode(Exit, with_exit_code(event["exit"]))
                elif event["type"] in ("stdout", "stderr", "gap"):
                    yield Chunk(event["type"], base64.b64decode(event.get("data", "")))

    async def wait(self) -> Exit:
        """Waits for its end, and drops the output that has not been read."""
        while self._exit is None:
            async for _ in self.output():
                pass
        return self._exit

    async def write(self, data: str | bytes) -> None:
        """Writes to its standard input, which `open_stdin` has left open."""
        for piece in pieces(data):
            await self._client.call("POST", f"{self._url}/input", content=piece)

    async def close_stdin(self) -> None:
        await self._client.call("POST", f"{self._url}/input", {"close": True})

    async def kill(self, signal: str = "SIGKILL") -> None:
        """Signals its process group, unless it has ended."""
        try:
            await self._client.call("POST", f"{self._url}/signal", json={"signal": signal})
        except UsrunError as error:
            if error.code not in ("conflict", "not_found"):
                raise


class ByteSocket(Closing):
    """Bytes both ways on a WebSocket."""

    def __init__(self, socket: ClientConnection) -> None:
        self._socket = socket
        self._last_event: dict[str, Any] | None = None

    async def send(self, data: str | bytes) -> None:
        for piece in pieces(data):
            await self._send(piece)

    async def _send(self, message: str | bytes) -> None:
        try:
            await self._socket.send(message)
        except ConnectionClosed as error:
            raise UsrunError("the other side has ended", "conflict") from error

    async def receive(self) -> bytes:
        """The next bytes, or none at the end."""
        while self._last_event is None:
            try:
                message = await self._socket.recv()
            except ConnectionClosedOK:
                break
            except ConnectionClosed as error:
                raise UsrunError(f"the connection broke off: {error}") from error
            if isinstance(message, bytes):
                return message
            event = json.loads(message)
            if event["type"] == "error":
                raise UsrunError(event["message"], event["code"])
            if event["type"] in ("exit", "eof"):
                self._last_event = event
        return b""

    async def close(self) -> None:
        # The server's answer comes only after all that is still unread.
        async def drain() -> None:
            with suppress(ConnectionClosed, RuntimeError):
                async for _ in self._socket:
                    pass

        await asyncio.gather(self._socket.close(), drain())


class AsyncTerminal(ByteSocket):
    """A command on a terminal. Closing it hangs up."""

    def __init__(self, socket: ClientConnection, command: AsyncCommand) -> None:
        super().__init__(socket)
        self._command = command

    async def resize(self, rows: int, columns: int) -> None:
        await self._send(json.dumps({"type": "resize", "rows": rows, "columns": columns}))

    async def wait(self) -> Exit:
        """Waits for its end, and drops the output that has not been read."""
        while await self.receive():
            pass
        if self._last_event is None:
            return await self._command.wait()
        return decode(Exit, with_exit_code(self._last_event["exit"]))

    async def close(self) -> None:
        await self._command.kill("SIGHUP")
        await super().close()


class AsyncTunnel(ByteSocket):
    """A TCP connection to a port inside."""

    async def send_eof(self) -> None:
        """Ends this direction. The other stays open."""
        await self._send(json.dumps({"type": "eof"}))


class AsyncForward(Closing):
    """A port on this machine's loopback that leads to one inside."""

    port: int

    def __init__(self, connect: Callable[[], Awaitable[AsyncTunnel]]) -> None:
        self._connect = connect
        self._relays: set[asyncio.Task[None]] = set()

    async def _listen(self, port: int) -> None:
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", port)
        self.port = self._server.sockets[0].getsockname()[1]

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        relay = asyncio.create_task(self._relay(reader, writer))
        self._relays.add(relay)
        relay.add_done_callback(self._relays.discard)

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async def pass_in(tunnel: AsyncTunnel) -> None:
            while data := await reader.read(PIECE_SIZE):
                await tunnel.send(data)
            await tunnel.send_eof()

        try:
            async with await self._connect() as tunnel, asyncio.TaskGroup() as group:
                group.create_task(pass_in(tunnel))
                while data := await tunnel.receive():
                    writer.write(data)
                    await writer.drain()
                writer.write_eof()
        except* (UsrunError, OSError) as errors:
            logging.getLogger("usrun").info("a forwarded connection failed: %r", errors.exceptions)
        finally:
            writer.close()

    async def close(self) -> None:
        self._server.close()
        for relay in self._relays:
            relay.cancel()
        await asyncio.gather(*self._relays, return_exceptions=True)
