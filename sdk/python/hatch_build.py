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
        target = workspace / os.environ.get("CARGO_TARGET_DIR", "target")
        built = target / os.environ.get("CARGO_BUILD_TARGET", "") / "release/usrun"
        binary = Path(os.environ.get("USRUN_BINARY") or built)
        if not os.environ.get("USRUN_BINARY"):
            build = ["cargo", "build", "--locked", "--release", "--package=usrun"]
            subprocess.run([*build, f"--target-dir={target}"], cwd=workspace, check=True)
        facts = subprocess.check_output(["readelf", "--file-header", "-V", binary], text=True)
        machine = "aarch64" if "AArch64" in facts else "x86_64"
        glibc = max(map(int, re.findall(r"GLIBC_2\.(\d+)", facts)), default=17)
        build_data["tag"] = f"py3-none-manylinux_2_{glibc}_{machine}"
        build_data["pure_python"] = False
        build_data["force_include"][str(binary.absolute())] = "usrun/bin/usrun"
        build_data["force_include"][str(workspace / "LICENSE")] = "usrun/LICENSE"
