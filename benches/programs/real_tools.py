#!/usr/bin/env python3
"""Compare sandboxes with native execution on real tools and third-party packages.

It takes compare.py's options, and measures as that does. Making the fixtures downloads packages
from npm, PyPI and crates.io; no sample uses the network. It also needs npm, cargo and ripgrep.
"""

import shlex
import subprocess
import sys
from pathlib import Path

import compare
from compare import C_FILES, GIT_ENV, GIT_STATUS, Workload, shell

NPM_PACKAGES = "typescript@5.6.3 rxjs@7.8.1 eslint@8.57.1 express@4.21.2 lodash@4.17.21"
PYTHON_PACKAGES = "django==5.1.4 flask==3.1.0 requests==2.32.3 rich==13.9.4"
IMPORTS = "django.contrib.admin, django.test, flask, requests, rich.console, rich.markdown"
CRATES = "anyhow@=1.0.95 indexmap@=2.7.0 log@=0.4.22 semver@=1.0.24 walkdir@=2.5.0"
NPM = "npm --cache ../../tools/npm-cache --no-audit --no-fund --no-update-notifier --logs-max 0"
PYTHON = "tools/venv/bin/python -IB"

FIXTURES = f"""
rm -rf tools; mkdir -p tools/app; cd tools/app
echo '{{"name": "app"}}' >package.json
{NPM} install --ignore-scripts {NPM_PACKAGES}
{NPM} ci --ignore-scripts
cd ..
cp -r app/node_modules/rxjs/src rxjs
{shlex.quote(sys.executable)} -m venv venv
venv/bin/pip download -q -d wheels {PYTHON_PACKAGES}
venv/bin/pip install -q --no-index wheels/*
cargo new -q --vcs none --name app crate; cd crate
cargo add -q {CRATES}
mkdir .cargo; cargo vendor >vendor.toml; mv vendor.toml .cargo/config.toml
ln -s "$(rustc --print sysroot)/bin" ../rust
cd ..
mkdir repo; cp -r app/node_modules repo/js; cp -r crate/vendor repo/rust; cp -r venv/lib repo/python
cd repo; find . -name __pycache__ -prune -exec rm -r {{}} + -o -name '.git[ia]*' -exec rm {{}} +
find . -exec touch -hd @{compare.OLD_MTIME} {{}} +
{GIT_ENV}
git init -q -b main; git config gc.auto 0; git add .
git -c user.name=bench -c user.email=bench@example.invalid commit -qm packages
git repack -adq; touch untracked ../complete; sync
"""


def prepare(root: Path) -> None:
    compare.prepare(root)
    if not (root / "tools/complete").exists():
        subprocess.run(["sh", "-ec", FIXTURES], cwd=root, check=True, stdout=sys.stderr)


def tool(name: str, about: str, script: str) -> Workload:
    """The script's last command checks the tool's work."""
    temporary = 'mkdir scratch/tmp; export TMPDIR="$PWD/scratch/tmp"'
    return shell(name, about, f"{temporary}\n{GIT_ENV}\n{script}\necho checked", "checked")


def make(jobs: int) -> Workload:
    script = f"""timed make -s -j{jobs} -C project OUT=../scratch/tmp
        test "$(scratch/tmp/program)" = {C_FILES}"""
    return tool(f"make-j{jobs}", f"make -j{jobs}, {C_FILES} C files", script)


WORKLOADS = [
    tool(
        "ripgrep",
        "rg, in those packages",
        """timed sh -c 'rg -l "^export declare class Subject<" tools/repo >scratch/found'
        grep -q Subject.d.ts scratch/found""",
    ),
    tool(
        "git-status",
        "git status of them",
        f"""timed sh -c 'cd tools; {GIT_STATUS} >../scratch/status'
        test "$(cat scratch/status)" = '?? untracked'""",
    ),
    tool(
        "git-clone",
        "git clone --no-local",
        "timed git clone -q --no-local tools/repo scratch/clone; test -d scratch/clone/js/rxjs",
    ),
    tool(
        "npm-ci",
        "npm ci, from its cache",
        f"""mkdir scratch/app; cp tools/app/package*.json scratch/app
        timed sh -c 'cd scratch/app; {NPM} ci --offline --ignore-scripts --silent'
        test -f scratch/app/node_modules/rxjs/package.json""",
    ),
    tool(
        "tsc",
        "tsc, on RxJS's source",
        """timed node tools/app/node_modules/typescript/bin/tsc --outDir scratch/out \\
            --target es2020 --moduleResolution node --skipLibCheck tools/rxjs/operators/index.ts
        test -f scratch/out/operators/index.js""",
    ),
    tool(
        "pip-install",
        "pip install, from wheels",
        f"""timed {PYTHON} -m pip install -q --no-index --no-cache-dir --disable-pip-version-check \\
            --root-user-action ignore --target scratch/site tools/wheels/*
        test -d scratch/site/django""",
    ),
    tool("imports", "import Django, Flask, Rich", f"timed {PYTHON} -c 'import {IMPORTS}'"),
    tool(
        "cargo-build",
        "cargo build, 8 crates",
        """export PATH="$PWD/tools/rust:$PATH" CARGO_HOME="$PWD/scratch/tmp"
        timed sh -c 'cd tools/crate; cargo build -q --frozen --target-dir ../../scratch/target'
        scratch/target/debug/app""",
    ),
    make(1),
    make(2),
]

if __name__ == "__main__":
    sys.exit(compare.main(WORKLOADS, prepare, __doc__))
