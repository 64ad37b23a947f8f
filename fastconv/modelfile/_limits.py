"""What a model file may expand to. Each check comes before the memory is asked for."""

import math
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np

# `save` compresses nothing, so its files always pass. The rest is room for one that was compressed later.
_LEAST_BYTES, _EXPANSION = 256 << 20, 32
_MOST_DEPTH, _MOST_OBJECTS = 100, 10_000
_MOST_VALUES = 1 << 28
_MOST_EMPTY_CELLS = 1 << 16


def check_archive(archive: zipfile.ZipFile, file_size: int) -> None:
    expanded = 0
    for member in archive.infolist():
        # zipfile stops deflated data at their stated size, but expands the other kinds without bound.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{member.filename} is compressed by another method than deflate")
        # Parsed, JSON takes many times the memory of its text.
        expanded += member.file_size * (_EXPANSION if member.filename == "model.npy" else 1)
    if expanded > (limit := max(_LEAST_BYTES, _EXPANSION * file_size)):
        raise ValueError(
            f"it would expand to {expanded:,} bytes; the limit for a file of its size is {limit:,}"
        )


def check_description(description: Any) -> None:
    level, arrays, objects = [description], set(), 0
    for _ in range(_MOST_DEPTH):
        for node in (node for node in level if isinstance(node, dict)):
            objects += "object" in node or "random_state" in node
            if (name := node.get("array", node.get("scalar"))) is not None:
                if name in arrays:
                    raise ValueError(
                        f"it names the array {name!r} more than once, which could expand past any limit"
                    )
                arrays.add(name)
        if objects > _MOST_OBJECTS:
            raise ValueError(
                f"it holds more than the limit of {_MOST_OBJECTS:,} estimators, layers and banks"
            )
        inner = (
            node.values() if isinstance(node, dict) else node
            for node in level
            if isinstance(node, dict | list)
        )
        if not (level := [node for nodes in inner for node in nodes if isinstance(node, dict | list)]):
            return
    raise ValueError(f"it is nested deeper than the limit of {_MOST_DEPTH} levels")


def check_array(array: np.ndarray) -> np.ndarray:
    """An array of no bytes may declare any shape, and whatever is computed from it need not be empty."""
    if not array.nbytes and math.prod(max(1, length) for length in array.shape) > _MOST_EMPTY_CELLS:
        raise ValueError(f"an empty array declares the shape {array.shape}, which is past the limit")
    return array


def check_shape(shape: Sequence[int], what: str) -> None:
    if not 0 < len(shape) <= 5 or min(shape) < 1:
        raise ValueError(f"{what} cannot have the shape {tuple(shape[:6])}")
    if math.prod(map(int, shape)) > _MOST_VALUES:
        raise ValueError(
            f"{what} would have the shape {tuple(shape)}; the limit is {_MOST_VALUES:,} values an image"
        )


def padded(sides: Sequence[int], padding: Any, kernel: Sequence[int], dilation: Any = 1) -> list[int]:
    """The sides of an image with its padding, in any of the forms that a layer takes."""

    def each(value: Any) -> list[Any]:
        values = list(value) if isinstance(value, list | tuple) or np.ndim(value) else [value]
        return values * (len(sides) if len(values) == 1 else 1)

    if isinstance(padding, str):
        extra = [int(d) * (k - 1) * (padding == "same") for d, k in zip(each(dilation), kernel, strict=True)]
    else:
        extra = [int(np.broadcast_to(amount, 2).sum()) for amount in each(padding)]
    return [side + more for side, more in zip(sides, extra, strict=True)]
