"""The gradient of a convolution with respect to its input.

It is a forward convolution of dy with flipped filters whose channel axes are swapped, so it gets the forward
engine's algorithms. On small maps most of that work is padding, and a kernel of its own takes over.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastconv._engine.blocking import ceil_div
from fastconv._extension import kernels
from fastconv._filter_gradient import TASK_PRODUCTS, Axis, even_part
from fastconv.conv import conv2d
from fastconv.runtime import INSTRUCTION_SETS

_SUM_TERMS = 128  # the kernel adds this many filters in registers, and may add this many such sums in memory
_DX_BYTES, _DY_BYTES, _WEIGHT_BYTES = 320 << 10, 4 << 20, 1 << 20  # what a task of the kernel keeps in cache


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


@functools.lru_cache(maxsize=256)
def _plan_image_lanes(
    dy_shape: tuple[int, ...],
    dx_shape: tuple[int, ...],
    axes: tuple[Axis, Axis],
    groups: int,
    itemsize: int,
    isa: int,
) -> tuple[int, int] | None:
    """Channels in a task and threads worth using, or None where the forward engine is the better way."""
    vector_bytes = INSTRUCTION_SETS[isa].vector_bytes
    lanes = vector_bytes // itemsize
    images, filters, channels = dy_shape[0], dy_shape[1] // groups, dx_shape[1] // groups
    pixels, cells, area = math.prod(dy_shape[2:]), math.prod(dx_shape[2:]), axes[0][0] * axes[1][0]
    padded = math.prod(
        max(before + size, (outputs - 1) * stride + (kernel - 1) * dilation + 1)
        for (kernel, stride, dilation, before), size, outputs in zip(
            axes, dx_shape[2:], dy_shape[2:], strict=True
        )
    )
    if (
        padded * vector_bytes > _DX_BYTES
        or filters * pixels * vector_bytes > _DY_BYTES
        or filters * channels * area * itemsize > _WEIGHT_BYTES
        or min(area, pixels) * ceil_div(filters, _SUM_TERMS) > _SUM_TERMS
    ):
        return None
    # Costs are in vector multiplications.
    blocks = ceil_div(images, lanes) * groups
    cost = blocks * (pixels * channels * area * (filters + 4) + 12 * (filters * pixels + channels * cells))
    steps = axes[0][1] * axes[1][1]
    across = groups if channels == 1 else 1
    vectors = min(images * ceil_div(channels * across, lanes) * groups / across, blocks * channels)
    transforms = 0.5 if steps == 1 and area > 1 and min(channels, filters) >= lanes else 1
    forward = vectors * cells * (filters * area / steps * transforms + 12) + steps * 2 * TASK_PRODUCTS
    if cost > forward + 2 * groups * filters * channels * area:
        return None
    threads = max(1, cost // TASK_PRODUCTS)
    ranges = ceil_div(min(threads, 4), blocks)
    return even_part(channels, min(_DX_BYTES // (padded * vector_bytes), ceil_div(channels, ranges))), threads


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
    plan = _plan_image_lanes(dy.shape, dx.shape, axes, groups, dy.itemsize, kernels.get_isa())
    if plan:
        masked = weight if connections is None else np.where(connections[:, :, None, None], weight, 0)
        result = dx if dx.flags.c_contiguous else np.empty(dx.shape, dx.dtype)
        kernels.input_gradient(
            _plain(dy), _plain(masked), result, axes, groups, plan[0], min(threads, plan[1])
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
