"""Plans and runs the kernel for a convolution's filter and bias gradients.

Each is a sum over every output pixel, taken in stages so that it cannot drift: a panel of pixels in
registers, a slice of panels in one task, a wave of slices in NumPy, and waves pairwise. The cuts depend on
the shapes alone, so the result is the same for any number of threads.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from fastconv._arrays import ceil_div
from fastconv._extension import kernels
from fastconv.runtime import INSTRUCTION_SETS

Axis = tuple[int, int, int, int]  # kernel, stride, dilation, padding before

_PANEL_DEPTH, _SLICE_PANELS, _WAVE_SLICES = 128, 32, 32  # terms in each stage of the sum
_WAVE_BYTES = 16 << 20
_TASK_BYTES = 192 << 10  # a task's sums stay in L2
_TASKS = 16  # enough to share out evenly
TASK_PRODUCTS = 40_000  # vector multiplications that pay for starting a task or waking a thread
_TAP_MULTIPLE = 90  # whole register tiles, at nearly every height that they have


class Plan(NamedTuple):
    """The fields of the kernel's FilterGradientPlan, and what the caller needs besides."""

    vertical: Axis
    horizontal: Axis
    groups: int
    lanes_hold_filters: bool
    panel: tuple[int, int, int]
    panels_per_slice: int
    tile_columns: int
    tiles_per_task: int
    taps_per_task: int
    isa: int
    slices: int
    sums: int
    useful_threads: int


def even_part(total: int, most: int) -> int:
    """The size that cuts `total` into the fewest near-equal parts of at most `most`."""
    return ceil_div(total, ceil_div(total, max(most, 1)))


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
    dy_shape: tuple[int, ...],
    channels: int,
    axes: tuple[Axis, Axis],
    groups: int,
    itemsize: int,
    isa: int,
    force_filter_lanes: bool,
) -> Plan:
    images, all_filters, rows, columns = dy_shape
    _, vector_bytes, registers = INSTRUCTION_SETS[isa]
    lanes = vector_bytes // itemsize
    filters, taps = all_filters // groups, channels // groups * axes[0][0] * axes[1][0]
    hold_filters = force_filter_lanes or _filter_lanes_are_faster(filters, columns, axes[1][1], lanes)
    filter_lanes, pixel_lanes = (lanes, 1) if hold_filters else (1, lanes)

    panel = _panel(images, rows, columns, pixel_lanes)
    panels = math.prod(map(ceil_div, (images, rows, columns), panel))
    filter_vectors = ceil_div(filters, filter_lanes)
    tile_columns = even_part(filter_vectors, registers // 8)
    tiles = ceil_div(filter_vectors, tile_columns)
    products = groups * filter_vectors * (taps + 8) * images * rows * ceil_div(columns, pixel_lanes)
    wanted = max(1, min(_TASKS, products // TASK_PRODUCTS))

    # Cutting the filters packs x again, cutting the taps packs dy again, and each slice has sums of its own.
    room = _TASK_BYTES // (vector_bytes * tile_columns)
    slices = ceil_div(panels, _SLICE_PANELS)
    slices = max(
        slices, min(ceil_div(wanted, groups), panels // 4, _TASK_BYTES * 4 // (itemsize * filters * taps))
    )
    tiles_per_task = even_part(tiles, min(room // taps, tiles * groups * slices // wanted))
    tasks = groups * slices * ceil_div(tiles, tiles_per_task)
    taps_per_task = even_part(taps, min(room, ceil_div(taps * tasks, wanted)))
    taps_per_task = min(taps, ceil_div(taps_per_task, _TAP_MULTIPLE) * _TAP_MULTIPLE)
    panels_per_slice = ceil_div(panels, slices)
    return Plan(
        *axes,
        groups,
        hold_filters,
        panel,
        panels_per_slice,
        tile_columns,
        tiles_per_task,
        taps_per_task,
        isa,
        slices=ceil_div(panels, panels_per_slice),
        sums=all_filters * (taps + 1),
        useful_threads=max(1, products // TASK_PRODUCTS),
    )


def _sum_slices(
    x: np.ndarray, dy: np.ndarray, plan: Plan, first: int, count: int, threads: int
) -> np.ndarray:
    if count > _WAVE_SLICES or (count > 1 and count * plan.sums * dy.itemsize > _WAVE_BYTES):
        total = _sum_slices(x, dy, plan, first, count // 2, threads)
        rest = _sum_slices(x, dy, plan, first + count // 2, count - count // 2, threads)
        return np.add(total, rest, out=total)
    sums = np.empty((count, plan.sums), dy.dtype)
    kernels.filter_gradient(x, dy, sums, plan, first, min(threads, plan.useful_threads))
    return sums[0] if count == 1 else np.add.reduce(sums)


def _run(x: np.ndarray, dy: np.ndarray, plan: Plan, threads: int) -> np.ndarray:
    flags = dy.flags
    channels_last = plan.lanes_hold_filters and dy.transpose(0, 2, 3, 1).flags.c_contiguous
    if not (flags.aligned and (flags.c_contiguous or channels_last)):
        dy = dy.copy()
    with np.errstate(invalid="ignore", over="ignore"):
        return _sum_slices(x, dy, plan, 0, plan.slices, threads)


def filter_gradient(
    dy: np.ndarray, x: np.ndarray, axes: tuple[Axis, Axis], groups: int, threads: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return dweight and dbias in dy's type. The arrays are (N, C, H, W), checked, and dy is not empty."""
    problem = (dy.shape, x.shape[1], axes, groups, dy.itemsize, kernels.get_isa())
    plan = _plan(*problem, False)
    sums = _run(x, dy, plan, threads)
    if not plan.lanes_hold_filters and not np.isfinite(sums).all():
        # Lanes past the end of a row multiply x by zero, which spreads a NaN to taps that never read it.
        sums = _run(x, dy, _plan(*problem, True), threads)
    filters = dy.shape[1]
    return sums[:-filters].reshape(filters, -1, axes[0][0], axes[1][0]), sums[-filters:]
