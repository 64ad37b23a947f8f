"""Readers for the array formats. Each checks what a header claims against what the file holds."""

import gzip
import math
import os
import struct
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, cast

import numpy as np

from fastconv._io.files import (
    FileFormatError,
    StrPath,
    check_length,
    check_npy_header,
    parsing,
    read_npz_array,
)

CLASS_NAMES_FILE = "class_names.txt"
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_STL10_PLANES = (3, 96, 96)
_READ_BYTES = 1 << 24


def read_npy(path: StrPath) -> np.ndarray:
    """Memory-map an .npy file."""
    with parsing(path, ".npy file"):
        with open(path, "rb") as stream:
            check_npy_header(path, stream, os.fstat(stream.fileno()).st_size)
        return np.load(path, mmap_mode="r")


def list_npz(path: StrPath) -> list[str]:
    with parsing(path, ".npz file"), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def read_npz(path: StrPath, names: Iterable[str]) -> list[np.ndarray]:
    with parsing(path, ".npz file"), zipfile.ZipFile(path) as archive:
        return [read_npz_array(path, archive, name) for name in names]


def read_idx(path: StrPath) -> np.ndarray:
    """An array in MNIST's IDX format; gzipped if the name ends in .gz."""
    opener = gzip.open if os.fspath(path).lower().endswith(".gz") else open
    with parsing(path, "IDX file"), cast(IO[bytes], opener(path, "rb")) as stream:
        zeros, type_code, rank = struct.unpack(">HBB", stream.read(4))
        if zeros or type_code not in _IDX_TYPES:
            raise FileFormatError(path, "not an IDX file: it starts with the wrong bytes")
        shape, dtype = struct.unpack(f">{rank}I", stream.read(4 * rank)), np.dtype(_IDX_TYPES[type_code])
        claimed = math.prod(shape) * dtype.itemsize
        data = bytearray()  # grown as data really arrives, whatever the header says
        while len(data) <= claimed and (piece := stream.read(_READ_BYTES)):
            data += piece
        check_length(path, claimed, len(data))
        if len(data) > claimed:
            raise FileFormatError(
                path, f"holds more than the {claimed:,} bytes of data that its header claims"
            )
        return np.frombuffer(data, dtype).reshape(shape)


def read_stl10(path: StrPath) -> np.ndarray:
    """Memory-map one of STL-10's `*_X.bin` files as (N, 96, 96, 3)."""
    size, image_bytes = os.path.getsize(path), math.prod(_STL10_PLANES)
    if size == 0 or size % image_bytes:
        raise FileFormatError(
            path, f"truncated: {size:,} bytes is not a whole number of {image_bytes:,}-byte STL-10 images"
        )
    planes = np.memmap(path, np.uint8, "r", shape=(size // image_bytes, *_STL10_PLANES))
    return planes.transpose(0, 3, 2, 1)  # each plane is stored column by column


def read_class_names(folder: Path) -> list[str]:
    """The lines of the folder's class_names.txt, if it has one."""
    path = folder / CLASS_NAMES_FILE
    if not path.exists():
        return []
    with parsing(path, "UTF-8 text file"):
        return [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
