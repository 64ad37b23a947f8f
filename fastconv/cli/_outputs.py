"""Checks, made before the work, that a command's outputs can be written and will destroy nothing."""

import errno
import os
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, redirect_stdout

from fastconv._core.system import STDOUT, file_key
from fastconv._io.files import is_stream
from fastconv.datasets.images import IMAGE_SUFFIXES


def check_writable(*paths: str | None) -> None:
    for path in filter(None, paths):
        if os.path.isdir(path) or path.endswith((os.sep, "/")):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        if is_stream(path):
            continue
        folder = os.path.dirname(os.path.realpath(path))
        if not os.path.isdir(folder):
            raise OSError(errno.ENOENT, "its folder does not exist", path)
        if not os.access(folder, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES), path)
        if os.path.exists(path) and path.lower().endswith(IMAGE_SUFFIXES):
            raise ValueError(f"{path}: that is an image, so this command will not write over it")


def check_folder(path: str | None) -> None:
    if path and os.path.lexists(path) and not os.path.isdir(path):
        raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), path)


def refuse_overwriting(outputs: Iterable[str | None], inputs: Iterable[str | None]) -> None:
    """Stop if two outputs are one file, or if an output (standard output included) is one of `inputs`.

    Files are compared by device and inode, which sees through links, mounts and letter case.
    """
    claimed: dict[object, str] = {}
    for path in filter(None, outputs):
        identity = file_key(path) or os.path.realpath(path)
        if identity in claimed and identity != file_key(os.devnull):
            raise ValueError(f"{path}: this command also writes {claimed[identity]}, which is the same file")
        claimed[identity] = path
    if os.path.isfile(1):
        claimed.setdefault(file_key(STDOUT), "standard output")
    if not (os.path.isfile(1) or any(map(os.path.isfile, claimed.values()))):
        return  # nothing to lose, so there is no need to visit every image
    for source in filter(None, inputs):
        if output := claimed.get(file_key(source)):
            alias = "" if output == source else f", as {source}"
            raise ValueError(f"{output}: this command reads that file{alias}, so it will not write over it")


def messages_apart_from(*outputs: str | None) -> AbstractContextManager:
    """Print to standard error while standard output carries one of the outputs."""
    shared = any(path and file_key(path) and file_key(path) == file_key(STDOUT) for path in outputs)
    return redirect_stdout(sys.stderr) if shared else nullcontext()
