"""Folders of this machine as tar archives."""

import asyncio
import os
import tarfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO

from ._http import PIECE_SIZE

LocalPath = str | os.PathLike[str]


def pack(folder: LocalPath, file: IO[bytes]) -> None:
    def keep(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if member.isdev() else member

    with tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for path in sorted(Path(folder).iterdir()):
            archive.add(path, path.name, filter=keep)
    file.seek(0)


async def read_pieces(file: IO[bytes]) -> AsyncIterator[bytes]:
    while piece := await asyncio.to_thread(file.read, PIECE_SIZE):
        yield piece


def unpack(file: IO[bytes], folder: LocalPath) -> None:
    """A guest made the archive, so it gets to write nothing outside `folder`, and no owner."""

    def confine(member: tarfile.TarInfo, top: str) -> tarfile.TarInfo | None:
        if not (member.isreg() or member.isdir() or member.issym()):
            return None
        # This refuses a path that leads out, and drops setuid bits.
        member = tarfile.tar_filter(member, top)
        return member.replace(uid=os.getuid(), gid=os.getgid(), uname="", gname="")

    file.seek(0)
    Path(folder).mkdir(parents=True, exist_ok=True)
    with tarfile.open(fileobj=file, mode="r:") as archive:
        archive.extractall(folder, filter=confine)
