"""Cuts one axis of the output into units, and units into tiles. See src/kernels/layer/interface.hpp."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

from fastconv._arrays import ceil_div
from fastconv._engine.geometry import Axis, Regions

# The butterflies that the kernels have, with the measured cycles that each takes for a point.
RADICES = {1: 2.0, 2: 2.2, 3: 2.8, 4: 2.4, 5: 3.4, 6: 3.0, 7: 4.0, 8: 3.1, 9: 4.2, 10: 3.9, 12: 3.7}
_TWIDDLE_CYCLES = 1.2
_PASS_CYCLES = 14.0  # calls and loop ends


class Cut(NamedTuple):
    """One axis in units. Regions too long for a unit are cut into `pieces`, each an output of its own."""

    regions: Regions
    pieces: int
    span: int  # outputs in a unit
    extent: int  # the most convolution outputs under a unit
    units: int
    last_extent: int

    @property
    def covered(self) -> int:
        """Convolution outputs computed along the axis."""
        return (self.units - 1) * self.extent + self.last_extent

    def tiles(self, step: int) -> int:
        return (self.units - 1) * ceil_div(self.extent, step) + ceil_div(self.last_extent, step)


def cut(regions: Regions, extent: int, longest: int, even: bool = False) -> Cut:
    """Units of as many regions as fit in `extent` outputs, and at least one. `even` balances the units."""
    number, size, stride, extra = regions
    if size > longest and stride >= size:
        pieces = ceil_div(size, longest)
        length = ceil_div(size + (extra > 0), pieces)
        return Cut(regions, pieces, 1, length, number * pieces, length)
    span = min(number, max(1, (extent - size - (extra > 0)) // (stride + (extra > 0)) + 1))
    units = ceil_div(number, span)
    if even:
        span = ceil_div(number, units)
    last = number - (units - 1) * span
    longer = min(span, extra), max(0, extra - (units - 1) * span)
    return Cut(
        regions,
        1,
        span,
        (span - 1) * stride + size + longer[0],
        units,
        (last - 1) * stride + size + longer[1],
    )


def patch_length(axis: Axis, outputs: int) -> int:
    """What the direct algorithm packs for so many outputs: the input under them, or a run for each tap."""
    return min(axis.kernel * outputs, (outputs - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1)


def phase_kernel(axis: Axis) -> int:
    """The length of the unit-stride kernels that a strided or dilated one becomes."""
    return (axis.kernel - 1) * axis.dilation // axis.stride + 1


def phase_count(axis: Axis) -> int:
    return min(axis.stride, axis.kernel)


class Transform(NamedTuple):
    size: int
    radices: tuple[int, ...] = ()
    cycles: float = 0.0  # for one line


@functools.cache
def fourier_transforms(registers: int) -> list[Transform]:
    """The cheapest way to each FFT size, in order of size. Larger ones come in steps of about a fifth."""
    spill = {radix: 0.25 * max(0, 2 * radix + 2 - registers) for radix in RADICES}
    best: dict[int, Transform] = {}
    choices = itertools.chain(
        itertools.combinations_with_replacement(RADICES, 2),
        itertools.combinations_with_replacement((4, 5, 6, 8), 3),
        itertools.combinations_with_replacement((6, 8), 4),
    )
    for radices in choices:
        size = math.prod(radices)
        twiddled = 0 if math.lcm(*radices) == size else len(radices) - 1
        per_point = sum(RADICES[radix] + spill[radix] for radix in radices) + twiddled * _TWIDDLE_CYCLES
        found = Transform(size, radices, size * per_point + len(radices) * _PASS_CYCLES)
        if size not in best or found.cycles < best[size].cycles:
            best[size] = found
    return [best[size] for size in sorted(best)]


class Tiling(NamedTuple):
    transform: Transform
    step: int  # the outputs that a tile yields
    cut: Cut
    tiles: int  # along the whole axis


def tiling(axis: Axis, transform: Transform, extent: int, longest: int) -> Tiling:
    """The units that waste the fewest tiles, and among those the nearest to `extent` outputs."""
    step, regions = transform.size - phase_kernel(axis) + 1, axis.regions
    wanted = max(1, extent // step)
    counts = {wanted}
    if regions.size > 1 or regions.stride > 1:
        least = ceil_div(min(regions.size, longest), step)
        counts.update(range(least, least + 4), [ceil_div(min(axis.outputs, longest), step)])
    cuts = [cut(regions, count * step, longest) for count in sorted(counts)]
    best = min(cuts, key=lambda c: (c.tiles(step), abs(c.extent - extent)))
    return Tiling(transform, step, best, best.tiles(step))


@functools.lru_cache(maxsize=256)
def fourier_tilings(axis: Axis, registers: int, extent: int, longest: int) -> list[Tiling]:
    """The FFT sizes worth weighing: none that a smaller size beats in both tile count and time."""
    kernel = phase_kernel(axis)
    found: list[Tiling] = []
    for transform in fourier_transforms(registers):
        if transform.size < kernel + min(kernel // 2, axis.outputs - 1):
            continue
        if found and (transform.size > max(12 * kernel, 24) or found[-1].step > 1.2 * axis.outputs):
            break
        new = tiling(axis, transform, extent, longest)
        if all(new.tiles * transform.cycles < old.tiles * old.transform.cycles for old in found[-1:]):
            found.append(new)
    return found
