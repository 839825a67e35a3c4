"""Archives that no honest server sends."""

import io
import tarfile
from pathlib import Path

import pytest

from usrun import UsrunError
from usrun._archives import unpack


@pytest.mark.parametrize("name", ["link/file", "../file", "a/../../file", "/file"])
def test_no_name_leads_out_or_through_a_symlink(tmp_path: Path, name: str) -> None:
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        link = tarfile.TarInfo("link")
        link.type, link.linkname = tarfile.SYMTYPE, "."
        archive.addfile(link)
        archive.addfile(tarfile.TarInfo(f"{tmp_path}{name}" if name == "/file" else name))
    with pytest.raises(UsrunError, match="leads out"):
        unpack(file, tmp_path / "top")
    assert not list(tmp_path.rglob("file"))
