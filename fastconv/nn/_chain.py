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


def _copies(axis: Axis, most: int) -> int:
    """How many neighbouring outputs one wider filter should make at once."""
    overlap = axis.dilation == 1 and axis.stride < axis.kernel
    return max(n for n in range(1, max(1, most * overlap) + 1) if axis.outputs % n == 0)


def _widened(weight: np.ndarray, geometry: Geometry, rows: int, columns: int) -> np.ndarray:
    """(rows, columns * filters, height, width, channel) filters that make a block of neighbouring outputs."""
    (_, down, across), groups = geometry.axes, geometry.groups
    grouped = np.moveaxis(weight, 1, -1).reshape(groups, -1, down.kernel, across.kernel, geometry.channels)
    height, width = down.kernel + (rows - 1) * down.stride, across.kernel + (columns - 1) * across.stride
    wide = np.zeros((rows, columns, groups, geometry.filters, height, width, groups, geometry.channels))
    for row, column, group in np.ndindex(rows, columns, groups):
        y, x = row * down.stride, column * across.stride
        wide[row, column, group, :, y : y + down.kernel, x : x + across.kernel, group] = grouped[group]
    return wide.reshape(rows, columns * len(weight), height, width, -1)


def _link(
    stage: Fused, weight: np.ndarray, geometry: Geometry, steps: Shape, lanes: int, dtype: np.dtype
) -> dict[str, Any]:
    """The tables of one layer whose input has these (channel, row, column) steps."""
    _, down, across = geometry.axes
    filters = len(weight)
    # Few filters fill the lanes with outputs side by side, and the tile's second column with the row below.
    stacked, abreast = _copies(down, 2 if filters <= lanes else 1), _copies(across, lanes // filters)
    weight = _widened(weight, geometry, stacked, abreast)
    sites = _grid(
        (down.outputs // stacked, steps[1] * down.stride * stacked),
        (across.outputs // abreast, steps[2] * across.stride * abreast),
    )
    taps = _grid(
        *zip(weight.shape[2:], (steps[1] * down.dilation, steps[2] * across.dilation, steps[0]), strict=True)
    )
    panel = lanes * (_DENSE_COLUMNS if len(sites) == 1 else 2)

    def in_vectors(values: np.ndarray) -> np.ndarray:
        values = np.pad(values, ((0, 0), (0, -values.shape[1] % lanes), (0, 0))).reshape(-1, values.shape[2])
        return np.pad(values, ((0, -len(values) % panel), (0, 0)))

    matrix = in_vectors(weight.reshape(stacked, -1, len(taps)))
    # Where each output pixel's filters start among the sums, and those of each pooling window.
    row_sites = across.outputs // abreast
    starts = _grid(
        (down.outputs // stacked, row_sites * len(matrix)),
        (stacked, lanes),
        (row_sites, len(matrix)),
        (abreast, filters),
    )
    rows, columns, width = down.regions, across.regions, across.outputs
    windows = _grid(
        (rows.number, rows.stride * width),
        (columns.number, columns.stride),
        (rows.size, width),
        (columns.size, 1),
    )
    pool, window_size = stage.options.get("pool"), rows.size * columns.size
    return {
        "weight": _aligned(matrix.reshape(-1, panel, len(taps)).swapaxes(1, 2), dtype),
        "bias": _aligned(in_vectors(np.tile(stage.bias.reshape(filters, 1), (stacked, abreast, 1))), dtype),
        "blocks": len(matrix) // lanes,
        "filters": filters,
        "sites": sites,
        "taps": taps,
        "own_taps": (stacked - 1) * down.stride * math.prod(weight.shape[3:]),
        "activation": KERNEL_CODES[stage.options.get("activation")],
        "sources": starts[windows].reshape(-1, window_size),
        "largest": pool == "max",
        "factor": 1 / window_size if pool == "mean" else 1,
    }


def make_chain(stages: Sequence[Fused], shape: Shape, outputs: int, dtype: np.dtype) -> kernels.Chain | None:
    """The stages as one call that takes (N, *shape) images, or None if the network is too large to gain."""
    isa = kernels.get_isa()
    lanes = INSTRUCTION_SETS[isa].vector_bytes // dtype.itemsize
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
        link = _link(stage, weight, geometry, steps, lanes, dtype)
        link["zeros"] = size if size > math.prod(shape) else 0
        links.append(link)
        shape = geometry.out_shape
        buffer_size = max(buffer_size, size, math.prod(shape), len(link["sites"]) * link["blocks"] * lanes)
    if math.prod(shape) != outputs:
        raise ValueError(
            f"the layers give {math.prod(shape)} outputs, not {outputs}: one was changed after building"
        )
    links[-1]["targets"] = _grid((math.prod(shape[1:]), shape[0]))
    # Pooling loads whole vectors, so it may read one past the sums.
    return kernels.Chain(links, *input_layout, (buffer_size // lanes + 2) * lanes, isa)
