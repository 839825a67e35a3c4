"""Folders of this machine as tar archives."""

import asyncio
import os
import shutil
import tarfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO

from ._errors import UsrunError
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
    """A guest made the archive, so nothing gets outside `folder`, an owner or a setuid bit.

    The filters of `extractall` would do, but Debian 12's Python lacks them.
    """
    top = Path(folder).resolve()
    top.mkdir(parents=True, exist_ok=True)
    file.seek(0)
    with tarfile.open(fileobj=file, mode="r:") as archive:
        for member in archive:
            path = top / member.name
            # Not by `resolve`, which stops following symlinks once a path is too long.
            is_inside = path.is_relative_to(top) and ".." not in path.parts
            above = (folder for folder in path.parents if folder.is_relative_to(top))
            if not is_inside or any(folder.is_symlink() for folder in above):
                raise UsrunError(f"{member.name!r} leads out of {top}", "conflict")
            if path.is_symlink() or not path.is_dir():
                path.unlink(missing_ok=True)
            if member.isdir():
                path.mkdir(member.mode & 0o755 | 0o700, exist_ok=True)
            elif member.issym():
                path.symlink_to(member.linkname)
            elif member.isreg() and (content := archive.extractfile(member)):
                with path.open("xb") as copy:
                    shutil.copyfileobj(content, copy)
                path.chmod(member.mode & 0o755)
                os.utime(path, (member.mtime, member.mtime))
