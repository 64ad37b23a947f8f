"""The gradient of a convolution with respect to its input.

It is a forward convolution of dy with flipped filters whose channel axes are swapped, so it gets the forward
engine's algorithms. Two kernels that scatter dy's shares instead take over where they are cheaper: on batches
of small maps, where most of the forward work would be padding, and with few channels.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastconv._core.arrays import Shape, dense
from fastconv._core.extension import kernels
from fastconv._core.machine import Machine
from fastconv._core.window import Window, ceil_div, even_part
from fastconv.conv import conv2d

_SUM_TERMS = 128  # the kernels add this many filters in registers, and may add this many such sums in memory


class _Phase(NamedTuple):
    """Inputs that lie a stride apart along one axis. Their gradient is a unit-stride convolution of dy."""

    dx: slice
    dy: slice
    taps: slice
    padding: tuple[int, int]
    dilation: int


def _phases(window: Window, size: int, outputs: int) -> Iterator[_Phase]:
    (kernel, stride, dilation, before, _), period, spacing = window, window.phases, window.phase_dilation
    for tap in range(period):
        # The phase's first tap takes output o to input (o + lead) * stride + remainder.
        lead, remainder = divmod(tap * dilation - before, stride)
        others = (kernel - 1 - tap) // period
        reach = others * spacing
        first, stop = max(0, lead), min(ceil_div(size - remainder, stride), lead + outputs + reach)
        low, high = first - lead - reach, stop - lead  # the outputs that those inputs would read
        if first < stop:
            yield _Phase(
                slice(first * stride + remainder, stop * stride + remainder, stride),
                slice(max(low, 0), min(high, outputs)),
                slice(tap + others * period, None, -period),
                (max(-low, 0), max(high - outputs, 0)),
                spacing,
            )


def _convolve_phases(
    dy: np.ndarray,
    weight: np.ndarray,
    dx: np.ndarray,
    windows: tuple[Window, ...],
    groups: int,
    connections: np.ndarray | None,
    threads: int,
) -> None:
    filters, channels, *kernel = weight.shape
    swapped = weight.reshape(groups, filters // groups, channels, *kernel).swapaxes(1, 2)
    swapped = swapped.reshape(groups * channels, filters // groups, *kernel)
    phases = list(itertools.product(*map(_phases, windows, dx.shape[2:], dy.shape[2:])))
    targets = [dx[:, :, down.dx, across.dx] for down, across in phases]
    if sum(target.size for target in targets) < dx.size:
        dx[...] = 0
    for (down, across), target in zip(phases, targets, strict=True):
        conv2d(
            dy[:, :, down.dy, across.dy],
            swapped[:, :, down.taps, across.taps],
            padding=(down.padding, across.padding),
            dilation=(down.dilation, across.dilation),
            groups=groups,
            connections=connections,
            out=target,
            workers=threads,
        )


class _Scatter(NamedTuple):
    cost: float  # in vector multiplications
    by_rows: bool
    task_size: int
    useful_threads: int


class _Sizes(NamedTuple):
    """A problem as the cost estimates see it. Filters and channels are those of one group."""

    images: int
    groups: int
    filters: int
    channels: int
    outputs: Shape
    inputs: Shape
    windows: tuple[Window, ...]
    itemsize: int
    machine: Machine

    @property
    def lanes(self) -> int:
        return self.machine.vector_bytes // self.itemsize

    @property
    def area(self) -> int:
        return self.windows[0].kernel * self.windows[1].kernel

    @property
    def overlap(self) -> int:
        """The most outputs that read one input."""
        return math.prod(
            min(n, ceil_div(w.kernel, w.phases)) for w, n in zip(self.windows, self.outputs, strict=True)
        )

    @property
    def dx_bytes(self) -> int:
        """A task adds to its part of dx again and again, in L2."""
        return self.machine.l2_bytes * 5 // 16

    @property
    def far_bytes(self) -> int:
        """It reads dy and the weights in order, and they may lie in L3."""
        return self.machine.l3_bytes // 8


def _forward_cost(s: _Sizes) -> float:
    down, across = s.windows
    phases = down.phases * across.phases
    vectors = min(  # with channels, groups or images in the lanes
        s.images * s.groups * ceil_div(s.channels, s.lanes),
        s.images * ceil_div(s.groups, s.lanes) * s.channels,
        ceil_div(s.images, s.lanes) * s.groups * s.channels,
    )
    products = s.filters * s.area / (down.stride * across.stride)
    if s.area >= 4 * phases and min(s.channels, s.filters) >= s.lanes:
        products /= 2  # Winograd or the FFT
    store = 12 if across.stride == 1 else 48
    preparation = 2 * s.groups * s.filters * s.channels * s.area + phases * s.machine.cycles_worth_a_thread
    return vectors * math.prod(s.inputs) * (products + store) + preparation


def _by_images(s: _Sizes) -> _Scatter | None:
    pixels, cells = math.prod(s.outputs), math.prod(s.inputs)
    plane_bytes = s.machine.vector_bytes * math.prod(map(Window.padded, s.windows, s.inputs, s.outputs))
    if (
        plane_bytes > s.dx_bytes
        or s.filters * pixels * s.machine.vector_bytes > s.far_bytes
        or s.overlap * ceil_div(s.filters, _SUM_TERMS) > _SUM_TERMS
    ):
        return None
    blocks = ceil_div(s.images, s.lanes) * s.groups
    transposed = s.filters * pixels + s.channels * cells
    cost = blocks * (pixels * s.channels * s.area * (s.filters + 4) + 12 * transposed)
    threads = s.machine.threads_worth(cost)
    ranges = ceil_div(min(threads, 4), blocks)
    channels = even_part(s.channels, min(s.dx_bytes // plane_bytes, ceil_div(s.channels, ranges)))
    return _Scatter(cost, False, channels, threads)


def _by_rows(s: _Sizes) -> _Scatter | None:
    (down, across), stride = s.windows, s.windows[0].stride
    taps, (height, width), planes = s.channels * s.area, s.outputs, s.images * s.groups
    patch_width = min(across.kernel * width, across.reach(width + 1))
    row_bytes, halo = s.channels * (patch_width + s.lanes) * s.itemsize, down.span - 1
    if (
        s.overlap > _SUM_TERMS
        or s.filters > 32 * _SUM_TERMS
        or 4 * taps * s.machine.vector_bytes > s.dx_bytes
        or row_bytes > s.far_bytes
    ):
        return None
    row_cost = (
        taps * (width * (s.filters + 4) / s.lanes + 8 * ceil_div(width, s.lanes))
        + 4 * s.filters * width / s.lanes
    )
    # Bands are cut to share out the work, but not so thin that their overlap takes over.
    rows = min(
        s.dx_bytes // row_bytes,
        ceil_div(s.inputs[0], ceil_div(8, planes)),
        int(s.machine.longest_task_cycles * stride / row_cost),
    )
    rows = even_part(s.inputs[0], max(rows, 4 * halo))
    bands = ceil_div(s.inputs[0], rows)
    multiplied = height + (bands - 1) * min(height, halo / stride) + bands * 2 * s.lanes / width
    cost = planes * (multiplied * row_cost + 4 * s.channels * math.prod(s.inputs))
    if rows * row_bytes > 4 * s.far_bytes or cost > 4 * s.machine.longest_task_cycles * planes * bands:
        return None
    return _Scatter(cost, True, rows, s.machine.threads_worth(cost))


@functools.lru_cache(maxsize=256)
def _plan_scatter(
    dy_shape: Shape,
    dx_shape: Shape,
    windows: tuple[Window, ...],
    groups: int,
    itemsize: int,
    machine: Machine,
) -> _Scatter | None:
    """The cheaper scattering kernel, or None where the forward engine is cheaper still."""
    counts = dy_shape[0], groups, dy_shape[1] // groups, dx_shape[1] // groups
    sizes = _Sizes(*counts, dy_shape[2:], dx_shape[2:], windows, itemsize, machine)
    if sizes.filters * sizes.channels * sizes.area * itemsize > sizes.far_bytes:
        return None
    plans = (_by_images(sizes), _by_rows(sizes))
    best = min(filter(None, plans), default=None)
    return best if best and best.cost < _forward_cost(sizes) else None


def input_gradient(
    dy: np.ndarray,
    weight: np.ndarray,
    dx: np.ndarray,
    windows: tuple[Window, ...],
    groups: int,
    connections: np.ndarray | None,
    machine: Machine,
    threads: int,
) -> None:
    """Fill dx. The arrays are (N, C, H, W), checked, not empty, and of one float type."""
    plan = _plan_scatter(dy.shape, dx.shape, windows, groups, dy.itemsize, machine)
    if plan:
        masked = weight if connections is None else np.where(connections[:, :, None, None], weight, 0)
        result = dx if plan.by_rows or dx.flags.c_contiguous else np.empty(dx.shape, dx.dtype)
        kernels.input_gradient(
            dense(dy, dy.dtype),
            dense(masked, dy.dtype),
            result,
            isa=machine.isa,
            windows=windows,
            groups=groups,
            by_rows=plan.by_rows,
            task_size=plan.task_size,
            threads=min(threads, plan.useful_threads),
        )
        if result is not dx:
            dx[...] = result
        # A zero weight stands for a missing connection, unless it has carried a NaN across.
        if connections is None or np.isfinite(result).all():
            return
    if connections is None and dy.shape[2:] == (1, 1) and _is_dense(weight, dx, windows, groups):
        # A matrix product: the images are the pixels of a 1x1 convolution.
        rows, matrix = dy.reshape(1, len(dy), -1), weight.reshape(len(weight), -1).T[:, :, None, None]
        conv2d(rows, matrix, layout="NHWC", out=dx.reshape(1, len(dx), -1), workers=threads)
        return
    if connections is None:
        return _convolve_phases(dy, weight, dx, windows, groups, None, threads)
    filters, channels = connections.shape
    table = connections.reshape(groups, -1, channels).swapaxes(1, 2).reshape(-1, filters // groups).copy()
    # The forward operation refuses a filter that reads nothing, which is what an unread map becomes here.
    unread = ~table.any(axis=1)
    table[unread, 0] = True
    _convolve_phases(dy, weight, dx, windows, groups, table, threads)
    dx[:, unread] = 0


def _is_dense(weight: np.ndarray, dx: np.ndarray, windows: tuple[Window, ...], groups: int) -> bool:
    aligned = all(window.dilation == 1 and window.before == 0 for window in windows)
    return aligned and groups == 1 and weight.shape[1:] == dx.shape[1:] and dx.flags.c_contiguous
