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

from fastconv._arrays import ceil_div
from fastconv._engine.geometry import Shape
from fastconv._extension import kernels
from fastconv._filter_gradient import TASK_PRODUCTS, Axis, even_part
from fastconv.conv import conv2d
from fastconv.runtime import INSTRUCTION_SETS

_SUM_TERMS = 128  # the kernels add this many filters in registers, and may add this many such sums in memory
_DX_BYTES, _DY_BYTES, _WEIGHT_BYTES = 320 << 10, 4 << 20, 4 << 20  # what a task of theirs keeps in cache
_LONGEST_TASK = 50_000_000  # vector multiplications, so that Ctrl-C is noticed


class _Phase(NamedTuple):
    """Inputs that lie a stride apart along one axis. Their gradient is a unit-stride convolution of dy."""

    dx: slice
    dy: slice
    taps: slice
    padding: tuple[int, int]
    dilation: int


def _phases(axis: Axis, size: int, outputs: int) -> Iterator[_Phase]:
    kernel, stride, dilation, before = axis
    common = math.gcd(stride, dilation)
    period, spacing = stride // common, dilation // common
    for tap in range(min(period, kernel)):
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
    axes: tuple[Axis, Axis],
    groups: int,
    connections: np.ndarray | None,
    threads: int,
) -> None:
    filters, channels, *kernel = weight.shape
    swapped = weight.reshape(groups, filters // groups, channels, *kernel).swapaxes(1, 2)
    swapped = swapped.reshape(groups * channels, filters // groups, *kernel)
    phases = list(itertools.product(*map(_phases, axes, dx.shape[2:], dy.shape[2:])))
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
    axes: tuple[Axis, Axis]
    itemsize: int
    vector_bytes: int

    @property
    def lanes(self) -> int:
        return self.vector_bytes // self.itemsize

    @property
    def area(self) -> int:
        return self.axes[0][0] * self.axes[1][0]

    @property
    def overlap(self) -> int:
        """The most outputs that read one input."""
        return math.prod(
            min(outputs, ceil_div(kernel, stride // math.gcd(stride, dilation)))
            for (kernel, stride, dilation, _), outputs in zip(self.axes, self.outputs, strict=True)
        )


def _forward_cost(s: _Sizes) -> float:
    phases = min(s.axes[0][1], s.axes[0][0]) * min(s.axes[1][1], s.axes[1][0])
    vectors = min(  # with channels, groups or images in the lanes
        s.images * s.groups * ceil_div(s.channels, s.lanes),
        s.images * ceil_div(s.groups, s.lanes) * s.channels,
        ceil_div(s.images, s.lanes) * s.groups * s.channels,
    )
    products = s.filters * s.area / (s.axes[0][1] * s.axes[1][1])
    if s.area >= 4 * phases and min(s.channels, s.filters) >= s.lanes:
        products /= 2  # Winograd or the FFT
    store = 12 if s.axes[1][1] == 1 else 48
    preparation = 2 * s.groups * s.filters * s.channels * s.area + 2 * phases * TASK_PRODUCTS
    return vectors * math.prod(s.inputs) * (products + store) + preparation


def _by_images(s: _Sizes) -> _Scatter | None:
    pixels, cells = math.prod(s.outputs), math.prod(s.inputs)
    plane_bytes = s.vector_bytes * math.prod(
        max(before + size, (outputs - 1) * stride + (kernel - 1) * dilation + 1)
        for (kernel, stride, dilation, before), size, outputs in zip(s.axes, s.inputs, s.outputs, strict=True)
    )
    if (
        plane_bytes > _DX_BYTES
        or s.filters * pixels * s.vector_bytes > _DY_BYTES
        or s.overlap * ceil_div(s.filters, _SUM_TERMS) > _SUM_TERMS
    ):
        return None
    blocks = ceil_div(s.images, s.lanes) * s.groups
    transposed = s.filters * pixels + s.channels * cells
    cost = blocks * (pixels * s.channels * s.area * (s.filters + 4) + 12 * transposed)
    threads = max(1, cost // TASK_PRODUCTS)
    ranges = ceil_div(min(threads, 4), blocks)
    channels = even_part(s.channels, min(_DX_BYTES // plane_bytes, ceil_div(s.channels, ranges)))
    return _Scatter(cost, False, channels, threads)


def _by_rows(s: _Sizes) -> _Scatter | None:
    (kernel, stride, dilation, _), across = s.axes
    taps, (height, width), planes = s.channels * s.area, s.outputs, s.images * s.groups
    patch_width = min(across[0] * width, width * across[1] + across[0] * across[2])
    row_bytes, halo = s.channels * (patch_width + s.lanes) * s.itemsize, (kernel - 1) * dilation
    if (
        s.overlap > _SUM_TERMS
        or s.filters > 32 * _SUM_TERMS
        or 4 * taps * s.vector_bytes > _DX_BYTES
        or row_bytes > _DY_BYTES
    ):
        return None
    row_cost = (
        taps * (width * (s.filters + 4) / s.lanes + 8 * ceil_div(width, s.lanes))
        + 4 * s.filters * width / s.lanes
    )
    # Bands are cut to share out the work, but not so thin that their overlap takes over.
    rows = min(
        _DX_BYTES // row_bytes,
        ceil_div(s.inputs[0], ceil_div(8, planes)),
        int(_LONGEST_TASK * stride / row_cost),
    )
    rows = even_part(s.inputs[0], max(rows, 4 * halo))
    bands = ceil_div(s.inputs[0], rows)
    multiplied = height + (bands - 1) * min(height, halo / stride) + bands * 2 * s.lanes / width
    cost = planes * (multiplied * row_cost + 4 * s.channels * math.prod(s.inputs))
    if rows * row_bytes > 4 * _DY_BYTES or cost > 8 * _LONGEST_TASK * planes * bands:
        return None
    return _Scatter(cost, True, rows, max(1, int(cost / TASK_PRODUCTS)))


@functools.lru_cache(maxsize=256)
def _plan_scatter(
    dy_shape: Shape, dx_shape: Shape, axes: tuple[Axis, Axis], groups: int, itemsize: int, isa: int
) -> _Scatter | None:
    """The cheaper scattering kernel, or None where the forward engine is cheaper still."""
    counts = dy_shape[0], groups, dy_shape[1] // groups, dx_shape[1] // groups
    sizes = _Sizes(*counts, dy_shape[2:], dx_shape[2:], axes, itemsize, INSTRUCTION_SETS[isa].vector_bytes)
    if sizes.filters * sizes.channels * sizes.area * itemsize > _WEIGHT_BYTES:
        return None
    plans = (_by_images(sizes), _by_rows(sizes))
    return min((plan for plan in plans if plan and plan.cost < _forward_cost(sizes)), default=None)


def input_gradient(
    dy: np.ndarray,
    weight: np.ndarray,
    dx: np.ndarray,
    axes: tuple[Axis, Axis],
    groups: int,
    connections: np.ndarray | None,
    threads: int,
) -> None:
    """Fill dx. The arrays are (N, C, H, W), checked, not empty, and of one float type."""
    plan = _plan_scatter(dy.shape, dx.shape, axes, groups, dy.itemsize, kernels.get_isa())
    if plan:
        masked = weight if connections is None else np.where(connections[:, :, None, None], weight, 0)
        result = dx if plan.by_rows or dx.flags.c_contiguous else np.empty(dx.shape, dx.dtype)
        used = min(threads, plan.useful_threads)
        kernels.input_gradient(
            _plain(dy), _plain(masked), result, axes, groups, plan.by_rows, plan.task_size, used
        )
        if result is not dx:
            dx[...] = result
        # A zero weight stands for a missing connection, unless it has carried a NaN across.
        if connections is None or np.isfinite(result).all():
            return
    if connections is None and dy.shape[2:] == (1, 1) and _is_dense(weight, dx, axes, groups):
        # A matrix product: the images are the pixels of a 1x1 convolution.
        rows, matrix = dy.reshape(1, len(dy), -1), weight.reshape(len(weight), -1).T[:, :, None, None]
        conv2d(rows, matrix, layout="NHWC", out=dx.reshape(1, len(dx), -1), workers=threads)
        return
    if connections is None:
        return _convolve_phases(dy, weight, dx, axes, groups, None, threads)
    filters, channels = connections.shape
    table = connections.reshape(groups, -1, channels).swapaxes(1, 2).reshape(-1, filters // groups).copy()
    # The forward operation refuses a filter that reads nothing, which is what an unread map becomes here.
    unread = ~table.any(axis=1)
    table[unread, 0] = True
    _convolve_phases(dy, weight, dx, axes, groups, table, threads)
    dx[:, unread] = 0


def _is_dense(weight: np.ndarray, dx: np.ndarray, axes: tuple[Axis, Axis], groups: int) -> bool:
    aligned = all(dilation == 1 and before == 0 for _, _, dilation, before in axes)
    return aligned and groups == 1 and weight.shape[1:] == dx.shape[1:] and dx.flags.c_contiguous


def _plain(array: np.ndarray) -> np.ndarray:
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()
