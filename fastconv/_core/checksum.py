"""A checksum of the kernels' sources. setup.py builds it into the binary, and importing compares it."""

import os
import zlib


def source_checksum(folder: str) -> int:
    """The same on every system, and whichever line ends git gave the files."""
    paths = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    checksum = 0
    for path in sorted(paths, key=lambda path: path.split(os.sep)):
        if path.endswith((".cpp", ".hpp", ".pyx", ".pxi")) and not os.path.basename(path).startswith("."):
            with open(path, "rb") as file:
                checksum = zlib.crc32(file.read().replace(b"\r\n", b"\n"), checksum)
    return checksum
