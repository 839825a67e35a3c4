#!/usr/bin/env python3
"""checkpoints.py USRUN: what checkpoints cost in an overlay of 100,000 files, ten of which change.

The guest's pause is its longest wait for a `stat`, which it makes all the time.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

GUEST = """
import os, select, sys, time
for number in range(100_000):
    if number % 100 == 0:
        os.mkdir(str(number // 100))
    with open(f"{number // 100}/{number}", "wb") as file:
        file.write(bytes(1000))
log = open("log", "wb", 0)
print(0, flush=True)
while line := sys.stdin.readline():
    longest = 0
    if line == "change\\n":
        log.write(b".")
        for number in range(9):
            with open(f"0/{number}", "wb") as file:
                file.write(os.urandom(1000))
    else:
        while not select.select([0], [], [], 0)[0]:
            start = time.perf_counter()
            os.stat("log")
            longest = max(longest, time.perf_counter() - start)
    print(longest, flush=True)
"""
SAMPLES = 15
CHECKPOINTS = 1000


def measure(usrun: str, guest: subprocess.Popen[str]) -> None:
    assert guest.stdin and guest.stdout
    orders, answers = guest.stdin, guest.stdout

    def timed(*arguments: str) -> float:
        start = time.perf_counter()
        subprocess.run([usrun, *arguments], check=True, stderr=subprocess.DEVNULL)
        return time.perf_counter() - start

    def change() -> None:
        print("change", file=orders, flush=True)
        answers.readline()

    def sizes() -> tuple[int, int]:
        listed = json.loads(subprocess.check_output([usrun, "list", "--json"]))[0]
        return listed["size"], listed["history_size"]

    answers.readline()
    print(f"first checkpoint: {timed('checkpoint', '-m', 'first') * 1000:.0f} ms")
    times: dict[str, list[float]] = {"pause": [], "checkpoint": [], "rewind": []}
    for _ in range(SAMPLES):
        change()
        print("watch", file=orders, flush=True)
        times["checkpoint"].append(timed("checkpoint"))
        print("change", file=orders, flush=True)
        times["pause"].append(float(answers.readline()))
        answers.readline()
        times["rewind"].append(timed("rewind", "--to", "first"))
    for name, all_times in times.items():
        median, longest = statistics.median(all_times) * 1000, max(all_times) * 1000
        print(f"{name}: median {median:.1f} ms, longest {longest:.1f} ms")

    before = sizes()
    for _ in range(CHECKPOINTS):
        change()
        timed("checkpoint")
    total, versions = ((now - then) / 2**20 for now, then in zip(sizes(), before, strict=True))
    kept = len(json.loads(subprocess.check_output([usrun, "history", "--json"])))
    print(f"{CHECKPOINTS} more: {total:.1f} MiB, {versions:.1f} of it versions; {kept} are kept")


def main() -> None:
    usrun = str(Path(sys.argv[1]).resolve())
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.environ["USRUN_HOME"] = f"{folder}/state"
        os.mkdir(f"{folder}/project")
        os.chdir(f"{folder}/project")
        command = [usrun, "--quiet", "--discard", "--", "/usr/bin/python3", "-c", GUEST]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as guest:
            measure(usrun, guest)


if __name__ == "__main__":
    main()
