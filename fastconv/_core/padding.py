"""Padded copies in NumPy, for the few callers that cannot leave the padding to a kernel."""

from __future__ import annotations

import numpy as np

from fastconv._core.extension import kernels
from fastconv._core.window import BOUNDARIES


def sources(start: int, stop: int, size: int, boundary: str) -> np.ndarray:
    """For each position of an extended axis, its index in the array, or -1 for the fill value."""
    positions = np.arange(start, stop)
    outside, code = (positions < 0) | (positions >= size), BOUNDARIES[boundary]
    positions[outside] = (
        -1 if boundary == "constant" else [kernels.fold(i, size, code) for i in positions[outside].tolist()]
    )
    return positions


def gather(x: np.ndarray, axis: int, indices: np.ndarray, fill: np.ndarray | None = None) -> np.ndarray:
    """`fill` has one element, and the type of the result. By default it is zero."""
    x, shape = (
        x if fill is None else x.astype(fill.dtype, copy=False),
        (*x.shape[:axis], len(indices), *x.shape[axis + 1 :]),
    )
    gathered = x.take(indices, axis) if x.shape[axis] else np.empty(shape, x.dtype)
    gathered.swapaxes(0, axis)[indices < 0] = 0 if fill is None else fill[0]
    return gathered
