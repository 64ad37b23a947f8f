"""Cuts an image that is too large for memory into overlapping tiles, and joins their results."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastconv._conv.bank import Bank
from fastconv._conv.job import Regions, regions_of
from fastconv._conv.options import result_shape
from fastconv._core.arrays import Shape, as_array
from fastconv._core.dtypes import FLOAT64
from fastconv._core.padding import gather, sources
from fastconv._core.window import Window
from fastconv._stream.stored import release_pages


class Stretch(NamedTuple):
    """One tile along one axis."""

    reads: list[slice]  # of the image, to be joined: one part, unless the padding wraps around
    padded: np.ndarray | None  # indices into what was read that add the padding, if there is any
    outputs: slice  # before pooling
    writes: slice  # of the joined tiles
    region: int  # of a pooling grid


def _stretch(window: Window, size: int, boundary: str, outputs: slice, writes: slice, region: int) -> Stretch:
    low = outputs.start * window.stride - window.before
    high = low + window.reach(outputs.stop - outputs.start)
    if low >= 0 and high <= size:
        return Stretch([slice(low, high)], None, outputs, writes, region)
    indices = sources(low, high, size, boundary)
    needed = np.unique(indices[indices >= 0]) if indices.max() >= 0 else np.zeros(1, int)
    runs = np.split(needed, np.flatnonzero(np.diff(needed) > 1) + 1)
    padded = np.where(indices < 0, -1, needed.searchsorted(indices))
    return Stretch([slice(int(run[0]), int(run[-1]) + 1) for run in runs], padded, outputs, writes, region)


def _whole_windows(regions: Regions, outputs: int) -> Iterator[tuple[slice, slice, int]]:
    """Each tile's unpooled outputs, its results and its region. Whole windows give final results."""
    number, size, stride, _ = regions
    for start in range(0, number, step := max(1, outputs // stride)):
        stop = min(start + step, number)
        yield slice(start * stride, (stop - 1) * stride + size), slice(start, stop), 0


def _pieces_of_regions(regions: Regions, outputs: int) -> Iterator[tuple[slice, slice, int]]:
    """A grid's region may be as large as the image, so each tile pools a piece of one to a single value."""
    (number, size, _, extra), cell = regions, 0
    for region in range(number):
        start, length = region * size + min(region, extra), size + (region < extra)
        for first in range(start, start + length, outputs):
            yield slice(first, min(first + outputs, start + length)), slice(cell, cell := cell + 1), region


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
        options, spatial = bank.options.for_input(x_shape), len(bank.options.windows)
        _, (_, *sizes), lengths = result_shape(x_shape, options)
        cut = _pieces_of_regions if options.pool_grid else _whole_windows
        parts_by_axis = map(cut, regions_of(options, lengths), _sides(lengths, math.prod(lengths) / parts))
        self.stretches = [
            [_stretch(window, size, options.boundary, *part) for part in own]
            for window, size, own in zip(options.windows, sizes, parts_by_axis, strict=True)
        ]
        first = 1 if options.channels_last else 2
        self.axes = tuple(range(first, first + spatial))
        grid = (1,) * spatial if options.pool_grid else None
        self.bank = Bank(
            bank.filters, options.unpadded()._replace(pool_grid=grid), residual_type=bank.residual_type
        )
        self.dtype, self.needs_combining = dtype, grid is not None

    def index(self, parts: list[slice]) -> tuple[slice, ...]:
        """An index into a batch that takes these parts of its spatial axes."""
        return (slice(None),) * self.axes[0] + tuple(parts)

    def joined_shape(self, out_shape: Shape) -> Shape:
        cells = (stretches[-1].writes.stop for stretches in self.stretches)
        return (*out_shape[: self.axes[0]], *cells, *out_shape[self.axes[-1] + 1 :])

    def read(
        self, x: Any, image: Shape, tile: tuple[Stretch, ...], chosen: tuple[slice, ...] = ()
    ) -> np.ndarray:
        """What a tile reads of one image of a stored array."""
        if len(chosen) == len(tile):
            return as_array(x[image + self.index(list(chosen))[1:]], "x")
        parts = [self.read(x, image, tile, (*chosen, part)) for part in tile[len(chosen)].reads]
        if len(parts) == 1:
            return parts[0]
        joined = np.concatenate(parts, self.axes[len(chosen)] - 1)
        for part in parts:
            release_pages(part)
        return joined

    def apply(
        self, samples: np.ndarray, tile: tuple[Stretch, ...], threads: int, residual: np.ndarray | None
    ) -> np.ndarray:
        """One tile's result, from the samples that it reads."""
        for axis, stretch in zip(self.axes, tile, strict=True):
            samples = samples if stretch.padded is None else gather(samples, axis, stretch.padded)
        plan, out_shape = self.bank.plan(samples.shape, samples.dtype)
        result = np.empty(out_shape, self.dtype)
        self.bank.apply(plan, samples, result, threads, None, residual)
        return result

    @np.errstate(all="ignore")
    def combine(self, pieces: np.ndarray) -> np.ndarray:
        """Pool the pieces of each region of a grid."""
        pool, totals = self.bank.options.pool, pieces.astype(FLOAT64)
        for axis, stretches in zip(self.axes, self.stretches, strict=True):
            starts = np.unique([stretch.region for stretch in stretches], return_index=True)[1]
            if pool == "mean":
                regions, counts = np.array(
                    [(s.region, s.outputs.stop - s.outputs.start) for s in stretches]
                ).T
                shares = counts / np.add.reduceat(counts, starts)[regions]  # a sum could overflow
                totals = np.add.reduceat(
                    totals * shares.reshape(-1, *[1] * (pieces.ndim - axis - 1)), starts, axis
                )
            else:
                totals = (np.maximum if pool == "max" else np.add).reduceat(totals, starts, axis)
        return totals.astype(self.dtype)
