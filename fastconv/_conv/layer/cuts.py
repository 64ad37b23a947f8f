"""Cuts one axis of the output into units, and units into tiles. See src/kernels/layer/interface.hpp."""

from __future__ import annotations

import functools
from itertools import islice, takewhile
from typing import NamedTuple

from fastconv._conv.job import Regions
from fastconv._core.fft_sizes import Transform, smooth_sizes, transform
from fastconv._core.window import Window, ceil_div


class Cut(NamedTuple):
    """One axis in units. Regions too long for a unit are cut into `pieces`, each an output of its own."""

    regions: Regions
    pieces: int
    span: int  # outputs in a unit
    extent: int  # the most convolution outputs under a unit
    units: int
    last_extent: int
    covered: int  # convolution outputs computed along the axis

    def tiles(self, step: int) -> int:
        return (self.units - 1) * ceil_div(self.extent, step) + ceil_div(self.last_extent, step)


def cut(regions: Regions, extent: int, longest: int, even: bool = False) -> Cut:
    """Units of as many regions as fit in `extent` outputs, and at least one. `even` balances the units."""
    number, size, stride, extra = regions
    if number == size == 1:
        return Cut(regions, 1, 1, 1, 1, 1, 1)
    if size > longest and stride >= size:
        pieces = ceil_div(size, longest)
        length = ceil_div(size + (extra > 0), pieces)
        return Cut(regions, pieces, 1, length, number * pieces, length, number * pieces * length)
    span = min(number, max(1, (extent - size - (extra > 0)) // (stride + (extra > 0)) + 1))
    units = ceil_div(number, span)
    if even:
        span = ceil_div(number, units)
    before_last = (units - 1) * span
    whole = (span - 1) * stride + size + min(span, extra)
    last = (number - before_last - 1) * stride + size + max(0, extra - before_last)
    return Cut(regions, 1, span, whole, units, last, (units - 1) * whole + last)


def patch_length(window: Window, outputs: int, step: int = 1) -> int:
    """What the direct algorithm packs for so many outputs: the input under them, or a run for each tap."""
    return min(window.kernel * outputs, ceil_div(window.reach(outputs), step))


class Tiling(NamedTuple):
    transform: Transform
    step: int  # the outputs that a tile yields
    cut: Cut
    tiles: int  # along the whole axis


@functools.lru_cache(maxsize=4096)
def tiling(span: int, regions: Regions, transform: Transform, extent: int, longest: int) -> Tiling:
    """The units that waste the fewest tiles, and among those the nearest to `extent` outputs."""
    step = transform.size - span + 1
    counts = {max(1, extent // step)}
    if regions.size > 1 or regions.stride > 1:
        least, covered = (
            ceil_div(min(regions.size, longest), step),
            regions.number * regions.stride + regions.size,
        )
        counts.update(
            range(least, least + 4), [ceil_div(min(covered - regions.stride + regions.extra, longest), step)]
        )
    cuts = [cut(regions, count * step, longest) for count in sorted(counts)]
    best = min(cuts, key=lambda c: (c.tiles(step), abs(c.extent - extent))) if len(cuts) > 1 else cuts[0]
    return Tiling(transform, step, best, best.tiles(step))


@functools.lru_cache(maxsize=256)
def _transforms(least: int, most: int, registers: int) -> list[Transform]:
    """Those from one size up to another; or failing that, the next."""
    sizes = (size for size in smooth_sizes() if size >= least and _suits_a_tile(size, registers))
    return [transform(size, registers) for size in [*islice(sizes, 1), *takewhile(most.__ge__, sizes)]]  # type: ignore[misc]


@functools.lru_cache(maxsize=1024)
def fourier_tilings(
    span: int, outputs: int, regions: Regions, registers: int, extent: int, longest: int
) -> list[Tiling]:
    """The best FFT size in each half octave, unless a smaller one beats it. Caches decide among these."""
    best: dict[int, tuple[float, Transform]] = {}
    for found in _transforms(span + min(span // 2, outputs - 1), max(12 * span, 24), registers):
        step, pooled = found.size - span + 1, regions.size > 1 or regions.stride > 1
        count = tiling(span, regions, found, extent, longest).tiles if pooled else -(-outputs // step)
        own, place = (count * (found.cycles + 4 * found.size), found), (found.size**2 - 1).bit_length()
        best[place] = min(best.get(place, own), own)
        if step > 1.2 * outputs:
            break
    ranked = list(best.values())
    kept = [own for i, own in enumerate(ranked) if own == min(ranked[: i + 1])]
    return [tiling(span, regions, found, extent, longest) for cost, found in kept if cost < 1.6 * kept[-1][0]]


def _suits_a_tile(size: int, registers: int) -> bool:
    """Any size of two passes. Larger ones are quick only with few small primes."""
    if size > 4096 or (size > 144 and (size % 7 == 0 or size % 81 == 0 or size % 2)):
        return False
    found = transform(size, registers)
    return found is not None and (len(found.radices) == 2 or set(found.radices) <= {4, 5, 6, 8})
