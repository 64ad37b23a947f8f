"""Model files: one .npz, with a format version and no pickle.

The archive holds `format_version`, `model` (JSON text describing the object tree) and the arrays that the
JSON refers to. Only the classes in `_classes.KINDS` are ever built: opening a file runs none of it.

    _values.py      Python values to JSON and back          _limits.py      what a file may expand to
    _classes.py     the classes that a file may hold        _version_1.py   the older form
    _estimators.py, _networks.py, _filters.py               each class's record

A record says what an object is, in names of our own: its settings, and what it learned. For another class to
take part, list it in `KINDS` with the functions that make its record and rebuild it. Records are the file
format: to change one, raise `FORMAT_VERSION`, keep reading the older form, and add a file of the new version
to tests/learn/models.
"""

import json
import os
import zipfile
from functools import partial
from typing import Any

import numpy as np

from fastconv._io.files import FileFormatError, StrPath, atomic_write, parsing, read_npz_array
from fastconv.modelfile import _classes, _limits, _version_1
from fastconv.modelfile._values import decode, encode

__all__ = ["FORMAT_VERSION", "load", "save"]

FORMAT_VERSION = 2


def save(model: Any, path: StrPath) -> None:
    """Write `model` to exactly `path`. If anything fails, an earlier file there stays whole."""
    arrays: dict[str, Any] = {}
    description = encode(model, arrays)
    try:
        _limits.check_description(description)
        decode(description, arrays.__getitem__, _classes.build)
    except ValueError as error:
        raise ValueError(f"the model is not saved, as its file would not load: {error}") from error
    text = np.frombuffer(json.dumps(description).encode(), np.uint8)
    arrays |= {"format_version": np.array(FORMAT_VERSION), "model": text}
    with atomic_write(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def load(path: StrPath) -> Any:
    """Read a model that `save` wrote, in this or any earlier release."""
    with parsing(path, "model file"), zipfile.ZipFile(path) as archive:
        if "format_version.npy" not in archive.namelist():
            raise FileFormatError(path, "not a fastconv model: it has no format version")
        assert archive.fp is not None
        _limits.check_archive(archive, archive.fp.seek(0, os.SEEK_END))
        read = partial(read_npz_array, path, archive)
        version = int(read("format_version"))
        if version > FORMAT_VERSION:
            raise FileFormatError(
                path,
                f"saved in format version {version} by a newer fastconv; "
                f"this one reads up to version {FORMAT_VERSION}, so upgrade it",
            )
        description = json.loads(read("model").tobytes())
        _limits.check_description(description)
        return decode(description, read, _version_1.build if version == 1 else _classes.build)
