#!/usr/bin/env python3
"""Run each example of a README. It must print what the comment on its last `print` line says."""

import re
import subprocess
import sys
from pathlib import Path


def main(readme: str, language: str, *interpreter: str) -> None:
    blocks = re.findall(rf"(?ms)^```{language}\n(.*?)^```", Path(readme).read_text())
    if not blocks:
        sys.exit(f"{readme} has no example in {language}")
    for block in blocks:
        promised = re.findall(r"(?:print|console\.log)\(.*(?:#|//) (.*)", block)[-1]
        printed = subprocess.check_output([*interpreter, block], text=True).strip()
        if printed != promised:
            sys.exit(f"this printed {printed!r}:\n{block}")
    print(f"the {len(blocks)} examples of {readme} print what they say")


if __name__ == "__main__":
    main(*sys.argv[1:])
