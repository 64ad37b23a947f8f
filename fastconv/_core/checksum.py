"""A checksum of the kernels' sources. setup.py builds it into the binary, and importing compares it."""

import os
import zlib


def source_checksum(folder: str) -> int:
    paths = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    checksum = 0
    for path in sorted(paths):
        if path.endswith((".cpp", ".hpp", ".pyx", ".pxi")) and not os.path.basename(path).startswith("."):
            with open(path, "rb") as file:
                checksum = zlib.crc32(file.read(), checksum)
    return checksum
