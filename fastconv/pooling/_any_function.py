"""block_reduce through NumPy, for the functions and types that have no kernel."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fastconv._core.arrays import Shape, check_result_size


def _reduce_whole_blocks(image: np.ndarray, blocks: Shape, reduce: Callable[..., Any]) -> np.ndarray:
    counts = [size // block for size, block in zip(image.shape, blocks, strict=True)]
    steps = [stride * block for stride, block in zip(image.strides, blocks, strict=True)]
    view = np.lib.stride_tricks.as_strided(image, (*counts, *blocks), (*steps, *image.strides))
    return reduce(view, axis=tuple(range(image.ndim, 2 * image.ndim)))


def reduce_with_numpy(
    image: np.ndarray,
    blocks: Shape,
    reduce: Callable[..., Any],
    edge: str,
    fill: np.ndarray | None,
    copy: bool = True,
) -> np.ndarray:
    """With `copy`, `reduce` may spoil what it gets, as median(overwrite_input=True) does."""
    rests = [size % block for size, block in zip(image.shape, blocks, strict=True)]
    if fill is not None:
        shape = tuple(size + -size % block for size, block in zip(image.shape, blocks, strict=True))
        check_result_size(shape, image.dtype)
        padded = np.empty(shape, image.dtype)
        padded[...] = fill
        padded[tuple(map(slice, image.shape))] = image
        return _reduce_whole_blocks(padded, blocks, reduce)
    if edge == "drop" and image.size and any(map(operator.lt, image.shape, blocks)):
        # Some functions, np.median among them, fail on no blocks at all. One element shows the type.
        sample = _reduce_whole_blocks(image[(slice(1),) * image.ndim].copy(), (1,) * image.ndim, reduce)
        return np.empty(tuple(map(operator.floordiv, image.shape, blocks)), sample.dtype)
    if edge == "drop" or not any(rests):
        return _reduce_whole_blocks(image.copy("A") if copy else image, blocks, reduce)
    # Along each axis there are whole blocks and perhaps a shorter one, and each combination is one call.
    sections = [
        [(0, size - rest, block)] * (size >= block or size == 0) + [(size - rest, size, rest)] * (rest > 0)
        for size, block, rest in zip(image.shape, blocks, rests, strict=True)
    ]
    parts = [
        _reduce_whole_blocks(
            image[tuple(slice(start, stop) for start, stop, _ in section)].copy("A"),
            tuple(block for _, _, block in section),
            reduce,
        )
        for section in itertools.product(*sections)
    ]
    for axis in reversed(range(image.ndim)):
        count = len(sections[axis])
        parts = [np.concatenate(parts[i : i + count], axis) for i in range(0, len(parts), count)]
    return parts[0]
