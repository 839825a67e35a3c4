"""What calls take and return."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T", bound="DataclassInstance")

Killer = Literal["timeout", "memory", "disk", "request", "stop"]


class Limits(TypedDict, total=False):
    """Bounds on all of a sandbox's processes together. Sizes are in bytes."""

    memory: int
    pids: int
    cpus: float
    disk: int


class RegistryAuth(TypedDict):
    """A login at an image's registry. The server does not keep it."""

    username: str
    password: str


class SandboxOptions(TypedDict, total=False):
    """The fields of `POST /v1/sandboxes`."""

    name: str
    project: str
    template: str
    image: str
    registry_auth: RegistryAuth
    env: Mapping[str, str]
    allow_net: Sequence[str]
    deny_net: Sequence[str]
    limits: Limits


class CommandOptions(TypedDict, total=False):
    """`timeout` is in seconds, by default an hour. `user` is `USER[:GROUP]`, by default root."""

    env: Mapping[str, str] | None
    cwd: str | None
    user: str | None
    timeout: float | None


@dataclass(frozen=True)
class Exit:
    """How a command ended."""

    exit_code: int | None
    """As a shell gives it, so 128 + N after signal N. None if it could not be started at all."""
    killed_by: Killer | None
    error: str | None
    """Why it never started, or why the sandbox ended under it."""


@dataclass(frozen=True)
class Result(Exit):
    """A command's end and its output."""

    stdout: str
    stderr: str
    truncated: bool


@dataclass(frozen=True)
class Chunk:
    """A piece of a command's output. A `gap` stands for output that was dropped."""

    stream: Literal["stdout", "stderr", "gap"]
    data: bytes


@dataclass(frozen=True)
class SandboxInfo:
    name: str
    url: str
    state: Literal["running", "stopped"]
    project: str | None
    image: str | None
    workdir: str
    limits_reached: list[str]
    created: datetime


@dataclass(frozen=True)
class Entry:
    """One entry of a folder. `mode` is in octal."""

    name: str
    kind: Literal["file", "directory", "symlink", "other"]
    size: int
    mode: str
    modified: datetime
    target: str | None


@dataclass(frozen=True)
class Change:
    """A changed path of the project. `hold` says why a plain commit leaves it."""

    path: str
    status: Literal["added", "modified", "deleted", "type_changed", "renamed"]
    renamed_from: str | None
    hold: str | None
    mark: str | None


@dataclass(frozen=True)
class Commit:
    applied: list[Change]
    remaining: list[Change]
    git_remarks: list[str]


@dataclass(frozen=True)
class Checkpoint:
    id: int
    name: str | None
    time: datetime


@dataclass(frozen=True)
class Rewind:
    """`undo` is the checkpoint that has the project as it was before."""

    to: int
    undo: int
    files: int


def decode(kind: type[T], reply: Mapping[str, Any]) -> T:
    """Leaves out the fields that a later server has added."""
    values = {field.name: reply[field.name] for field in fields(kind)}
    times = (field.name for field in fields(kind) if field.type is datetime)
    return kind(**values | {name: datetime.fromisoformat(values[name]) for name in times})


def decode_changes(replies: list[dict[str, Any]]) -> list[Change]:
    return [decode(Change, reply | {"renamed_from": reply["from"]}) for reply in replies]


def with_exit_code(ending: dict[str, Any]) -> dict[str, Any]:
    signal = ending["signal"]
    return ending | {"exit_code": ending["code"] if signal is None else 128 + signal}
