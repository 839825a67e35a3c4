"""A sandbox, for asyncio. The blocking classes wrap this one."""

import asyncio
import io
import tempfile
from collections.abc import Sequence
from typing import IO, Any, Unpack
from urllib.parse import quote

from . import _archives
from ._archives import LocalPath
from ._errors import UsrunError
from ._http import Client
from ._server import Server, local_server
from ._streams import AsyncCommand, AsyncForward, AsyncTerminal, AsyncTunnel, Closing
from ._types import (
    Change,
    Checkpoint,
    CommandOptions,
    Commit,
    Entry,
    Result,
    Rewind,
    SandboxInfo,
    SandboxOptions,
    decode,
    decode_changes,
    with_exit_code,
)

SANDBOXES = "/v1/sandboxes"
HALF_OF_OUTPUT = 1 << 19

Args = str | Sequence[str]


def _command(args: Args, options: CommandOptions, **more: object) -> dict[str, Any]:
    unknown = options.keys() - CommandOptions.__annotations__.keys()
    if unknown:
        raise TypeError(f"a command has no option {min(unknown)!r}")
    return {
        "args": ["/bin/sh", "-c", args] if isinstance(args, str) else list(args),
        "env": dict(options.get("env") or {}),
        "cwd": options.get("cwd"),
        "user": options.get("user"),
        "timeout_seconds": options.get("timeout"),
        **more,
    }


class AsyncSandbox(Closing):
    """A sandbox. Get one from `create` or `get`.

    A command is a list of arguments, or a string for `/bin/sh`. A relative path starts at the
    project, `/workspace`.
    """

    def __init__(self, client: Client, info: SandboxInfo, is_owned: bool) -> None:
        self.name = info.name
        self.server = client.server
        self._client = client
        self._url = info.url
        self._is_owned = is_owned

    @staticmethod
    async def _open(server: Server, method: str, url: str, **body: Any) -> "AsyncSandbox":
        client = Client(server)
        try:
            info = decode(SandboxInfo, await client.call(method, url, **body))
        except BaseException:
            await client.close()
            raise
        return AsyncSandbox(client, info, is_owned=method == "POST")

    @staticmethod
    async def create(
        server: Server | None = None, **options: Unpack[SandboxOptions]
    ) -> "AsyncSandbox":
        """Makes one on `server`, or on that of `Server.from_env`, or else on this machine."""
        server = server or Server.from_env() or await asyncio.to_thread(local_server, options)
        return await AsyncSandbox._open(server, "POST", SANDBOXES, json=options)

    @staticmethod
    async def get(server: Server, name: str) -> "AsyncSandbox":
        """Finds one that exists. Closing it does not delete it."""
        return await AsyncSandbox._open(server, "GET", f"{SANDBOXES}/{quote(name, safe='')}")

    @staticmethod
    async def list_all(server: Server) -> list[SandboxInfo]:
        client = Client(server)
        try:
            reply = await client.call("GET", SANDBOXES)
        finally:
            await client.close()
        return [decode(SandboxInfo, one) for one in reply["sandboxes"]]

    async def _post(self, route: str, **fields: object) -> Any:
        return await self._client.call("POST", f"{self._url}/{route}", json=fields)

    async def info(self) -> SandboxInfo:
        return decode(SandboxInfo, await self._client.call("GET", self._url))

    async def run(
        self,
        args: Args,
        *,
        stdin: str = "",
        head: int = HALF_OF_OUTPUT,
        tail: int = HALF_OF_OUTPUT,
        **options: Unpack[CommandOptions],
    ) -> Result:
        """Runs a command to its end. Cancelling this kills it.

        Of a long stream it keeps `head` and `tail` bytes, 1 MiB at most, and marks the cut.
        """
        command = _command(args, options, stdin=stdin)
        query = {"head": head, "tail": tail}
        reply = await self._client.call("POST", f"{self._url}/run", query, json=command)
        return decode(Result, reply | with_exit_code(reply["exit"]))

    async def start(
        self,
        args: Args,
        *,
        open_stdin: bool = False,
        drop_output: bool = False,
        **options: Unpack[CommandOptions],
    ) -> AsyncCommand:
        """Starts a command. It blocks once 1 MiB of output is unread, unless that is dropped."""
        overflow = "drop" if drop_output else "wait"
        command = _command(args, options, open_stdin=open_stdin, overflow=overflow)
        return AsyncCommand(self._client, await self._start(command))

    async def _start(self, command: dict[str, Any]) -> str:
        started = await self._post("commands", **command)
        return f"{self._url}/commands/{started['id']}"

    async def terminal(
        self,
        args: Args = "command -v bash > /dev/null && exec bash || exec sh",
        *,
        rows: int = 24,
        columns: int = 80,
        **options: Unpack[CommandOptions],
    ) -> AsyncTerminal:
        """Starts a command, by default a shell, on a terminal."""
        size = {"rows": rows, "columns": columns}
        url = await self._start(_command(args, options, terminal=size))
        command = AsyncCommand(self._client, url)
        try:
            return AsyncTerminal(await self._client.websocket(f"{url}/attach"), command)
        except BaseException:
            await command.kill()
            raise

    async def connect(self, port: int) -> AsyncTunnel:
        """Connects to a TCP port on which a command listens."""
        return AsyncTunnel(await self._client.websocket(f"{self._url}/ports/{port:d}"))

    async def forward(self, port: int, local_port: int = 0) -> AsyncForward:
        """Leads a port of 127.0.0.1, by default a free one, to `port`. Any local user can use it."""
        forward = AsyncForward(lambda: self.connect(port))
        await forward._listen(local_port)
        return forward

    async def read_bytes(
        self, path: str, *, user: str | None = None, limit: int = 256 << 20
    ) -> bytes:
        """A regular file's content. One of more than `limit` bytes fails as `too_large`."""
        content = io.BytesIO()
        await self._fetch("file", content, limit, path=path, user=user)
        return content.getvalue()

    async def _fetch(self, route: str, file: IO[bytes], limit: int, **query: str | None) -> None:
        async with self._client.stream("GET", f"{self._url}/{route}", query) as reply:
            async for piece in reply.aiter_bytes():
                if file.tell() + len(piece) > limit:
                    raise UsrunError(f"{query['path']!r} is over {limit} bytes", "too_large")
                file.write(piece)

    async def read_text(self, path: str, *, user: str | None = None) -> str:
        return (await self.read_bytes(path, user=user)).decode()

    async def write(
        self, path: str, content: str | bytes, *, mode: int | None = None, user: str | None = None
    ) -> None:
        """Writes a file of up to 256 MiB, making the folders above it."""
        query = {"path": path, "user": user, "mode": None if mode is None else f"{mode:03o}"}
        await self._client.call("PUT", f"{self._url}/file", query, content=content)

    async def remove(self, path: str) -> None:
        """Removes a file or an empty folder."""
        await self._client.call("DELETE", f"{self._url}/file", {"path": path})

    async def list_folder(self, path: str = ".") -> list[Entry]:
        reply = await self._client.call("GET", f"{self._url}/folder", {"path": path})
        if reply["truncated"]:
            raise UsrunError(f"{path!r} has too many entries; list it by a command", "too_large")
        return [decode(Entry, entry) for entry in reply["entries"]]

    async def upload(self, local: LocalPath, path: str = ".", *, user: str | None = None) -> None:
        """Copies all that is in a folder of this machine, up to 1 GiB, into the folder `path`."""
        with tempfile.TemporaryFile() as file:
            await asyncio.to_thread(_archives.pack, local, file)
            content = _archives.read_pieces(file)
            query = {"path": path, "user": user}
            await self._client.call("PUT", f"{self._url}/archive", query, content=content)

    async def download(self, path: str, local: LocalPath, *, limit: int = 4 << 30) -> None:
        """Copies all that is in the folder `path`, up to `limit` bytes, into one on this machine."""
        with tempfile.TemporaryFile() as file:
            await self._fetch("archive", file, limit, path=path)
            await asyncio.to_thread(_archives.unpack, file, local)

    async def changes(self) -> list[Change]:
        return decode_changes((await self._client.call("GET", f"{self._url}/changes"))["changes"])

    async def patch(self) -> bytes:
        """Its changes to the project, for `git apply`."""
        async with self._client.stream("GET", f"{self._url}/changes.patch") as reply:
            return await reply.aread()

    async def checkpoint(self, name: str | None = None) -> Checkpoint:
        """Records the project's files. Only a checkpoint with a name is never thinned out."""
        return decode(Checkpoint, await self._post("checkpoints", name=name))

    async def checkpoints(self) -> list[Checkpoint]:
        reply = await self._client.call("GET", f"{self._url}/checkpoints")
        return [decode(Checkpoint, one) for one in reply["checkpoints"]]

    async def rewind(self, to: Checkpoint | int | str, *paths: str) -> Rewind:
        """Makes the project, or these paths of it, as at a checkpoint or at `"start"`."""
        point = to.id if isinstance(to, Checkpoint) else to
        return decode(Rewind, await self._post("rewind", to=point, paths=paths))

    async def fork(self, name: str | None = None) -> "AsyncSandbox":
        """Copies its files, and none of its processes, to a new sandbox."""
        body = {"name": name, "keep_running": True}
        return await AsyncSandbox._open(self.server, "POST", f"{self._url}/fork", json=body)

    async def commit(self, *, held: bool = False, force: bool = False) -> Commit:
        """Applies its changes to the project on the server, where other sandboxes see them."""
        reply = await self._post("commit", held=held, force=force, keep_running=True)
        remarks = [remark["text"] for remark in reply["git_remarks"]]
        return Commit(decode_changes(reply["applied"]), decode_changes(reply["remaining"]), remarks)

    async def stop(self) -> None:
        """Kills its processes and keeps its files. The next call starts it again."""
        await self._post("stop")

    async def delete(self) -> None:
        """Deletes it with all its changes."""
        self._is_owned = False
        await self._client.call("DELETE", self._url)

    async def close(self, *, keep: bool = False) -> None:
        """Deletes a sandbox that this object made, unless it is to be kept, and disconnects."""
        try:
            if self._is_owned and not keep:
                await self.delete()
        finally:
            self._is_owned = False
            await self._client.close()
