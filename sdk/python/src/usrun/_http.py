"""Requests and WebSockets to one server."""

import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import httpx
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidHandshake, InvalidStatus

from ._errors import UsrunError, refusal
from ._server import Server

CONNECT_TIMEOUT = 30
# The server closes a connection that has been idle for 30 s.
POOL = httpx.Limits(max_connections=None, keepalive_expiry=15)
# The most that the server takes in one message, or as one piece of input.
PIECE_SIZE = 1 << 20
BROKEN_OFF = (
    "the reply broke off: the connection was lost, the sandbox stopped, or a file in it is "
    "unreadable, lies too deep or shrank"
)


class Client:
    """Its connections belong to the event loop that first uses them."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self._headers = {"Authorization": f"Bearer {server.token}"}
        self._socket = server.url.removeprefix("unix:") if server.url.startswith("unix:") else None
        self._base = "http://usrun" if self._socket else server.url.rstrip("/")
        self._tls: ssl.SSLContext | None = None
        if self._base.startswith("https://"):
            self._tls = ssl.create_default_context(cafile=server.ca_file)
        elif not self._socket:
            raise UsrunError(f"{server.url!r} must start with https:// or unix:", "invalid")
        transport = None
        if self._socket:
            transport = httpx.AsyncHTTPTransport(uds=self._socket, verify=False, limits=POOL)
        self._http = httpx.AsyncClient(
            headers=self._headers,
            timeout=httpx.Timeout(None, connect=CONNECT_TIMEOUT),
            limits=POOL,
            verify=self._tls or False,
            transport=transport,
        )

    def _locate(self, url: str) -> str:
        """A server among several gives each sandbox a whole URL, which leads to that server."""
        if self._tls and url.startswith("https://"):
            return url
        return self._base + (url if url.startswith("/") else urlsplit(url).path)

    def _unreachable(self, error: Exception) -> UsrunError:
        return UsrunError(f"the connection to {self.server.url} failed: {error!r}")

    @asynccontextmanager
    async def stream(
        self, method: str, url: str, query: Mapping[str, Any] | None = None, **body: Any
    ) -> AsyncIterator[httpx.Response]:
        """`body` is `json` or `content`. A parameter that is None is left out."""
        given = {name: value for name, value in (query or {}).items() if value is not None}
        reply = None
        try:
            async with self._http.stream(method, self._locate(url), params=given, **body) as reply:
                if not reply.is_success:
                    raise refusal(reply.status_code, await reply.aread())
                yield reply
        except httpx.HTTPError as error:
            if reply is not None:
                raise UsrunError(BROKEN_OFF) from error
            raise self._unreachable(error) from error

    async def call(
        self, method: str, url: str, query: Mapping[str, Any] | None = None, **body: Any
    ) -> Any:
        """Returns the reply's JSON, if it has any."""
        async with self.stream(method, url, query, **body) as reply:
            return reply.json() if await reply.aread() else None

    async def websocket(self, url: str) -> ClientConnection:
        way: dict[str, Any] = {"ssl": self._tls}
        if self._socket:
            way = {"unix": True, "path": self._socket, "proxy": None}
        try:
            # The server answers no ping while the guest takes no input.
            return await connect(
                "ws" + self._locate(url).removeprefix("http"),
                additional_headers=self._headers,
                open_timeout=CONNECT_TIMEOUT,
                ping_interval=None,
                compression=None,
                **way,
            )
        except InvalidStatus as error:
            raise refusal(error.response.status_code, error.response.body) from None
        except (OSError, InvalidHandshake) as error:
            raise self._unreachable(error) from error

    async def close(self) -> None:
        await self._http.aclose()


def pieces(data: str | bytes) -> list[bytes]:
    data = data.encode() if isinstance(data, str) else data
    return [data[start : start + PIECE_SIZE] for start in range(0, len(data), PIECE_SIZE)]
