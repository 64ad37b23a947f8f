"""The gradients of a convolution with one filter for each channel: all three in one pass, or dx alone."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from fastconv._conv.backward.chunks import dense_maps, run_dense
from fastconv._conv.backward.filters import split_sums, sum_slices
from fastconv._core.arrays import Shape, dense
from fastconv._core.extension import kernels
from fastconv._core.machine import Machine
from fastconv._core.window import Window, ceil_div, even_part

_LONGEST_STRIDE = 8  # each phase has its own loop
_BAND_TILES, _SLICE_BANDS = 96, 32  # terms in each stage of a weight's sum
_WALK_TERMS = 64  # the same for the 3x3 kernel: steps in registers, and then such sums in memory
_TASKS = 16  # enough to share out evenly


class _Cuts(NamedTuple):
    band_rows: int
    bands_per_slice: int
    block_vectors: int
    useful_threads: int


class _Plan(NamedTuple):
    kernel: kernels.ChannelGradientKernel
    slices: int
    useful_threads: int


def _walking(
    shape: Shape, windows: tuple[Window, ...], channels_last: bool, itemsize: int, machine: Machine
) -> _Cuts | None:
    """For the kernel that is made for 3x3 windows."""
    (images, channels, height, width), stride = shape, windows[0].stride
    lanes = machine.vector_bytes // itemsize
    if stride > 2 or any(w[:3] != (3, stride, 1) or max(w.before, w.after) > 1 for w in windows):
        return None
    vectors, strips = ceil_div(channels, lanes), ceil_div(width, lanes)
    threads = machine.threads_worth(images * vectors * height * width * 15)
    wanted = min(_TASKS, threads)
    if channels_last:
        terms = ceil_div(windows[1].outputs(width), _WALK_TERMS)
        if channels < lanes or terms > _WALK_TERMS or width * channels * itemsize > machine.l2_bytes:
            return None
        if channels * itemsize % 4096 == 0:  # every pixel of a walk would fall in one set of L1
            return None
        # A band's rows stay in L2 while each vector of channels walks them.
        rows = min(machine.l2_bytes // 16 // (width * channels * itemsize), _WALK_TERMS // terms)
        rows = even_part(height, min(rows, images * height // wanted))
        bands = images * ceil_div(height, rows)
        return _Cuts(
            rows, even_part(bands, min(_WALK_TERMS // terms // rows, bands // wanted)), vectors, threads
        )
    terms = strips * ceil_div(windows[0].outputs(height), _WALK_TERMS)
    if (
        machine.vector_bytes < 32  # narrower vectors have no quick masks
        or terms > _WALK_TERMS
        or height * width * itemsize > machine.l2_bytes // 8
        or (2 * width < strips * lanes and 2 * channels >= lanes)
    ):
        return None
    return _Cuts(height, even_part(images, min(_WALK_TERMS // terms, images * vectors // wanted)), 1, threads)


def _gathering(
    shape: Shape,
    windows: tuple[Window, ...],
    channels_last: bool,
    itemsize: int,
    machine: Machine,
    sums: bool,
) -> _Cuts | None:
    """For the kernel that takes any window. The weights' `sums` limit the size of a band."""
    (images, channels, height, width), (down, across) = shape, windows
    lanes, tile = machine.vector_bytes // itemsize, machine.registers // 4
    row_tiles = ceil_div(ceil_div(width, across.stride), tile)
    overlap = ceil_div(down.kernel, down.phases) * ceil_div(across.kernel, across.phases)
    if (
        2 * channels < lanes
        or overlap > 128
        or any(w.stride > _LONGEST_STRIDE or max(w.before, w.after) >= w.span for w in windows)
        or (sums and row_tiles > _BAND_TILES)
    ):
        return None
    # For dx alone, other kernels win where many windows overlap, or where channels leave lanes empty.
    sparse = 4 * channels < 3 * ceil_div(channels, lanes) * lanes
    if not sums and (overlap > 36 or (sparse and not channels_last and across.stride <= 2)):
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
    if sums:
        rows = min(rows, _BAND_TILES // row_tiles * down.stride)
    threads = machine.threads_worth(images * vectors * height * width * (6 + overlap))
    blocks, wanted = ceil_div(vectors, block), min(_TASKS, threads)
    rows = even_part(height, min(rows, max(height * images * blocks // wanted, least_rows)))
    bands = images * ceil_div(height, rows)
    slice_bands = even_part(
        bands, min(_SLICE_BANDS, bands * blocks // wanted, 2**22 // (block * rows * width * overlap))
    )
    return _Cuts(rows, slice_bands, block, threads)


@functools.lru_cache(maxsize=256)
def _plan(
    shape: Shape,
    windows: tuple[Window, ...],
    channels_last: bool,
    itemsize: int,
    machine: Machine,
    sums: bool,
) -> _Plan | None:
    """For dense arrays, of which the input is (N, C, H, W). None where neither kernel suits them."""
    problem = shape, windows, channels_last, itemsize, machine
    walking = _walking(*problem) if sums else None
    if not (cuts := walking or _gathering(*problem, sums)):
        return None
    kernel = kernels.ChannelGradientKernel(
        machine.isa,
        walking is not None,
        vertical=windows[0]._asdict(),
        horizontal=windows[1]._asdict(),
        channels_last=channels_last,
        band_rows=cuts.band_rows,
        bands_per_slice=cuts.bands_per_slice,
        block_vectors=cuts.block_vectors,
    )
    bands = shape[0] * ceil_div(shape[2], cuts.band_rows)
    return _Plan(kernel, ceil_div(bands, cuts.bands_per_slice), cuts.useful_threads)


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
    plan = _plan(x.shape, windows, channels_last, dtype.itemsize, machine, True)
    # The kernel multiplies by its margins of zeros, which would spread a value that is not finite.
    if plan is None or not np.isfinite(weight).all():
        return None
    x, dy = dense_maps(x, dtype, channels_last), dense_maps(dy, dtype, channels_last)
    weight, threads = dense(weight, dtype), min(threads, plan.useful_threads)

    def run(sums: np.ndarray, first: int) -> None:
        plan.kernel.run(x, dy, dx, weight, None, sums, first, len(sums), threads)

    sums = sum_slices(run, plan.slices, weight.size + len(weight), dtype)
    return split_sums(sums, len(weight), windows) if np.isfinite(sums).all() else None


def depthwise_input_gradient(
    dy: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    dx: np.ndarray,
    windows: tuple[Window, ...],
    channels_last: bool,
    machine: Machine,
    threads: int,
) -> bool:
    """Fill dx and add the bias, or return False. The arrays are (N, C, H, W) and not empty."""
    problem = windows, channels_last, dx.itemsize, machine, False
    if not _plan(dx.shape, *problem) or not np.isfinite(weight).all():
        return False
    weight, bias = dense(weight, dx.dtype), None if bias is None else dense(bias, dx.dtype)

    def run(dy: np.ndarray, dx: np.ndarray) -> None:
        plan = _plan(dx.shape, *problem)
        assert plan  # whether there is one does not depend on the number of images
        plan.kernel.run(None, dy, dx, weight, bias, None, 0, plan.slices, min(threads, plan.useful_threads))

    run_dense(run, dy, dx, channels_last)
    return True
