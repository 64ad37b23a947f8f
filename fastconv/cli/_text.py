"""Lines for people to read. Names of files and classes may hold line breaks and terminal escapes."""

import sys
from typing import TextIO


def say(line: str) -> None:
    _print(line, sys.stdout)


def complain(line: str) -> None:
    _print(f"fastconv: {line}", sys.stderr)


def _print(line: str, stream: TextIO) -> None:
    line = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)
    encoding = getattr(stream, "encoding", None) or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"
