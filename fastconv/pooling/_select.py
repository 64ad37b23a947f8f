"""Plans for the kernel that singles out a place in each window. It works on dense arrays of one type."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from fastconv._arrays import check_result_size, empty_result
from fastconv._extension import kernels
from fastconv.pooling._reduce import as_plan, pack_axis, type_code
from fastconv.pooling._tiling import CACHED_BYTES
from fastconv.pooling._windows import PLANS_KEPT, Geometry, Shape, Window, locate
from fastconv.runtime import thread_count

# In the order of the extension's Selection.
LARGEST, DRAWN, EXPECTED, LARGEST_GRADIENT, MEAN_GRADIENT = range(5)

BAND_BYTES = 1 << 14  # of input, which stays in L1 while the kernel goes down it strip by strip


@dataclass(frozen=True, slots=True)
class Plan:
    geometry: Geometry
    shape: Shape  # of the pooled array
    dtype: np.dtype  # that the kernel works in
    order: Shape | None  # transposes an array to the order in which the kernel has it in memory
    back: Shape  # undoes that
    abutting: bool
    packed: np.ndarray | None  # None if there is nothing to do

    def dense(self, array: np.ndarray) -> np.ndarray:
        """The same values, stored as the kernel needs them. It is a copy only if it must be."""
        if self.order is None:
            array = np.ascontiguousarray(array, self.dtype)
            return array if array.flags.aligned else array.copy()
        stored = np.require(array.transpose(self.order), self.dtype, ["C", "A"])
        return stored.transpose(self.back)

    def empty(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        if self.order is None:
            return empty_result(shape, dtype)
        return empty_result(tuple(shape[axis] for axis in self.order), dtype).transpose(self.back)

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
        if self.packed is not None:
            kernels.select_in_windows(self.packed, x, given, out, indices, threads)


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
    selection: int,
    shape: Shape,
    strides: Shape,
    dtype: np.dtype,
    key: tuple[Any, ...],
    divisor: int | None = None,
) -> Plan:
    geometry = locate(shape, key)
    check_result_size(shape, dtype)  # a dense copy, or a gradient, is as large
    order = _storage_order(shape, strides, geometry.spatial)
    channels = shape[order[-1]] if order[-1] not in geometry.spatial else 1
    windows = [Window(1, 1)] * (3 - len(geometry.spatial)) + [geometry.windows[a] for a in geometry.spatial]
    pixels = math.prod(window.size for window in windows)
    if pixels * channels >= 2**31 and dtype.itemsize == 4:
        dtype = np.dtype(np.float64)  # positions are held in lanes as wide as the values'
    abutting = all(w.before == 0 and w.kernel == w.span == w.stride and w.end <= w.size for w in windows)
    if len(geometry.spatial) == 2 and windows[2].size == windows[2].kernel and abutting and channels == 1:
        # Windows of whole rows are runs, and flat indices stay the same.
        size, outputs, kernel = pixels, windows[1].outputs, windows[1].kernel * windows[2].size
        windows[1:] = Window(1, 1), Window(size, outputs, kernel, kernel)
    packed = None
    if 0 not in shape:
        depth, rows, columns = windows

        row_step = rows.stride * columns.size * channels
        band = max(BAND_BYTES // (row_step * depth.kernel * dtype.itemsize), 1)
        if selection == LARGEST_GRADIENT:
            band = max(band, 4 * ((rows.span - 1) // rows.stride))  # each band repeats that many earlier rows
        ahead = min(max(band * row_step, BAND_BYTES // dtype.itemsize), 1 << 15)
        header = struct.pack(
            "7qd",
            selection,
            type_code(dtype),
            math.prod(shape) // (pixels * channels),
            max(band // (rows.outputs * depth.outputs), 1),
            channels,
            ahead if math.prod(shape) * dtype.itemsize > 4 * CACHED_BYTES else 0,
            abutting,
            divisor or math.prod(window.kernel for window in windows),
        )
        packed = as_plan(header + b"".join(pack_axis(w, 0, 0, min(band, w.outputs)) for w in windows))
    back = tuple(order.index(axis) for axis in range(len(order)))
    return Plan(
        geometry,
        geometry.shape,
        dtype,
        None if list(order) == sorted(order) else order,
        back,
        abutting,
        packed,
    )
