"""Plans and runs the kernel for a convolution's filter and bias gradients.

Each is a sum over every output pixel, taken in stages so that it cannot drift: a panel of pixels in
registers, a slice of panels in one task, a wave of slices in NumPy, and waves pairwise. The cuts depend on
the shapes alone, so the result is the same for any number of threads.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastconv._conv.backward.chunks import is_dense
from fastconv._core.arrays import Shape
from fastconv._core.extension import kernels
from fastconv._core.machine import Machine
from fastconv._core.window import Window, ceil_div, even_part

_PANEL_DEPTH, _SLICE_PANELS, _WAVE_SLICES = 128, 32, 32  # terms in each stage of the sum
_WAVE_BYTES = 16 << 20
_TASKS = 16  # enough to share out evenly
_TAP_MULTIPLE = 90  # whole register tiles, at nearly every height that they have


class _Slices(NamedTuple):
    kernel: kernels.FilterGradientKernel
    lanes_hold_filters: bool
    number: int
    sums: int  # in each
    useful_threads: int


def _panel(images: int, rows: int, columns: int, lanes: int) -> tuple[int, int, int]:
    vectors = ceil_div(columns, lanes)
    if vectors > _PANEL_DEPTH:
        return 1, 1, even_part(vectors, _PANEL_DEPTH) * lanes
    return (
        even_part(images, _PANEL_DEPTH // (rows * vectors)),
        even_part(rows, _PANEL_DEPTH // vectors),
        columns,
    )


def _filter_lanes_are_faster(filters: int, columns: int, stride: int, lanes: int) -> bool:
    # Along a row the loads are unaligned, and with a stride they need every row split into phases.
    along_rows = ceil_div(columns, lanes) * max(filters * 1.25, 2) * (1.5 if stride > 1 else 1)
    return ceil_div(filters, lanes) * columns <= along_rows


@functools.lru_cache(maxsize=256)
def _plan(
    dy_shape: Shape,
    channels: int,
    windows: tuple[Window, ...],
    groups: int,
    itemsize: int,
    machine: Machine,
    threads: int,
    force_filter_lanes: bool,
) -> _Slices:
    images, all_filters, rows, columns = dy_shape
    (down, across), vector_bytes = windows, machine.vector_bytes
    task_bytes = machine.l2_bytes * 3 // 8  # a task's sums stay in L2, beside its packed x and dy
    lanes = vector_bytes // itemsize
    filters, taps = all_filters // groups, channels // groups * down.kernel * across.kernel
    hold_filters = force_filter_lanes or _filter_lanes_are_faster(filters, columns, across.stride, lanes)
    filter_lanes, pixel_lanes = (lanes, 1) if hold_filters else (1, lanes)

    panel = _panel(images, rows, columns, pixel_lanes)
    panels = math.prod(map(ceil_div, (images, rows, columns), panel))
    filter_vectors = ceil_div(filters, filter_lanes)
    tile_columns = even_part(filter_vectors, machine.tile_columns)
    tiles = ceil_div(filter_vectors, tile_columns)
    products = groups * filter_vectors * (taps + 8) * images * rows * ceil_div(columns, pixel_lanes)
    useful_threads = machine.threads_worth(products)
    wanted = min(_TASKS, useful_threads)

    # Cutting the filters packs x again, cutting the taps packs dy again, and each slice has sums of its own.
    room = task_bytes // (vector_bytes * tile_columns)
    slices = ceil_div(panels, _SLICE_PANELS)
    slices = max(
        slices, min(ceil_div(wanted, groups), panels // 4, task_bytes * 2 // (itemsize * filters * taps))
    )
    # Only slices affect the rounding, so the other cuts are made only for threads that are there.
    wanted = 1 if threads == 1 else min(4 * threads, useful_threads)
    tiles_per_task = even_part(tiles, min(room // taps, tiles * groups * slices // wanted))
    tasks = groups * slices * ceil_div(tiles, tiles_per_task)
    taps_per_task = even_part(taps, min(room, ceil_div(taps * tasks, wanted)))
    taps_per_task = min(taps, ceil_div(taps_per_task, _TAP_MULTIPLE) * _TAP_MULTIPLE)
    panels_per_slice = ceil_div(panels, slices)
    kernel = kernels.FilterGradientKernel(
        machine.isa,
        vertical=down._asdict(),
        horizontal=across._asdict(),
        groups=groups,
        lanes_hold_filters=hold_filters,
        panel=dict(zip(("images", "rows", "columns"), panel, strict=True)),
        panels_per_slice=panels_per_slice,
        tile_columns=tile_columns,
        tiles_per_task=tiles_per_task,
        taps_per_task=taps_per_task,
    )
    return _Slices(
        kernel, hold_filters, ceil_div(panels, panels_per_slice), all_filters * (taps + 1), useful_threads
    )


def sum_slices(
    run: Callable[[np.ndarray, int], None], count: int, length: int, dtype: np.dtype, first: int = 0
) -> np.ndarray:
    """`run(sums, first)` fills a row of `length` sums for each slice from the first on."""
    if count > _WAVE_SLICES or (count > 1 and count * length * dtype.itemsize > _WAVE_BYTES):
        sums = sum_slices(run, count // 2, length, dtype, first)
        rest = sum_slices(run, count - count // 2, length, dtype, first + count // 2)
        with np.errstate(invalid="ignore", over="ignore"):
            return np.add(sums, rest, out=sums)
    sums = np.empty((count, length), dtype)
    run(sums, first)
    with np.errstate(invalid="ignore", over="ignore"):
        return sums[0] if count == 1 else np.add.reduce(sums)


def split_sums(sums: np.ndarray, filters: int, windows: tuple[Window, ...]) -> tuple[np.ndarray, np.ndarray]:
    """dweight and dbias."""
    return sums[:-filters].reshape(filters, -1, *(window.kernel for window in windows)), sums[-filters:]


def _run(x: np.ndarray, dy: np.ndarray, plan: _Slices, threads: int) -> np.ndarray:
    if not (is_dense(dy, False) or is_dense(dy, True)):
        dy = dy.copy()
    threads = min(threads, plan.useful_threads)
    return sum_slices(
        lambda sums, first: plan.kernel.run(x, dy, sums, first, threads), plan.number, plan.sums, dy.dtype
    )


def filter_gradient(
    dy: np.ndarray, x: np.ndarray, windows: tuple[Window, ...], groups: int, machine: Machine, threads: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return dweight and dbias in dy's type. The arrays are (N, C, H, W), checked, and dy is not empty."""
    problem = (dy.shape, x.shape[1], windows, groups, dy.itemsize, machine, threads)
    plan = _plan(*problem, False)
    sums = _run(x, dy, plan, threads)
    if not plan.lanes_hold_filters and not np.isfinite(sums).all():
        # Lanes past the end of a row multiply x by zero, which spreads a NaN to taps that never read it.
        sums = _run(x, dy, _plan(*problem, True), threads)
    return split_sums(sums, dy.shape[1], windows)
