"""All three gradients of a convolution with one filter for each channel, in one pass over the arrays."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from fastconv._conv.backward.filters import split_sums, sum_slices
from fastconv._core.arrays import Shape, dense
from fastconv._core.extension import kernels
from fastconv._core.machine import Machine
from fastconv._core.window import Window, ceil_div, even_part

_LONGEST_STRIDE = 8  # each phase has its own loop
_BAND_TILES, _SLICE_BANDS = 96, 32  # terms in each stage of a weight's sum
_TASKS = 16  # enough to share out evenly


class _Plan(NamedTuple):
    kernel: kernels.ChannelGradientKernel
    slices: int
    useful_threads: int


@functools.lru_cache(maxsize=256)
def _plan(
    shape: Shape,
    windows: tuple[Window, ...],
    channels_last: bool,
    itemsize: int,
    machine: Machine,
) -> _Plan | None:
    """For dense arrays, of which the input is (N, C, H, W). None where the kernel does not suit them."""
    (images, channels, height, width), (down, across) = shape, windows
    lanes, tile = machine.vector_bytes // itemsize, machine.registers // 4
    row_tiles = ceil_div(ceil_div(width, across.stride), tile)
    overlap = ceil_div(down.kernel, down.phases) * ceil_div(across.kernel, across.phases)
    if (
        2 * channels < lanes
        or overlap > 128
        or any(w.stride > _LONGEST_STRIDE or max(w.before, w.after) >= w.span for w in windows)
        or row_tiles > _BAND_TILES
    ):
        return None

    # Bands overlap by a window, so they are tall enough for that to matter little.
    row_bytes = machine.vector_bytes * (
        (width + 2 * across.span) / across.stride / down.stride + width * (not channels_last)
    )
    least_rows = 4 * down.span
    if row_bytes * min(least_rows, height + 2 * down.span) > 4 * machine.l2_bytes:
        return None
    vectors, room = ceil_div(channels, lanes), machine.l2_bytes // 4
    block = even_part(vectors, int(room / row_bytes / min(least_rows, height))) if channels_last else 1
    if not channels_last:
        room = machine.l1_bytes * 2 // 3
    rows = max(int(room / row_bytes / block), least_rows)
    rows = min(rows, _BAND_TILES // row_tiles * down.stride)
    threads = machine.threads_worth(images * vectors * height * width * (6 + overlap))
    blocks, wanted = ceil_div(vectors, block), min(_TASKS, threads)
    rows = even_part(height, min(rows, max(height * images * blocks // wanted, least_rows)))
    bands = images * ceil_div(height, rows)
    slice_bands = even_part(
        bands, min(_SLICE_BANDS, bands * blocks // wanted, 2**22 // (block * rows * width * overlap))
    )
    kernel = kernels.ChannelGradientKernel(
        machine.isa,
        vertical=down._asdict(),
        horizontal=across._asdict(),
        channels_last=channels_last,
        band_rows=rows,
        bands_per_slice=slice_bands,
        block_vectors=block,
    )
    return _Plan(kernel, ceil_div(bands, slice_bands), threads)


def depthwise_gradients(
    dy: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray,
    dx: np.ndarray | None,
    windows: tuple[Window, ...],
    channels_last: bool,
    machine: Machine,
    threads: int,
) -> tuple[np.ndarray, np.ndarray] | None:
    """Fill dx and return dweight and dbias, or return None. The arrays are (N, C, H, W) and not empty.

    `channels_last` says how dx lies in memory.
    """
    dtype = dy.dtype
    plan = _plan(x.shape, windows, channels_last, dtype.itemsize, machine)
    # The kernel multiplies by its margins of zeros, which would spread a value that is not finite.
    if plan is None or not np.isfinite(weight).all():
        return None
    order, back = ((0, 2, 3, 1), (0, 3, 1, 2)) if channels_last else ((0, 1, 2, 3),) * 2
    x, dy = (dense(array.transpose(order), dtype).transpose(back) for array in (x, dy))
    weight, threads = dense(weight, dtype), min(threads, plan.useful_threads)

    def run(sums: np.ndarray, first: int) -> None:
        plan.kernel.run(x, dy, dx, weight, sums, first, len(sums), threads)

    sums = sum_slices(run, plan.slices, weight.size + len(weight), dtype)
    return split_sums(sums, len(weight), windows) if np.isfinite(sums).all() else None
