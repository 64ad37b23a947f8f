"""Batches of images as the estimators take them: any sliceable array, read a bounded part at a time."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import issparse

from fastconv._core.arrays import on_host
from fastconv._io.pixel_scale import MANY_IMAGES, SAMPLE_IMAGES, PixelScale, spread_rows
from fastconv._io.pixels import has_bands_at_other_end, in_memory
from fastconv.learn._base import check_choice

_BATCH_VALUES = 1 << 22


def as_images(X: Any, layout: str) -> tuple[Any, tuple[int, int, int]]:
    """`X` with memmaps, Dask, Zarr and HDF5 arrays left unread, and its (height, width, channels)."""
    check_choice("layout", layout, ("NHWC", "NCHW"))
    if issparse(on_host(X, "the batch of images")):
        raise TypeError("images must be a dense array, not a sparse one")
    if not hasattr(X, "shape"):
        X = in_memory(X)
    shape = tuple(X.shape)
    if len(shape) == 3:
        return X, (shape[1], shape[2], 1)
    if len(shape) != 4:
        axes = "(N, H, W, C)" if layout == "NHWC" else "(N, C, H, W)"
        raise ValueError(f"expected images as {axes} or (N, H, W), got shape {shape}")
    return X, shape[1:] if layout == "NHWC" else (shape[2], shape[3], shape[1])


def layout_advice(layout: str) -> str:
    return f'should it be layout="{"NCHW" if layout == "NHWC" else "NHWC"}"?'


def check_training_shape(X: Any, layout: str, check_order: bool) -> None:
    shape, (height, width, channels) = tuple(X.shape), as_images(X, layout)[1]
    if not all(shape):
        raise ValueError(f"there are no images to learn from: the shape is {shape}")
    if check_order and len(shape) == 4 and has_bands_at_other_end(shape[1:], layout):
        raise ValueError(
            f"read as {layout}, images of shape {shape} have {channels} channels of {height}x{width} pixels; "
            f"{layout_advice(layout)} If not, set check_images=False"
        )


def check_channels(X: Any, layout: str, wanted: int) -> None:
    shape, channels = tuple(X.shape), as_images(X, layout)[1][2]
    if channels != wanted:
        at_other_end = len(shape) == 4 and shape[4 - layout.index("C")] == wanted
        hint = f"; {layout_advice(layout)}" if at_other_end else ""
        if len(shape) == 3 and shape[layout.index("C") - 1] == wanted:
            hint = "; for one image, pass image[None]"
        raise ValueError(
            f"the filters have {wanted} channels, but {layout} images of {shape} have {channels}{hint}"
        )


def batch_size(X: Any) -> int:
    return max(1, _BATCH_VALUES // max(1, math.prod(X.shape[1:])))


def read_batch(X: Any, rows: slice | np.ndarray, layout: str) -> np.ndarray:
    """Those images, in their own type and with their mask, with four axes."""
    batch = in_memory(X[rows])
    if batch.dtype.kind not in "buif":
        raise TypeError(f"images must hold real numbers, not {batch.dtype}")
    return batch if batch.ndim == 4 else np.expand_dims(batch, layout.index("C"))


@dataclass
class ScaledImages:
    """Images that read as finite float32 batches on a model's scale."""

    images: Any
    layout: str
    scale: PixelScale
    fill: bool = False
    check: bool = True
    first: int = 0  # the number by which messages name the first image

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.images.shape)

    @cached_property
    def _units(self) -> dict[np.dtype, float]:
        """Decided once for all batches, so that a run of dark images is judged with the rest."""
        rows = spread_rows(self.shape[0], min(SAMPLE_IMAGES, max(MANY_IMAGES, batch_size(self) // 4)))
        sample = read_batch(self.images, rows, self.layout)
        return {sample.dtype: self.scale.unit_of(sample, self.layout.index("C"), self.check)}

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        numbers = self.first + (np.arange(*rows.indices(self.shape[0])) if isinstance(rows, slice) else rows)
        batch, bands = read_batch(self.images, rows, self.layout), self.layout.index("C")
        if batch.dtype not in self._units:  # a folder may mix 8-bit and 16-bit files
            self._units[batch.dtype] = self.scale.unit_of(batch, bands, self.check)
        if self.check:
            self.scale.check_each(batch, bands, self._units[batch.dtype], numbers)
        return self.scale.apply(
            batch, bands, self._units[batch.dtype], numbers, fill=self.fill, check=self.check
        )
