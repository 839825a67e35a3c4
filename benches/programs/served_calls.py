#!/usr/bin/env python3
"""served_calls.py USRUN FIXTURES: which calls the sentry serves for four of compare.py's workloads.

For each kind of call it prints the count, the time in its handler, and its share of the sentry's
time. That share counts a round trip for every call, which is measured first, with getuid.
"""

import re
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

import compare

LINE = re.compile(r"\[\d+\] (\w+)\(.*?( = -1 \w+)? <([\d.]+)us>$")
SHOWN = 7
ROUND_TRIP = """import os, time
start = time.perf_counter()
for _ in range(50_000): os.getuid()
print((time.perf_counter() - start) * 20)"""
SCRIPTS = {
    "make": "mkdir scratch/out; make -s -j2 -C project OUT=../scratch/out",
    "git-status": f"{compare.GIT_ENV}; {compare.GIT_STATUS}",
    "python": f"{shlex.quote(sys.executable)} -IBc 'import {compare.MODULES}'",
    "grep": "grep -r needle repo/src",
}


def main(usrun: Path, fixtures: Path) -> None:
    def run(*arguments: str) -> subprocess.CompletedProcess[str]:
        command = [str(usrun), "--quiet", "--discard", *arguments]
        return subprocess.run(command, cwd=fixtures, capture_output=True, text=True, check=True)

    compare.prepare(fixtures)
    round_trip = float(run("--", sys.executable, "-c", ROUND_TRIP).stdout)
    print(f"A round trip takes {round_trip:.1f} µs.")
    for workload, script in SCRIPTS.items():
        counts: Counter[str] = Counter()
        costs: dict[str, float] = {}
        for line in run("--strace", "--", "sh", "-ec", script).stderr.splitlines():
            if call := LINE.search(line):
                kind = call[1] + (", failing" if call[2] else "")
                counts[kind] += 1
                costs[kind] = costs.get(kind, 0) + float(call[3]) + round_trip
        total = sum(costs.values())
        print(f"\n{workload}: {counts.total()} calls, {total / 1000:.0f} ms")
        for kind in sorted(costs, key=lambda kind: -costs[kind])[:SHOWN]:
            handler, share = costs[kind] / counts[kind] - round_trip, costs[kind] / total
            print(f"  {kind:22} {counts[kind]:6} calls {handler:6.1f} µs {share:4.0%}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve())
