"""Cuts an image that is too large for memory into overlapping tiles, and joins their results."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fastconv._conv.bank import Bank
from fastconv._conv.job import Regions, regions_of
from fastconv._conv.options import result_shape
from fastconv._core.arrays import Shape
from fastconv._core.dtypes import FLOAT64
from fastconv._core.window import Window


class Stretch(NamedTuple):
    """One tile along one axis."""

    reads: slice  # of the image; never empty
    zeros: tuple[int, int]  # the padding to put before and after what is read
    keep: slice  # of the padded samples; all of them unless the tile lies wholly in the padding
    writes: slice  # of the joined tiles
    region: int  # of a pooling grid
    outputs: int  # before pooling


def _stretch(window: Window, size: int, first: int, stop: int, writes: slice, region: int = 0) -> Stretch:
    """The tile that makes the unpooled outputs from `first` to `stop`."""
    low = first * window.stride - window.before
    high = low + window.reach(stop - first)
    if high <= 0 or low >= size:
        return Stretch(slice(0, 1), (high - low, 0), slice(high - low), writes, region, stop - first)
    zeros = max(-low, 0), max(high - size, 0)
    return Stretch(slice(max(low, 0), min(high, size)), zeros, slice(None), writes, region, stop - first)


def _window_stretches(window: Window, inputs: int, regions: Regions, outputs: int) -> list[Stretch]:
    """Whole pooling windows, so that each tile's result is final."""
    number, size, stride, _ = regions
    step = max(1, outputs // stride)
    parts = [slice(start, min(start + step, number)) for start in range(0, number, step)]
    return [
        _stretch(window, inputs, part.start * stride, (part.stop - 1) * stride + size, part) for part in parts
    ]


def _grid_stretches(window: Window, inputs: int, regions: Regions, outputs: int) -> list[Stretch]:
    """A region may be as large as the image, so each tile pools a piece of one to a single value."""
    stretches: list[Stretch] = []
    number, size, _, extra = regions
    for region in range(number):
        start, length = region * size + min(region, extra), size + (region < extra)
        for first in range(start, start + length, outputs):
            stop, cell = min(first + outputs, start + length), slice(len(stretches), len(stretches) + 1)
            stretches.append(_stretch(window, inputs, first, stop, cell, region))
    return stretches


def _sides(lengths: Shape, count: float) -> list[int]:
    """The sides of a near-cubic box of about `count` cells that fits within `lengths`."""
    sides = list(lengths)
    for placed, i in enumerate(sorted(range(len(lengths)), key=lengths.__getitem__)):
        sides[i] = max(1, min(lengths[i], int(count ** (1 / (len(lengths) - placed)))))
        count /= sides[i]
    return sides


class ImageTiles:
    """Tiles that each take about one `parts`-th of an image's memory, and the layer that they run."""

    def __init__(self, bank: Bank, x_shape: Shape, dtype: np.dtype, parts: float) -> None:
        options, spatial = bank.options, len(bank.options.windows)
        _, (_, *sizes), lengths = result_shape(x_shape, options)
        cut = _grid_stretches if options.pool_grid else _window_stretches
        self.stretches = list(
            map(
                cut,
                options.windows,
                sizes,
                regions_of(options, lengths),
                _sides(lengths, math.prod(lengths) / parts),
            )
        )
        first = 1 if options.channels_last else 2
        self.axes = tuple(range(first, first + spatial))
        grid = (1,) * spatial if options.pool_grid else None
        self.bank = Bank(bank.filters, options.unpadded()._replace(pool_grid=grid))
        self.dtype, self.needs_combining = dtype, grid is not None

    def index(self, parts: list[slice]) -> tuple[slice, ...]:
        """An index into a batch that takes these parts of its spatial axes."""
        return (slice(None),) * self.axes[0] + tuple(parts)

    def joined_shape(self, out_shape: Shape) -> Shape:
        cells = (stretches[-1].writes.stop for stretches in self.stretches)
        return (*out_shape[: self.axes[0]], *cells, *out_shape[self.axes[-1] + 1 :])

    def apply(self, samples: np.ndarray, tile: tuple[Stretch, ...], threads: int) -> np.ndarray:
        """One tile's result, from the samples that it reads."""
        zeros = dict(zip(self.axes, (stretch.zeros for stretch in tile), strict=True))
        if any(map(any, zeros.values())):
            samples = np.pad(samples, [zeros.get(axis, (0, 0)) for axis in range(samples.ndim)])
        samples = samples[self.index([stretch.keep for stretch in tile])]
        plan, out_shape = self.bank.plan(samples.shape, samples.dtype)
        result = np.empty(out_shape, self.dtype)
        self.bank.apply(plan, samples, result, threads)
        return result

    @np.errstate(all="ignore")
    def combine(self, pieces: np.ndarray) -> np.ndarray:
        """Pool the pieces of each region of a grid."""
        pool, totals = self.bank.options.pool, pieces.astype(FLOAT64)
        for axis, stretches in zip(self.axes, self.stretches, strict=True):
            starts = np.unique([stretch.region for stretch in stretches], return_index=True)[1]
            if pool == "mean":
                regions, counts = np.array([(stretch.region, stretch.outputs) for stretch in stretches]).T
                shares = counts / np.add.reduceat(counts, starts)[regions]  # a sum could overflow
                totals = np.add.reduceat(
                    totals * shares.reshape(-1, *[1] * (pieces.ndim - axis - 1)), starts, axis
                )
            else:
                totals = (np.maximum if pool == "max" else np.add).reduceat(totals, starts, axis)
        return totals.astype(self.dtype)
