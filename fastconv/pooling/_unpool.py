"""Plans the two kernels that are made for the gradients of small windows. Their arrays are dense."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from fastconv._core.arrays import Shape
from fastconv._core.channel_gradient import Operation, plan_by_channels
from fastconv._core.dtypes import kernel_type
from fastconv._core.extension import kernels
from fastconv._core.window import Window, ceil_div, even_part
from fastconv.pooling._options import PLANS_KEPT, Pooling
from fastconv.pooling._select import Selector

# Takes x (None for means), dy, dx, the divisors (None for maxima) and the threads.
Unpool = Callable[[np.ndarray | None, np.ndarray, np.ndarray, np.ndarray | None, int], None]

_LONGEST_SIDE, _MOST_ROWS = 5, 36  # what the kernel for strips has room for: a window, and rows of them
_MOST_STRIPS = 1024


@lru_cache(64)
def _strips(
    window: Window, size: int, outputs: int, channels: int, lanes: int, words: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """Cuts a row into strips, each with every window that reads the columns that it writes.

    Returns the kernel's strips, and for each a permutation for every tap and for every window over a column.
    A lane is as wide as so many `words`.
    """
    kernel, stride, _, before, _ = window
    pixels, most_windows = lanes // channels, (lanes - 1) // channels  # the last lane's share stays zero
    rows: list[tuple[int, ...]] = []
    done = 0
    while done < size:
        first = min(max(ceil_div(done + before - kernel + 1, stride), 0), outputs)
        left = min(max(first * stride - before, 0), done)
        fitting = outputs if left + pixels >= size else (left + pixels + before - kernel) // stride + 1
        last = min(fitting, outputs, first + most_windows)
        right = min(left + pixels, size)
        end = right if last == outputs else min(last * stride - before, right)
        if (end < size and 3 * (end - done) * channels < lanes) or end <= done or len(rows) == _MOST_STRIPS:
            return None
        rows.append((left, right - left, end - left, first, last - first))
        done = end
    left, inputs, _, first, windows = (table := np.array(rows, np.int64)).T[:, :, None, None]
    pixel, channel = np.divmod(np.arange(lanes), channels)
    # A tap over the padding repeats the nearest column, which changes no maximum.
    taps = np.clip((first + pixel) * stride - before + np.arange(kernel)[:, None] - left, 0, inputs - 1)
    column = left + pixel + before
    over = column // stride - np.arange(ceil_div(kernel, stride))[:, None]
    reads = (over >= first) & (over < first + windows) & (column < over * stride + kernel)
    sources = np.hstack(
        [taps * channels + channel, np.where(reads, (over - first) * channels + channel, lanes - 1)]
    )
    return table * channels, (sources[..., None] * words + np.arange(words)).astype(np.int32)


def _by_strips(batch: Shape, pooled: Shape, windows: tuple[Window, ...], selector: Selector) -> Unpool | None:
    (planes, channels, height, width), (down, across) = batch, windows
    machine, itemsize = selector.machine, selector.dtype.itemsize
    lanes = machine.vector_bytes // itemsize
    small = all(w.stride <= w.kernel == w.span <= _LONGEST_SIDE for w in windows)
    # Narrower vectors have no quick permutation.
    if not small or machine.vector_bytes < 32 or channels * across.kernel > lanes:
        return None
    if not (tables := _strips(across, width, pooled[1], channels, lanes, itemsize // 4)):
        return None
    step = down.stride * width * channels
    rows = max(machine.l1_bytes // 4 // (step * itemsize), 8 * ((down.kernel - 1) // down.stride), 4)
    kernel = kernels.UnpoolingKernel(
        machine.isa,
        *tables,
        type=kernel_type(selector.dtype),
        vertical=down._asdict(),
        horizontal=across._asdict(),
        planes=planes,
        rows=height,
        row_size=width * channels,
        output_rows=pooled[0],
        output_row_size=pooled[1] * channels,
        strips=len(tables[0]),
        covers=ceil_div(across.kernel, across.stride),
        band_planes=max(rows // pooled[0], 1) if pooled[0] <= _MOST_ROWS else 1,
        band_rows=even_part(pooled[0], min(rows, _MOST_ROWS)),
        ahead=min(rows * step, 1 << 15),
    )
    useful_threads = machine.threads_worth(planes * pooled[0] * len(tables[0]) * 5 * down.kernel)
    return lambda x, dy, dx, divisors, threads: kernel.run(x, dy, dx, divisors, min(threads, useful_threads))


def _by_channels(
    largest: bool, batch: Shape, pooled: Shape, windows: tuple[Window, ...], selector: Selector
) -> Unpool | None:
    order, last = selector.order, selector.channels > 1
    operation = Operation.largest if largest else Operation.mean
    shape = batch if last else (1, batch[0], *batch[2:])  # with channels first, every map is a channel
    plan = plan_by_channels(operation, shape, windows, last, selector.dtype.itemsize, selector.machine)
    if plan is None:
        return None

    def as_batch(array: np.ndarray, sizes: Shape = batch[2:]) -> np.ndarray:
        stored = array if order is None else array.transpose(order)
        return (
            stored.reshape(-1, *sizes, shape[1]).transpose(0, 3, 1, 2)
            if last
            else stored.reshape(1, -1, *sizes)
        )

    def run(
        x: np.ndarray | None, dy: np.ndarray, dx: np.ndarray, divisors: np.ndarray | None, threads: int
    ) -> None:
        dx, threads = as_batch(dx), min(threads, plan.useful_threads)
        plan.kernel.run(
            dx if x is None else as_batch(x),
            as_batch(dy, pooled),
            dx,
            divisors,
            None,
            0,
            plan.slices,
            threads,
        )

    return run


@lru_cache(PLANS_KEPT)
def plan_unpooling(
    largest: bool, shape: Shape, pooling: Pooling, selector: Selector
) -> tuple[Unpool, int] | None:
    """The kernel, and how often it needs each column's divisor. None where the general ones are quicker."""
    if 0 in shape:
        return None
    pooling, channels = pooling.fitted(shape), selector.channels
    spatial = pooling.spatial(len(shape))
    sizes, pooled = (whole[spatial.start : spatial.stop] for whole in (shape, selector.shape))
    batch = (math.prod(shape) // math.prod(sizes) // channels, channels, *sizes)
    pairs = selector.abutting and all(window.kernel == 2 for window in pooling.windows)
    if pairs and not largest and 2 * channels * selector.dtype.itemsize <= selector.machine.vector_bytes:
        return None
    if unpool := _by_strips(batch, pooled, pooling.windows, selector):
        return unpool, channels
    unpool = _by_channels(largest, batch, pooled, pooling.windows, selector)
    return (unpool, 1) if unpool else None
