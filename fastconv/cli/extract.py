"""fastconv extract: pooled features, streamed into an .npy file, resuming where an earlier run stopped.

Rows are appended to OUTPUT.partial, which becomes OUTPUT once complete. OUTPUT.progress records how many rows
are safely on disk, with a digest of the model and of the inputs behind those rows. A rerun keeps them only if
the digest still matches, so mending the unreadable image that stopped a run does not cost the work before it.
Plain writes, unlike a memory map, keep memory flat and report a full disk as an error instead of a signal.
"""

import hashlib
import io
import json
import os
import shutil
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np

from fastconv._io.files import (
    FileFormatError,
    atomic_write,
    flush_to_disk,
    is_locked_by_another,
    is_stream,
    naming,
)
from fastconv.cli._common import csv_lines, open_model_and_images
from fastconv.cli._outputs import check_writable, messages_apart_from, refuse_overwriting
from fastconv.datasets import Dataset

_CHECKPOINT_SECONDS = 2.0  # all that a kill or a power cut can lose


def run(args: Namespace) -> None:
    check_writable(args.output, args.names)
    model, data = open_model_and_images(args)
    if model.features is None:
        raise FileFormatError(args.model, "holds a network, which has no pooled features to extract")
    side_files = () if is_stream(args.output) else _side_files(args.output)
    refuse_overwriting([args.output, *map(str, side_files), args.names], [args.model, *data.files()])
    shape = (len(data), model.features.n_features_out_)
    with (
        naming(args.output),
        _regular_file_for(args.output) as path,
        _resumable(path, shape, _Inputs(args.model, data)) as output,
    ):
        if output.rows:
            print(f"Resuming after {output.rows:,} of {len(data):,} images", file=sys.stderr)
        for _, features in model.apply(model.features.transform, data, "Extracting", output.rows):
            output.append(np.asarray(features))
        if args.names:
            with atomic_write(args.names) as stream:
                stream.write(csv_lines((name,) for name in ["name", *data.names()]))
    with messages_apart_from(args.output, args.names):
        print(f"Wrote {shape[0]:,} x {shape[1]:,} float32 features to {args.output}")


def _side_files(path: str) -> tuple[Path, Path]:
    target = os.path.realpath(path)
    return Path(f"{target}.partial"), Path(f"{target}.progress")


@contextmanager
def _regular_file_for(path: str) -> Iterator[str]:
    """`path`, or for a stream a temporary file that is copied to it once complete."""
    if not is_stream(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        yield (complete := os.path.join(folder, "features.npy"))
        with open(complete, "rb") as source, atomic_write(path) as stream:
            shutil.copyfileobj(source, stream)


class _Inputs:
    """Digests of the model with the first so many images, computed incrementally."""

    def __init__(self, model_path: str, data: Dataset) -> None:
        self._data = data
        with open(model_path, "rb") as stream:
            self._model = hashlib.file_digest(stream, "sha256")
        self._digest, self._rows = self._model.copy(), 0

    def digest(self, rows: int) -> str:
        if rows < self._rows:
            self._digest, self._rows = self._model.copy(), 0
        digest = self._digest.copy()  # so that an interrupt cannot leave it half updated
        for item in self._data.items[self._rows : rows]:
            digest.update(self._identity(item))
        self._digest, self._rows = digest, rows
        return digest.hexdigest()

    def _identity(self, item: str | np.ndarray) -> bytes:
        if isinstance(item, np.ndarray):
            return item.tobytes()
        status = os.stat(os.path.join(self._data.root, item))
        return ascii((item, status.st_size, status.st_mtime_ns)).encode()


class _Output:
    """The growing file and its progress record."""

    def __init__(self, stream: IO[bytes], record: Path, shape: tuple[int, int], inputs: _Inputs) -> None:
        self._stream, self._record, self._inputs = stream, record, inputs
        # NumPy pads the header so that its length does not depend on the number of rows.
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
        self.rows = self._rows_to_keep(shape[0], header.tell(), 4 * shape[1])
        if not self.rows:
            record.unlink(missing_ok=True)
        stream.truncate(header.tell() + self.rows * 4 * shape[1])
        self._write(header.getbuffer())
        stream.seek(0, os.SEEK_END)
        self._checkpoint_time = time.monotonic()

    def _rows_to_keep(self, total: int, header_bytes: int, row_bytes: int) -> int:
        try:
            rows, digest = json.loads(self._record.read_bytes())
            on_disk = (os.fstat(self._stream.fileno()).st_size - header_bytes) // row_bytes
            return rows if 0 < rows <= min(total, on_disk) and self._inputs.digest(rows) == digest else 0
        except (FileNotFoundError, ValueError, TypeError):
            return 0

    def _write(self, data: memoryview) -> None:
        while data:  # the file is unbuffered, so a write may be short
            data = data[self._stream.write(data) :]

    def append(self, features: np.ndarray) -> None:
        self._write(np.ascontiguousarray(features, "<f4").data.cast("B"))
        self.rows += len(features)
        if time.monotonic() - self._checkpoint_time > _CHECKPOINT_SECONDS:
            self.checkpoint()

    def checkpoint(self) -> None:
        flush_to_disk(self._stream)
        progress = json.dumps([self.rows, self._inputs.digest(self.rows)])
        with atomic_write(self._record) as stream:
            stream.write(progress.encode())
        self._checkpoint_time = time.monotonic()


@contextmanager
def _resumable(path: str, shape: tuple[int, int], inputs: _Inputs) -> Iterator[_Output]:
    partial, record = _side_files(path)
    with open(os.open(partial, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as stream:
        if is_locked_by_another(stream):
            raise ValueError(f"{path}: another run is writing it")
        output = _Output(stream, record, shape, inputs)
        try:
            yield output
        except BaseException:
            with suppress(OSError):  # on a full disk, the last checkpoint will have to do
                if output.rows:
                    output.checkpoint()
                else:
                    partial.unlink()
            raise
        flush_to_disk(stream)
        os.replace(partial, os.path.realpath(path))
        record.unlink(missing_ok=True)
