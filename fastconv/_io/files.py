"""Reading and writing files so that failures name the file and never damage an earlier one."""

import io
import math
import os
import secrets
import sys
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from fastconv._core import system

StrPath = str | os.PathLike[str]


class FileFormatError(ValueError):
    """A file's content cannot be used. The message names the file and the cause."""

    def __init__(self, path: StrPath, cause: str) -> None:
        super().__init__(path, cause)

    def __str__(self) -> str:
        return "{}: {}".format(*self.args)


class UnreadableFilesError(FileFormatError):
    """Image files that cannot be used, each with its own error in `errors`."""

    def __init__(self, errors: Sequence[FileFormatError]) -> None:
        ValueError.__init__(self, list(errors))
        self.errors = list(errors)

    def __str__(self) -> str:
        return "\n".join(map(str, self.errors))


@contextmanager
def parsing(path: StrPath, kind: str) -> Iterator[None]:
    """Turn whatever a decoder raises on a damaged `kind` of file into a FileFormatError."""
    try:
        yield
    except (FileFormatError, FileNotFoundError, PermissionError, IsADirectoryError, ImportError):
        raise
    except Exception as error:  # zipfile, gzip, Pillow and SciPy raise a dozen unrelated types
        cause = str(error) or type(error).__name__
        raise FileFormatError(path, f"not a readable {kind} ({cause})") from error


def check_length(path: StrPath, claimed: int, held: int) -> None:
    if claimed > held:
        raise FileFormatError(
            path, f"truncated: the header claims {claimed:,} bytes of data but the file holds {held:,}"
        )


def check_npy_header(path: StrPath, stream: IO[bytes], size: int) -> None:
    """Refuse an .npy stream of `size` bytes that claims more than it holds, before NumPy allocates it."""
    formats = np.lib.format
    old = formats.read_magic(stream) == (1, 0)
    shape, _, dtype = (formats.read_array_header_1_0 if old else formats.read_array_header_2_0)(stream)
    if dtype.hasobject:
        raise FileFormatError(path, "holds pickled Python objects, which are never loaded")
    check_length(path, math.prod(shape) * dtype.itemsize, size - stream.tell())


def read_npz_array(path: StrPath, archive: zipfile.ZipFile, name: str) -> np.ndarray:
    member = archive.getinfo(f"{name}.npy")
    with archive.open(member) as stream:
        check_npy_header(path, stream, member.file_size)
        stream.seek(0)
        array = np.lib.format.read_array(stream, allow_pickle=False)
        if stream.read(1):  # zipfile compares checksums only on reaching the end
            raise FileFormatError(path, f"the array {name!r} is longer than its header says")
    return array


@contextmanager
def naming(path: StrPath) -> Iterator[None]:
    """Make a failed write (a full disk, say) name `path` rather than a temporary file or nothing."""
    try:
        yield
    except OSError as error:
        if error.errno is None or (error.filename and not str(error.filename).endswith(".partial")):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error


def is_stream(path: StrPath) -> bool:
    """Whether `path` is a pipe, a device or an open descriptor, which can be added to but not replaced."""
    return system.descriptor_behind(path) is not None or (os.path.exists(path) and not os.path.isfile(path))


class _AppendOnly(io.FileIO):
    """A writer that went back to mend a header, as zipfile does, would append the mended one instead."""

    def seekable(self) -> bool:
        return False


@contextmanager
def atomic_write(path: StrPath) -> Iterator[IO[bytes]]:
    """A binary file that takes the place of `path` only once it is complete and on disk.

    A pipe, a device or an open descriptor such as /dev/stdout is appended to instead.
    """
    if is_stream(path):
        descriptor = system.descriptor_behind(path)
        with naming(path):
            raw = _AppendOnly(os.dup(descriptor) if isinstance(descriptor, int) else path, "a")
            if sys.stdout:
                sys.stdout.flush()
            with io.BufferedWriter(raw) as appending:
                yield appending
        return
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{secrets.token_hex(8)}.partial")
    mode = system.permissions_to_keep(target)
    try:
        with naming(path):
            # Made with the mode too, so that a private file stays private where there is no chmod.
            with open(temporary, "xb", opener=partial(os.open, mode=mode or 0o666)) as stream:
                if mode is not None:
                    with suppress(OSError):
                        os.chmod(temporary, mode)
                yield stream
                system.flush_to_disk(stream)
            system.replace(temporary, target)
    finally:
        if os.path.lexists(temporary):
            temporary.unlink()
