"""Cuts an image that is too large for memory into overlapping tiles, and joins their results."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fastconv._arrays import FLOAT64
from fastconv._engine.geometry import Axis, Shape
from fastconv._engine.layer import Layer
from fastconv._engine.plan import Plan


class Span(NamedTuple):
    """One tile along one axis."""

    reads: slice  # of the image; never empty
    zeros: tuple[int, int]  # the padding to put before and after what is read
    keep: slice  # of the padded samples; all of them unless the tile lies wholly in the padding
    writes: slice  # of the joined tiles
    region: int  # of a pooling grid
    outputs: int  # before pooling


def _span(axis: Axis, first: int, stop: int, writes: slice, region: int = 0) -> Span:
    """The tile that makes the unpooled outputs from `first` to `stop`."""
    low = first * axis.stride - axis.before
    high = (stop - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1 - axis.before
    if high <= 0 or low >= axis.size:
        return Span(slice(0, 1), (high - low, 0), slice(high - low), writes, region, stop - first)
    zeros = max(-low, 0), max(high - axis.size, 0)
    return Span(slice(max(low, 0), min(high, axis.size)), zeros, slice(None), writes, region, stop - first)


def _window_spans(axis: Axis, outputs: int) -> list[Span]:
    """Whole pooling windows, so that each tile's result is final."""
    number, size, stride, _ = axis.regions
    step = max(1, outputs // stride)
    parts = [slice(start, min(start + step, number)) for start in range(0, number, step)]
    return [_span(axis, part.start * stride, (part.stop - 1) * stride + size, part) for part in parts]


def _grid_spans(axis: Axis, outputs: int) -> list[Span]:
    """A region may be as large as the image, so each tile pools a piece of one to a single value."""
    spans: list[Span] = []
    number, size, _, extra = axis.regions
    for region in range(number):
        start, length = region * size + min(region, extra), size + (region < extra)
        for first in range(start, start + length, outputs):
            stop, cell = min(first + outputs, start + length), slice(len(spans), len(spans) + 1)
            spans.append(_span(axis, first, stop, cell, region))
    return spans


def _sides(lengths: list[int], count: float) -> list[int]:
    """The sides of a near-cubic box of about `count` cells that fits within `lengths`."""
    sides = list(lengths)
    for placed, i in enumerate(sorted(range(len(lengths)), key=lengths.__getitem__)):
        sides[i] = max(1, min(lengths[i], int(count ** (1 / (len(lengths) - placed)))))
        count /= sides[i]
    return sides


class Tiling:
    """Tiles that each take about one `parts`-th of an image's memory, and the layer that they run."""

    def __init__(self, layer: Layer, plan: Plan, parts: float) -> None:
        options, spatial = layer.options, layer.weight.ndim - 2
        axes = plan.geometry.axes[3 - spatial :]
        lengths = [axis.outputs for axis in axes]
        cut = _grid_spans if options.pool_grid else _window_spans
        self.spans = list(map(cut, axes, _sides(lengths, math.prod(lengths) / parts)))
        first = 1 if options.channels_last else 2
        self.axes = tuple(range(first, first + spatial))
        grid = (1,) * spatial if options.pool_grid else None
        unpadded = options._replace(padding=((0, 0),) * spatial, pool_grid=grid)
        self.layer = Layer(layer.weight, layer.bias, unpadded, layer.connections, reused=True)
        self.dtype, self.needs_combining = plan.dtype, grid is not None

    def index(self, parts: list[slice]) -> tuple[slice, ...]:
        """An index into a batch that takes these parts of its spatial axes."""
        return (slice(None),) * self.axes[0] + tuple(parts)

    def joined_shape(self, out_shape: Shape) -> Shape:
        cells = (spans[-1].writes.stop for spans in self.spans)
        return (*out_shape[: self.axes[0]], *cells, *out_shape[self.axes[-1] + 1 :])

    def apply(self, samples: np.ndarray, tile: tuple[Span, ...], threads: int) -> np.ndarray:
        """One tile's result, from the samples that it reads."""
        zeros = dict(zip(self.axes, (span.zeros for span in tile), strict=True))
        if any(map(any, zeros.values())):
            samples = np.pad(samples, [zeros.get(axis, (0, 0)) for axis in range(samples.ndim)])
        samples = samples[self.index([span.keep for span in tile])]
        plan = self.layer.plan(samples.shape, self.dtype)
        result = np.empty(plan.out_shape, self.dtype)
        self.layer.apply(plan, samples, result, threads)
        return result

    @np.errstate(all="ignore")
    def combine(self, pieces: np.ndarray) -> np.ndarray:
        """Pool the pieces of each region of a grid."""
        pool, totals = self.layer.options.pool, pieces.astype(FLOAT64)
        for axis, spans in zip(self.axes, self.spans, strict=True):
            starts = np.unique([span.region for span in spans], return_index=True)[1]
            if pool == "mean":
                counts = np.reshape([span.outputs for span in spans], (-1,) + (1,) * (pieces.ndim - axis - 1))
                totals = np.add.reduceat(totals * counts, starts, axis) / np.add.reduceat(counts, starts)
            else:
                totals = (np.maximum if pool == "max" else np.add).reduceat(totals, starts, axis)
        return totals.astype(self.dtype)
