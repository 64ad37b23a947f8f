"""Plans for the kernel that singles out a place in each window. It works on dense arrays of one type."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter

import numpy as np

from fastconv._core.arrays import Shape, check_result_size, dense, empty_result
from fastconv._core.dtypes import FLOAT64, kernel_type
from fastconv._core.extension import kernels
from fastconv._core.machine import Machine
from fastconv._core.window import POINT, Window, volume
from fastconv.pooling._options import PLANS_KEPT, Pooling
from fastconv.runtime import thread_count

Selection = kernels.Selection


@dataclass(slots=True, eq=False)
class Selector:
    shape: Shape  # of the pooled array
    dtype: np.dtype  # that the kernel works in
    order: Shape | None  # transposes an array to the order in which the kernel has it in memory
    back: Shape  # undoes that
    abutting: bool
    channels: int  # that lie together at each pixel
    machine: Machine
    kernel: kernels.SelectKernel | None  # None if there is nothing to do

    def dense(self, array: np.ndarray, dtype: np.dtype | None = None) -> np.ndarray:
        """The same values, stored as the kernel needs them. It is a copy only if it must be."""
        dtype = self.dtype if dtype is None else dtype
        if self.order is None:
            return dense(array, dtype)
        return dense(array.transpose(self.order), dtype).transpose(self.back)

    def is_dense(self, shape: Shape, strides: Shape, dtype: np.dtype, wanted: np.dtype | None = None) -> bool:
        """Whether such an array is already stored so."""
        step = dtype.itemsize
        for axis in reversed(self.order or range(len(shape))):
            if shape[axis] > 1 and strides[axis] != step:
                return False
            step *= shape[axis]
        return dtype == (self.dtype if wanted is None else wanted)

    def empty(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        if self.order is None:
            return empty_result(shape, dtype)
        return empty_result(itemgetter(*self.order)(shape), dtype).transpose(self.back)

    def run(
        self,
        x: np.ndarray | None,
        given: np.ndarray | None,
        out: np.ndarray,
        indices: np.ndarray | None,
        workers: int | None,
    ) -> None:
        """Every array must come from dense() or empty()."""
        threads = thread_count(workers)
        if self.kernel is not None:
            self.kernel.run(x, given, out, indices, threads)


def _storage_order(shape: Shape, strides: Shape, spatial: range) -> Shape:
    """The channel axis goes where it already is in memory, whatever its place in the shape."""
    axes = list(range(len(shape)))
    if len(shape) == len(spatial):
        return tuple(axes)
    channel = spatial.stop if spatial.stop < len(shape) else spatial.start - 1
    steps = [abs(strides[axis]) for axis in spatial if shape[axis] > 1]
    if shape[channel] > 1 and steps:
        axes.remove(channel)
        axes.insert(len(axes) - (0 if 0 < abs(strides[channel]) < min(steps) else len(spatial)), channel)
    return tuple(axes)


@lru_cache(PLANS_KEPT)
def plan_selection(
    selection: kernels.Selection,
    shape: Shape,
    strides: Shape,
    dtype: np.dtype,
    pooling: Pooling,
    machine: Machine,
    divisor: int | None = None,
) -> Selector:
    pooling = pooling.fitted(shape)
    pooled, spatial = pooling.result_shape(shape), pooling.spatial(len(shape))
    check_result_size(shape, dtype)  # a dense copy, or a gradient, is as large
    order = _storage_order(shape, strides, spatial)
    channels, windows = shape[order[-1]] if order[-1] not in spatial else 1, volume(pooling.windows, POINT)
    sizes, outputs = (
        volume(shape[spatial.start : spatial.stop], 1),
        volume(pooled[spatial.start : spatial.stop], 1),
    )
    pixels = math.prod(sizes)
    if pixels * channels >= 2**31 and dtype.itemsize == 4:
        dtype = FLOAT64  # positions are held in lanes as wide as the values'
    axes = zip(windows, sizes, outputs, strict=True)
    abutting = all(
        [w.before == 0 and w.kernel == w.span == w.stride and w.reach(n) <= size for w, size, n in axes]
    )
    if len(spatial) == 2 and sizes[2] == windows[2].kernel and abutting and channels == 1:
        # Windows of whole rows are runs, and flat indices stay the same.
        run = windows[1].kernel * sizes[2]
        windows, sizes, outputs = (POINT, POINT, Window(run, run)), (1, 1, pixels), (1, 1, outputs[1])
    kernel = None
    if 0 not in shape:
        deep, down, across = windows
        band_bytes = 1 << (machine.l1_bytes // 2).bit_length() - 1  # stays in L1, strip after strip
        row_step = down.stride * sizes[2] * channels
        band = max(band_bytes // (row_step * deep.kernel * dtype.itemsize), 1)
        if selection == Selection.largest_gradient:
            band = max(band, 4 * ((down.span - 1) // down.stride))  # each band repeats that many earlier rows
        ahead = min(max(band * row_step, band_bytes // dtype.itemsize), 1 << 15)
        kernel = kernels.SelectKernel(
            isa=machine.isa,
            selection=selection,
            dtype=kernel_type(dtype),
            windows=windows,
            sizes=sizes,
            outputs=outputs,
            band=band,
            planes=math.prod(shape) // (pixels * channels),
            planes_per_band=max(band // (outputs[0] * outputs[1]), 1),
            channels=channels,
            ahead=ahead if math.prod(shape) * dtype.itemsize > machine.l3_bytes // 16 else 0,
            divisor=divisor or deep.kernel * down.kernel * across.kernel,
        )
    back = tuple(map(order.index, range(len(order))))
    moved = None if list(order) == sorted(order) else order
    return Selector(pooled, dtype, moved, back, abutting, channels, machine, kernel)
