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
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np

from fastconv._core import system
from fastconv._io.files import FileFormatError, atomic_write, is_stream, naming
from fastconv.cli._common import csv_lines, list_skipped, open_model_and_images
from fastconv.cli._outputs import check_writable, messages_apart_from, refuse_overwriting
from fastconv.cli._text import complain, say
from fastconv.datasets.dataset import Dataset, Unreadable

_CHECKPOINT_SECONDS = 2.0  # all that a kill or a power cut can lose


def run(args: Namespace) -> None:
    check_writable(args.output, args.names)
    model, data = open_model_and_images(args)
    if model.features is None:
        raise FileFormatError(args.model, "holds a network, which has no pooled features to extract")
    side_files = () if is_stream(args.output) else _side_files(args.output)
    refuse_overwriting([args.output, *map(str, side_files), args.names], [args.model, *data.files()])
    width, inputs = model.features.n_features_out_, _Inputs(args.model, data, args.skip_unreadable)
    with (
        naming(args.output),
        _regular_file_for(args.output) as path,
        _resumable(path, width, inputs) as output,
    ):
        if output.done:
            complain(f"Resuming after {output.done:,} of {len(data):,} images")
        skipped = output.skipped if args.skip_unreadable else None
        for rows, features in model.apply(model.features.transform, data, "Extracting", output.done, skipped):
            output.append(np.asarray(features), int(rows[-1]) + 1)
        list_skipped(skipped, len(data))
        if args.names:
            names = [name for row, name in enumerate(data.names()) if row not in output.skipped]
            with atomic_write(args.names) as stream:
                stream.write(csv_lines((name,) for name in ["name", *names]))
    with messages_apart_from(args.output, args.names):
        say(f"Wrote {output.rows:,} x {width:,} float32 features to {args.output}")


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

    def __init__(self, model_path: str, data: Dataset, may_skip: bool) -> None:
        self._data, self.may_skip = data, may_skip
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
        try:
            status = os.stat(os.path.join(self._data.root, item))
        except OSError:  # a broken link, which may have been skipped
            return ascii(item).encode()
        return ascii((item, status.st_size, status.st_mtime_ns, status.st_mode)).encode()


class _Output:
    """The growing file and its progress record. `rows` were made from the first `done` images."""

    def __init__(self, stream: IO[bytes], record: Path, width: int, inputs: _Inputs) -> None:
        self._stream, self._record, self._width, self._inputs = stream, record, width, inputs
        self.skipped: Unreadable = {}
        self.rows = self.done = 0
        header_bytes = self.write_header()
        self._resume((os.fstat(stream.fileno()).st_size - header_bytes) // (4 * width))
        if not self.rows:
            record.unlink(missing_ok=True)
        stream.truncate(header_bytes + self.rows * 4 * width)
        stream.seek(0, os.SEEK_END)
        self._checkpoint_time = time.monotonic()

    def _resume(self, rows_on_disk: int) -> None:
        with suppress(FileNotFoundError, ValueError, TypeError):
            done, causes, digest = json.loads(self._record.read_bytes())
            skipped = {row: FileFormatError(path, cause) for row, path, cause in causes}
            usable = 0 < done - len(skipped) <= rows_on_disk and (self._inputs.may_skip or not skipped)
            if usable and self._inputs.digest(done) == digest:
                self.rows, self.done, self.skipped = done - len(skipped), done, skipped

    def write_header(self) -> int:
        """NumPy pads the header so that its length, which this returns, does not depend on the rows."""
        header, shape = io.BytesIO(), (self.rows, self._width)
        np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
        self._stream.seek(0)
        self._write(header.getbuffer())
        return header.tell()

    def _write(self, data: memoryview) -> None:
        while data:  # the file is unbuffered, so a write may be short
            data = data[self._stream.write(data) :]

    def append(self, features: np.ndarray, done: int) -> None:
        self._write(np.ascontiguousarray(features, "<f4").data.cast("B"))
        self.rows, self.done = self.rows + len(features), done
        if time.monotonic() - self._checkpoint_time > _CHECKPOINT_SECONDS:
            self.checkpoint()

    def checkpoint(self) -> None:
        system.flush_to_disk(self._stream)
        causes = [(row, *map(str, error.args)) for row, error in self.skipped.items() if row < self.done]
        progress = json.dumps([self.done, causes, self._inputs.digest(self.done)])
        with atomic_write(self._record) as stream:
            stream.write(progress.encode())
        self._checkpoint_time = time.monotonic()


@contextmanager
def _resumable(path: str, width: int, inputs: _Inputs) -> Iterator[_Output]:
    partial, record = _side_files(path)
    try:
        stream = system.open_locked(partial)
    except BlockingIOError:
        raise ValueError(f"{path}: another run is writing it") from None
    with stream:
        output = _Output(stream, record, width, inputs)
        try:
            yield output
            output.write_header()
            system.flush_to_disk(stream)
            system.replace(partial, os.path.realpath(path))
        except BaseException:
            with suppress(OSError):  # on a full disk, the last checkpoint will have to do
                if output.rows:
                    output.checkpoint()
                else:
                    partial.unlink()
            raise
        record.unlink(missing_ok=True)
