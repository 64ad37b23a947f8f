"""Runs a small network on a few images in one call to the kernels.

For one digit, a filter bank spends longer setting up than multiplying. Here every address is worked out
beforehand, as tables of offsets, and the maps between layers keep their channels last and stay in L1.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fastconv._conv.job import Job
from fastconv._conv.options import parse_options, result_shape
from fastconv._core import machine
from fastconv._core.arrays import aligned_empty
from fastconv._core.extension import kernels
from fastconv._core.window import Window
from fastconv.nn._layer import Shape

if TYPE_CHECKING:
    from fastconv.nn._fusion import Fused

# Past these, the banks' set-up no longer shows and their threads and algorithms win.
_MOST_PRODUCTS, _MOST_WEIGHTS = 4_000_000, 250_000
_DENSE_COLUMNS = 4  # the kernel's kDenseColumns


def _grid(*axes: tuple[int, int]) -> np.ndarray:
    """The offsets of a grid whose axes have these lengths and steps, in C order."""
    offsets = np.zeros(1, np.int64)
    for length, step in axes:
        offsets = np.add.outer(offsets, np.arange(length) * step).ravel()
    return offsets


def _aligned(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A flat copy that starts on a cache line, so that no vector of it straddles two."""
    copy = aligned_empty((values.size,), dtype)
    copy[:] = values.ravel()
    return copy


def _copies(window: Window, outputs: int, most: int) -> int:
    """How many neighbouring outputs one wider filter should make at once."""
    overlap = window.dilation == 1 and window.stride < window.kernel
    return max(n for n in range(1, max(1, most * overlap) + 1) if outputs % n == 0)


def _widened(weight: np.ndarray, job: Job, rows: int, columns: int) -> np.ndarray:
    """(rows, columns * filters, height, width, channel) filters that make a block of neighbouring outputs."""
    (_, down, across), groups = job.windows, job.groups
    grouped = np.moveaxis(weight, 1, -1).reshape(groups, -1, down.kernel, across.kernel, job.channels)
    height, width = down.kernel + (rows - 1) * down.stride, across.kernel + (columns - 1) * across.stride
    wide = np.zeros((rows, columns, groups, job.filters, height, width, groups, job.channels))
    for row, column, group in np.ndindex(rows, columns, groups):
        y, x = row * down.stride, column * across.stride
        wide[row, column, group, :, y : y + down.kernel, x : x + across.kernel, group] = grouped[group]
    return wide.reshape(rows, columns * len(weight), height, width, -1)


def _link(stage: Fused, weight: np.ndarray, job: Job, steps: Shape) -> dict[str, Any]:
    """The tables of one layer whose input has these (channel, row, column) steps."""
    (_, down, across), (_, height, width), (_, rows, columns) = job.windows, job.outputs, job.regions
    filters, lanes, dtype = len(weight), job.lanes, job.dtype
    # Few filters fill the lanes with outputs side by side, and the tile's second column with the row below.
    stacked, abreast = (
        _copies(down, height, 2 if filters <= lanes else 1),
        _copies(across, width, lanes // filters),
    )
    weight = _widened(weight, job, stacked, abreast)
    sites = _grid(
        (height // stacked, steps[1] * down.stride * stacked),
        (width // abreast, steps[2] * across.stride * abreast),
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
    row_sites = width // abreast
    starts = _grid(
        (height // stacked, row_sites * len(matrix)),
        (stacked, lanes),
        (row_sites, len(matrix)),
        (abreast, filters),
    )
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
        "activation": job.activation.code,
        "sources": starts[windows].reshape(-1, window_size),
        "largest": pool == "max",
        "factor": 1 / window_size if pool == "mean" else 1,
    }


def make_chain(
    stages: Sequence[Fused], shape: Shape, outputs: int, dtype: np.dtype
) -> kernels.ChainKernel | None:
    """The stages as one call that takes (N, *shape) images, or None if the network is too large to gain."""
    on = machine.active
    lanes = on.vector_bytes // dtype.itemsize
    links: list[dict[str, Any]] = []
    products = weights = buffer_size = 0
    for stage in stages:
        weight = stage.weight.reshape(-1, *shape) if stage.flat else stage.weight
        options = parse_options(weight.shape, 2, **stage.options)
        out_shape, job = result_shape(shape, options)[0], Job(options, 1, shape[1:], dtype, on)
        (_, down, across), channels = job.windows, shape[0]
        height, width = map(Window.padded, job.windows[1:], job.sizes[1:], job.outputs[1:])
        size, pixels = channels * height * width, math.prod(job.outputs)
        weights += weight.size * job.groups
        products += (max(len(weight), lanes) * weight[0].size * job.groups) * pixels
        products += lanes * (size + math.prod(out_shape[1:]) * job.regions[1].size * job.regions[2].size)
        if products > _MOST_PRODUCTS or weights > _MOST_WEIGHTS:
            return None
        steps = (1, width * channels, channels) if links else (height * width, width, 1)
        origin = down.before * steps[1] + across.before * steps[2]
        if links:
            links[-1]["targets"] = origin + _grid(*zip(shape[1:], steps[1:], strict=True))
        else:
            frame = {"top": down.before, "left": across.before, "height": height, "width": width}
        link = _link(stage, weight, job, steps)
        link["zeros"] = size if size > math.prod(shape) else 0
        links.append(link)
        shape = out_shape
        buffer_size = max(buffer_size, size, math.prod(shape), len(link["sites"]) * link["blocks"] * lanes)
    if math.prod(shape) != outputs:
        raise ValueError(
            f"the layers give {math.prod(shape)} outputs, not {outputs}: one was changed after building"
        )
    links[-1]["targets"] = _grid((math.prod(shape[1:]), shape[0]))
    # Pooling loads whole vectors, so it may read one past the sums.
    return kernels.ChainKernel(links, isa=on.isa, buffer_size=(buffer_size // lanes + 2) * lanes, **frame)
