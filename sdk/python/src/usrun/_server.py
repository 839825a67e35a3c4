"""Where sandboxes run: on a server that is named, or on one that this process starts."""

import json
import os
import secrets
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ._errors import UsrunError
from ._types import SandboxOptions


@dataclass(frozen=True)
class Server:
    """A usrun server at `https://HOST:PORT` or `unix:PATH`.

    `ca_file` holds the authorities to trust in place of the system's.
    """

    url: str
    token: str = field(repr=False)
    ca_file: str | None = None

    @staticmethod
    def from_env() -> "Server | None":
        """The one in USRUN_URL, USRUN_TOKEN and USRUN_CA_FILE, if there is one."""
        url, token = os.environ.get("USRUN_URL"), os.environ.get("USRUN_TOKEN")
        if url and not token:
            raise UsrunError("USRUN_URL is set, so set USRUN_TOKEN too", "unauthenticated")
        return Server(url, token, os.environ.get("USRUN_CA_FILE")) if url and token else None


class Local(NamedTuple):
    server: Server
    process: subprocess.Popen[str]


_local: dict[str, Local] = {}
_starting = threading.Lock()


def local_server(options: SandboxOptions) -> Server:
    """A private server that grants just what `options` ask for. Equal grants share one."""
    grants = {"allow_net": options.get("allow_net", []), "limits": options.get("limits", {})}
    key = json.dumps(grants, sort_keys=True)
    with _starting:
        if key not in _local:
            token = secrets.token_hex(32)
            _local[key] = _start(token, json.dumps(grants | {"token": token}))
        return _local[key].server


def _start(token: str, request: str) -> Local:
    """The server ends and removes its files when its input closes, as it does if we are killed."""
    binary = Path(os.environ.get("USRUN_BINARY") or Path(__file__).with_name("bin") / "usrun")
    if sys.platform != "linux" or not binary.exists():
        needs = f"local sandboxes need Linux and {binary}"
        raise UsrunError(f"{needs}; set USRUN_BINARY, or name a server")
    process = subprocess.Popen(
        [binary.absolute(), "serve", "--private"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
        text=True,
    )
    assert process.stdin and process.stdout
    print(request, file=process.stdin, flush=True)
    with process.stdout:
        line = process.stdout.readline().rstrip("\n")
    if not line.startswith("unix:"):
        with process:
            raise UsrunError(f"the local server did not start: {line or 'it ended at once'}")
    return Local(Server(line, token), process)
