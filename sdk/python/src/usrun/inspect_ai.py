"""The sandbox type `usrun` for Inspect. Installing the package registers it."""

import asyncio
import errno
import json
import secrets
import shlex
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, Unpack, cast, overload

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from . import AsyncCommand, AsyncSandbox, CommandOptions, SandboxOptions, UsrunError

# A request may have 1 MiB, so longer arguments travel in a script.
MAX_INLINE_ARGS = 512 << 10
LONGEST_TIMEOUT = 604_800


@contextmanager
def _as_inspect_expects(path: str | None = None) -> Iterator[None]:
    try:
        yield
    except UsrunError as error:
        if error.errno:
            raise OSError(getattr(errno, error.errno, errno.EIO), str(error), path) from error
        if error.code == "forbidden":
            raise SandboxUserUnsupportedError(str(error)) from error
        if error.code == "invalid" and "/etc/passwd" in str(error):
            raise SandboxUserUnsupportedError(str(error)) from error
        if error.code in ("unreachable", "unavailable", "quota", "not_found"):
            raise SandboxUnavailableError(str(error)) from error
        raise


async def _feed(command: AsyncCommand, data: str | bytes) -> None:
    try:
        await command.write(data)
        await command.close_stdin()
    except UsrunError as error:
        # A command need not read all of its input.
        if error.code != "conflict":
            await command.kill()
            raise


@sandboxenv(name="usrun")
class UsrunSandboxEnvironment(SandboxEnvironment):
    """A sandbox for each sample. Its config is a TOML file with the options of `create`."""

    def __init__(self, sandbox: AsyncSandbox) -> None:
        super().__init__()
        self.sandbox = sandbox

    @classmethod
    def config_files(cls) -> list[str]:
        return ["usrun-sandbox.toml"]

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        if not isinstance(config, str | None):
            raise TypeError("the config of a usrun sandbox is the path of a TOML file")
        text = await asyncio.to_thread(Path(config).read_text) if config else ""
        options = cast(SandboxOptions, tomllib.loads(text))
        return {"default": cls(await AsyncSandbox.create(**options))}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        with anyio.CancelScope(shield=True):
            for environment in environments.values():
                await environment.as_type(UsrunSandboxEnvironment).sandbox.close()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        seconds = min(timeout or LONGEST_TIMEOUT, LONGEST_TIMEOUT)
        options = CommandOptions(cwd=cwd, env=env, user=user, timeout=seconds)
        with _as_inspect_expects():
            if len(json.dumps(cmd)) <= MAX_INLINE_ARGS:
                return await self._execute(cmd, input, **options)
            script = f"/tmp/usrun-{secrets.token_hex(8)}"
            await self.sandbox.write(script, f"exec {shlex.join(cmd)}", mode=0o600, user=user)
            try:
                return await self._execute(["/bin/sh", script], input, **options)
            finally:
                with suppress(UsrunError):
                    await self.sandbox.remove(script)

    async def _execute(
        self, args: list[str], stdin: str | bytes | None, **options: Unpack[CommandOptions]
    ) -> ExecResult[str]:
        command = await self.sandbox.start(args, open_stdin=bool(stdin), **options)
        feeding = asyncio.create_task(_feed(command, stdin)) if stdin else None
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        streams = {"stdout": bytearray(), "stderr": bytearray(), "gap": bytearray()}
        try:
            async for chunk in command.output():
                streams[chunk.stream] += chunk.data
                del streams[chunk.stream][:-limit]
            if feeding:
                await feeding
        except BaseException:
            if feeding:
                feeding.cancel()
            with anyio.CancelScope(shield=True), suppress(UsrunError):
                await command.kill()
            raise
        end = await command.wait()
        stdout = streams["stdout"].decode(errors="replace")
        stderr = streams["stderr"].decode(errors="replace")
        if end.killed_by == "timeout":
            raise SandboxTimeoutError("the command timed out", stdout + stderr, reason="command")
        if end.error and end.exit_code == 126:
            raise PermissionError(end.error)
        code = 125 if end.exit_code is None else end.exit_code
        return ExecResult(code == 0, code, stdout, stderr + (end.error or ""))

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        with _as_inspect_expects(file):
            await self.sandbox.write(file, contents, user=user)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        try:
            with _as_inspect_expects(file):
                content = await self.sandbox.read_bytes(file, user=user, limit=limit)
        except UsrunError as error:
            if error.code != "too_large":
                raise
            limit_text = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
            raise OutputLimitExceededError(limit_text, None) from error
        return content.decode() if text else content
