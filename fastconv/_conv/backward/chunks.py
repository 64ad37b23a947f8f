"""Copies for kernels that need dense arrays, a few images at a time so that they stay small."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fastconv._core.arrays import dense, empty_result, image_chunks

_LAST, _FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def dense_maps(array: np.ndarray, dtype: np.dtype, channels_last: bool) -> np.ndarray:
    """An (N, C, H, W) array that is dense in memory, with its channels first or last."""
    return dense(array.transpose(_LAST), dtype).transpose(_FIRST) if channels_last else dense(array, dtype)


def is_dense(array: np.ndarray, channels_last: bool) -> bool:
    flags = (array.transpose(_LAST) if channels_last else array).flags
    return flags.c_contiguous and flags.aligned


def run_dense(
    run: Callable[[np.ndarray, np.ndarray], object],
    dy: np.ndarray,
    dx: np.ndarray,
    channels_last: bool,
    grain: int = 1,
    any_strides: bool = False,
) -> None:
    """Fill dx by `run(dy, dx)`, on dense arrays of dx's type. With `any_strides`, dx need not be dense."""
    reads = dy.dtype == dx.dtype and is_dense(dy, channels_last)
    writes = dx.flags.aligned if any_strides else is_dense(dx, channels_last)
    if reads and writes:
        run(dy, dx)
        return
    for chunk in image_chunks(len(dx), (dy.size * (not reads) + dx.size * (not writes)) * dx.itemsize, grain):
        target = result = dx[chunk]
        if not writes and channels_last:
            result = empty_result(target.transpose(_LAST).shape, dx.dtype).transpose(_FIRST)
        elif not writes:
            result = empty_result(target.shape, dx.dtype)
        run(dense_maps(dy[chunk], dx.dtype, channels_last), result)
        if not writes:
            target[...] = result
