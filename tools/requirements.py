"""Prints what fastconv requires with the given extras, one requirement a line.

python tools/requirements.py [--oldest] [EXTRA...]
"""

import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def requirements(extra: str) -> Iterator[str]:
    for requirement in PROJECT["optional-dependencies"][extra]:
        if own := re.fullmatch(r"fastconv\[(.*)\]", requirement):
            for name in own[1].split(","):
                yield from requirements(name)
        else:
            yield requirement


if __name__ == "__main__":
    extras = [name for name in sys.argv[1:] if name != "--oldest"]
    for line in sorted({*PROJECT["dependencies"], *(line for name in extras for line in requirements(name))}):
        print(line.replace(">=", "==") if "--oldest" in sys.argv else line)
