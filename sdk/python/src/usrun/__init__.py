"""Unprivileged Linux sandboxes, on this machine or on a usrun server."""

from ._errors import UsrunError
from ._sandbox import AsyncSandbox
from ._server import Server
from ._streams import AsyncCommand, AsyncForward, AsyncTerminal, AsyncTunnel
from ._sync import Command, Forward, Sandbox, Terminal, Tunnel
from ._types import (
    Change,
    Checkpoint,
    Chunk,
    CommandOptions,
    Commit,
    Entry,
    Exit,
    Limits,
    RegistryAuth,
    Result,
    Rewind,
    SandboxInfo,
    SandboxOptions,
)

__all__ = [
    "AsyncCommand",
    "AsyncForward",
    "AsyncSandbox",
    "AsyncTerminal",
    "AsyncTunnel",
    "Change",
    "Checkpoint",
    "Chunk",
    "Command",
    "CommandOptions",
    "Commit",
    "Entry",
    "Exit",
    "Forward",
    "Limits",
    "RegistryAuth",
    "Result",
    "Rewind",
    "Sandbox",
    "SandboxInfo",
    "SandboxOptions",
    "Server",
    "Terminal",
    "Tunnel",
    "UsrunError",
]
