"""Batches of images as the estimators take them: any sliceable array, read a bounded part at a time."""

import math
from typing import Any

import numpy as np
from scipy.sparse import issparse

from fastconv._io.pixels import first_not_finite, to_unit_floats
from fastconv.learn._base import check_choice

_BATCH_VALUES = 1 << 22


def as_images(X: Any, layout: str) -> tuple[Any, tuple[int, int, int]]:
    """`X` with memmaps, Dask, Zarr and HDF5 arrays left unread, and its (height, width, channels)."""
    check_choice("layout", layout, ("NHWC", "NCHW"))
    if issparse(X):
        raise TypeError("images must be a dense array, not a sparse one")
    if np.ma.is_masked(X):
        raise ValueError("the images have masked pixels; fill them first, as in images.filled(0)")
    if isinstance(X, list | tuple) and len(shapes := {np.shape(image) for image in X}) > 1:
        raise ValueError(f"the images differ in shape, as {sorted(shapes)[:2]} do; resize them to one")
    if not hasattr(X, "shape"):
        X = np.asarray(X)
    shape = tuple(X.shape)
    if len(shape) == 3:
        return X, (shape[1], shape[2], 1)
    if len(shape) != 4:
        axes = "(N, H, W, C)" if layout == "NHWC" else "(N, C, H, W)"
        raise ValueError(f"expected images as {axes} or (N, H, W), got shape {shape}")
    return X, shape[1:] if layout == "NHWC" else (shape[2], shape[3], shape[1])


def batch_size(X: Any) -> int:
    return max(1, _BATCH_VALUES // max(1, math.prod(X.shape[1:])))


def read_batch(X: Any, rows: slice | np.ndarray, layout: str) -> np.ndarray:
    """Those images, in their own type, with four axes."""
    batch = np.asarray(X[rows])
    if batch.dtype.kind not in "buif":
        raise TypeError(f"images must hold real numbers, not {batch.dtype}")
    return batch if batch.ndim == 4 else np.expand_dims(batch, layout.index("C"))


def unit_batch(X: Any, rows: slice | np.ndarray, layout: str, white: float) -> np.ndarray:
    """Those images as finite float32, with 1 for white."""
    batch = to_unit_floats(read_batch(X, rows, layout), white)
    if (bad := first_not_finite(batch)) is not None:
        index = rows.start + bad if isinstance(rows, slice) else rows[bad]
        raise ValueError(f"image {index} holds NaN or infinite pixels")
    return batch
