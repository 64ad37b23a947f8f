"""medfilt and medfilt2d."""

from __future__ import annotations

import operator
import warnings
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._dropin.correlation import operand
from fastconv._dropin.originals import hand_back
from fastconv.ndimage._ranks import median_filter


def _odd_sizes(kernel_size: Any, rank: int) -> tuple[int, ...] | None:
    """None for anything but one positive integer, or one for each axis."""
    given = kernel_size.tolist() if isinstance(kernel_size, np.ndarray) else kernel_size
    listed = given if isinstance(given, (list, tuple)) else (3 if given is None else given,) * rank
    try:
        sizes = tuple(map(operator.index, listed))
    except TypeError:
        return None
    if len(sizes) != rank or min(sizes) < 0:
        return None
    if not all([size % 2 for size in sizes]):
        raise ValueError(f"Each element of kernel_size should be odd. It is {kernel_size!r}")
    return sizes


def medfilt(volume: ArrayLike, kernel_size: Any = None, *, workers: int | None = None) -> np.ndarray:
    """The median of a box around each element, with zeros outside. Its odd sizes are 3 by default."""
    x = np.atleast_1d(operand(volume))
    if x.dtype.kind not in "iu" and x.dtype.char not in "fd":
        raise ValueError(f"dtype={x.dtype} is not supported by medfilt")
    if (sizes := _odd_sizes(kernel_size, x.ndim)) is None:
        return hand_back("signal.medfilt", volume, kernel_size)
    if any(map(operator.gt, sizes, x.shape)):
        warnings.warn("kernel_size exceeds volume extent: the volume will be zero-padded.", stacklevel=2)
    return median_filter(x, sizes, mode="constant", workers=workers)


def medfilt2d(input: ArrayLike, kernel_size: Any = 3, *, workers: int | None = None) -> np.ndarray:
    """The same as `medfilt`, for an image."""
    x = operand(input)
    if x.dtype.char not in "Bfd":
        return medfilt(x, kernel_size, workers=workers)
    if x.ndim != 2 or (sizes := _odd_sizes(kernel_size, 2)) is None:
        return hand_back("signal.medfilt2d", input, kernel_size)
    return median_filter(x, sizes, mode="constant", workers=workers)
