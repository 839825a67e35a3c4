"""Puts the usrun binary into the wheel: the one that USRUN_BINARY names, or else a release build."""

import os
import re
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class BinaryHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        workspace = Path(self.root).parents[1]
        binary = Path(os.environ.get("USRUN_BINARY") or workspace / "target/release/usrun")
        if not os.environ.get("USRUN_BINARY"):
            build = ["cargo", "build", "--locked", "--release", "--package=usrun"]
            subprocess.run([*build, "--target-dir=target"], cwd=workspace, check=True)
        versions = subprocess.check_output(["readelf", "--version-info", binary], text=True)
        glibc = max(map(int, re.findall(r"GLIBC_2\.(\d+)", versions)), default=17)
        build_data["tag"] = f"py3-none-manylinux_2_{glibc}_x86_64"
        build_data["pure_python"] = False
        build_data["force_include"][str(binary.absolute())] = "usrun/bin/usrun"
        build_data["force_include"][str(workspace / "LICENSE")] = "usrun/LICENSE"
