"""Runs a small network on a few images in one call to the kernels.

For one digit, a filter bank spends longer setting up than multiplying. Here every address is worked out
beforehand, as tables of offsets, and the maps between layers keep their channels last and stay in L1.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fastconv._engine.geometry import Axis, Geometry, describe, parse_options
from fastconv._extension import kernels
from fastconv.nn._activations import KERNEL_CODES
from fastconv.nn._layer import Shape
from fastconv.runtime import INSTRUCTION_SETS

if TYPE_CHECKING:
    from fastconv.nn._fusion import Fused

# Past these, the banks' set-up no longer shows and their threads and algorithms win.
_MOST_PRODUCTS, _MOST_WEIGHTS = 4_000_000, 250_000
_CACHE_LINE = 64
_DENSE_COLUMNS = 4  # the kernel's kDenseColumns


def _grid(*axes: tuple[int, int]) -> np.ndarray:
    """The offsets of a grid whose axes have these lengths and steps, in C order."""
    offsets = np.zeros(1, np.int64)
    for length, step in axes:
        offsets = np.add.outer(offsets, np.arange(length) * step).ravel()
    return offsets


def _aligned(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A flat copy that starts on a cache line, so that no vector of it straddles two."""
    memory = np.empty(values.size + _CACHE_LINE, dtype)
    copy = memory[-memory.ctypes.data % _CACHE_LINE // dtype.itemsize :][: values.size]
    copy[:] = values.ravel()
    return copy


def _padded(axis: Axis) -> int:
    return max(
        axis.before + axis.size, (axis.outputs - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1
    )


def _side_by_side(weight: np.ndarray, geometry: Geometry, copies: int) -> np.ndarray:
    """Filters that read every channel and make `copies` neighbouring outputs at once, to fill the lanes."""
    across, (filters, channels, height, width) = geometry.axes[2], weight.shape
    shift, groups = across.stride, geometry.groups
    wide = np.zeros(
        (copies, groups, filters // groups, groups, channels, height, width + (copies - 1) * shift)
    )
    for copy, group in np.ndindex(copies, groups):
        own = weight.reshape(groups, -1, channels, height, width)[group]
        wide[copy, group, :, group, ..., copy * shift : copy * shift + width] = own
    return wide.reshape(copies * filters, groups * channels, height, -1)


def _link(stage: Fused, weight: np.ndarray, geometry: Geometry, steps: Shape, lanes: int) -> dict[str, Any]:
    """The tables of one layer whose input has these (channel, row, column) steps."""
    _, down, across = geometry.axes
    filters = len(weight)
    can_share = across.dilation == 1 and across.stride < across.kernel
    copies = max(1, min(lanes // filters, across.outputs)) if can_share else 1
    while across.outputs % copies:
        copies -= 1
    weight = _side_by_side(weight, geometry, copies)
    tap_steps = (steps[0], steps[1] * down.dilation, steps[2] * across.dilation)
    sites = _grid(
        (down.outputs, steps[1] * down.stride), (across.outputs // copies, steps[2] * across.stride * copies)
    )

    panel = lanes * (_DENSE_COLUMNS if len(sites) == 1 else 1)
    spare = -len(weight) % panel
    matrix = np.pad(weight.reshape(len(weight), -1), ((0, spare), (0, 0)))
    # Where each output pixel's filters start among the sums, and those of each pooling window.
    starts = _grid((len(sites), len(matrix)), (copies, filters))
    rows, columns, width = down.regions, across.regions, across.outputs
    windows = _grid(
        (rows.number, rows.stride * width),
        (columns.number, columns.stride),
        (rows.size, width),
        (columns.size, 1),
    )
    pool, window_size = stage.options.get("pool"), rows.size * columns.size
    return {
        "weight": _aligned(matrix.reshape(-1, panel, matrix.shape[1]).swapaxes(1, 2), stage.weight.dtype),
        "bias": np.pad(np.tile(stage.bias, copies), (0, spare)),
        "blocks": len(matrix) // lanes,
        "filters": filters,
        "sites": sites,
        "taps": _grid(*zip(weight.shape[1:], tap_steps, strict=True)),
        "activation": KERNEL_CODES[stage.options.get("activation")],
        "sources": starts[windows].reshape(-1, window_size),
        "largest": pool == "max",
        "factor": 1 / window_size if pool == "mean" else 1,
    }


def make_chain(stages: Sequence[Fused], shape: Shape) -> kernels.Chain | None:
    """The stages as one call that takes (N, *shape) images, or None if the network is too large to gain."""
    isa = kernels.get_isa()
    lanes = INSTRUCTION_SETS[isa].vector_bytes // stages[0].weight.itemsize
    links: list[dict[str, Any]] = []
    products = weights = buffer_size = 0
    for stage in stages:
        weight = stage.weight.reshape(-1, *shape) if stage.flat else stage.weight
        geometry = describe(shape, weight.shape, parse_options(weight.shape, 2, **stage.options))
        (_, down, across), channels = geometry.axes, shape[0]
        height, width = _padded(down), _padded(across)
        size, pixels = channels * height * width, down.outputs * across.outputs
        weights += weight.size * geometry.groups
        products += (max(len(weight), lanes) * weight[0].size * geometry.groups) * pixels
        products += lanes * (
            size + math.prod(geometry.out_shape[1:]) * down.regions.size * across.regions.size
        )
        if products > _MOST_PRODUCTS or weights > _MOST_WEIGHTS:
            return None
        steps = (1, width * channels, channels) if links else (height * width, width, 1)
        origin = down.before * steps[1] + across.before * steps[2]
        if links:
            links[-1]["targets"] = origin + _grid(*zip(shape[1:], steps[1:], strict=True))
        else:
            input_layout = origin, *steps[:2]
        link = _link(stage, weight, geometry, steps, lanes) | {"zeros": size * (size > math.prod(shape))}
        links.append(link)
        shape = geometry.out_shape
        buffer_size = max(buffer_size, size, math.prod(shape), len(link["sites"]) * link["blocks"] * lanes)
    links[-1]["targets"] = _grid((math.prod(shape[1:]), shape[0]))
    # Pooling loads whole vectors, so it may read one past the sums.
    return kernels.Chain(links, *input_layout, (buffer_size // lanes + 2) * lanes, isa)
