"""Chooses the tile of an FFT convolution, and estimates its cost.

A real tile is transformed as a complex one of half its height, and a long line is folded into rows. Costs are
in cycles for each point of the complex tile, a point being a whole vector.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from fastconv._conv.rows.problem import PricedKernel, Problem
from fastconv._core.extension import kernels
from fastconv._core.fft_sizes import Transform, smooth_sizes, transform
from fastconv._core.machine import Machine
from fastconv._core.window import ceil_div, volume

_NO_TRANSFORM = Transform(1, (1, 1), 0.0)
_STEPS_IN_AN_OCTAVE = 3  # of the sizes that are weighed against each other


class _Extent(NamedTuple):
    """One axis of the problem."""

    kernel: int
    outputs: int
    whole: int  # the length of a tile that yields every output

    def step(self, length: int) -> int:
        return self.outputs if length >= self.whole else length - self.kernel + 1


class _Side(NamedTuple):
    """A length for one side of the tile."""

    transforms: tuple[Transform, ...]  # two, for a folded line
    costs: tuple[float, ...]
    step: int
    tiles: int


def _extents(problem: Problem) -> Iterator[_Extent]:
    sizes, outputs = volume(problem.sizes, 1), volume(problem.outputs, 1)
    for window, size, count in zip(problem.volume_windows, sizes, outputs, strict=True):
        whole = window.reach(count)
        if problem.boundary == "constant" and window.before >= 0:
            # A single tile may wrap around into the zeros before the data.
            whole = min(whole, max(window.before + size, whole - window.before, window.kernel, count))
        yield _Extent(window.kernel, count, whole)


@functools.cache
def _priced(size: int, machine: Machine) -> tuple[Transform, float] | None:
    if not (found := _NO_TRANSFORM if size == 1 else transform(size, machine.registers)):
        return None
    spill = min(max(size * 4 * machine.vector_bytes / machine.l1_bytes - 0.7, 0), 2)
    return found, found.cycles / size * (1 + 0.25 * spill)


def _lengths(extent: _Extent, small: int) -> Iterator[int]:
    """The least length for each promising number of tiles. Tiles follow the kernel, not the image."""
    longest = min(extent.whole, max(8 * extent.kernel, small))
    length, last = float(longest), 0
    if longest == extent.whole:
        yield longest
    while length >= extent.kernel * 1.15:
        tiles = ceil_div(extent.outputs, max(int(length) - extent.kernel + 1, 1))
        if tiles > max(last, longest == extent.whole):
            yield ceil_div(extent.outputs, last := tiles) + extent.kernel - 1
        length /= 2 ** (1 / _STEPS_IN_AN_OCTAVE)


def _sizes_from(
    least: float, multiple: int, count: int, machine: Machine
) -> Iterator[tuple[Transform, float]]:
    sizes = smooth_sizes(multiple)
    first = bisect.bisect_left(sizes, least)
    return filter(None, (_priced(size, machine) for size in sizes[first : first + count]))


@functools.lru_cache(maxsize=1024)
def _sides(extent: _Extent, scale: int, multiple: int, machine: Machine) -> list[_Side]:
    """A tile is `scale` times as long as its transform."""
    sides = set()
    for length in _lengths(extent, 320):
        options = []
        for found, cost in _sizes_from(length / scale, multiple, 4, machine):
            tiles = ceil_div(extent.outputs, step := extent.step(scale * found.size))
            options.append((tiles * found.size * (cost + 25), _Side((found,), (cost,), step, tiles)))
        sides.update([min(options)[1]] if options else [])
    return sorted(sides)


@functools.lru_cache(maxsize=1024)
def _foldings(extent: _Extent, lanes: int, machine: Machine) -> list[_Side]:
    """A line as a height and a width, which are quickest when they are alike."""
    sides = set()
    for length in _lengths(extent, 2**14):
        options = []
        for height, down in _sizes_from(
            math.sqrt(length / 2) * 0.6, lanes, 4 + length.bit_length() // 4, machine
        ):
            for width, across in _sizes_from(length / 2 / height.size, lanes, 2, machine):
                size = 2 * height.size * width.size
                tiles = ceil_div(extent.outputs, step := extent.step(size))
                cost = tiles * size * (down + across + 25 + 25 * lanes / width.size)
                options.append((cost, _Side((height, width), (down, across + 4), step, tiles)))
        sides.update([min(options)[1]] if options else [])
        if length < 2 * lanes * lanes:
            break
    return sorted(sides)


def _traffic(scratch: float, machine: Machine) -> float:
    """The cycles to move a point, which grow as the scratch leaves each cache."""
    sizes = (
        machine.l1_bytes,
        machine.l2_bytes / 2,
        max(2 * machine.l2_bytes, machine.l3_bytes / 16),
        0.75 * machine.l3_bytes,
        3 * machine.l3_bytes,
    )
    cycles = 11, 16, 30, 45, 75
    level = bisect.bisect(sizes, scratch)
    if level in (0, len(sizes)):
        return cycles[min(level, len(sizes) - 1)]
    part = math.log(scratch / sizes[level - 1]) / math.log(sizes[level] / sizes[level - 1])
    return cycles[level - 1] + part * (cycles[level] - cycles[level - 1])


def _price(problem: Problem, sides: list[_Side]) -> tuple[float, int, int]:
    """The cycles, the bytes of scratch, and the number of tiles in each group."""
    deep, down, across = sides
    lanes, channels, filters = (
        problem.lanes,
        problem.channels // problem.groups,
        problem.filters // problem.groups,
    )
    width, row_cost, pairs = across.transforms[-1].size, across.costs[-1], channels * filters
    if len(across.transforms) == 2:
        lines, column_cost, filter_share = across.transforms[0].size, across.costs[0], 1.0
    else:
        lines, column_cost = (
            deep.transforms[0].size * down.transforms[0].size,
            1.3 * deep.costs[0] + down.costs[0],
        )
        filter_share = min((problem.windows[-1].kernel + lanes) / width, 1)
    tiles, points = problem.images * deep.tiles * down.tiles * across.tiles, ceil_div(lines, lanes) * width
    spectra = max(channels, filters) + pairs * (1 if tiles > 1 else filter_share)
    scratch = int(2 * problem.machine.vector_bytes * points * spectra)
    columns = _traffic(scratch, problem.machine) + 25 * lanes / width + column_cost
    per_tile = points * ((channels + filters) * (columns + row_cost + 4) + 3 * pairs) + 600
    per_group = points * pairs * (columns * filter_share + row_cost + 4)
    return problem.groups * (tiles * per_tile + per_group) + 2000, scratch, tiles


def least_spectral_cycles(problem: Problem) -> float:
    """A bound under the cost of any plan, which takes far less time than making one."""
    vectors = problem.images * math.prod(problem.outputs) / problem.lanes
    return 30_000 + vectors * (
        20 * (problem.channels + problem.filters) + 2 * problem.channels * problem.filters / problem.groups
    )


def plan_spectral(problem: Problem) -> PricedKernel | None:
    """None if a transform cannot run the problem. The kernel takes no `fill`, and rounds into integers."""
    if any(w.stride > 1 or w.dilation > 1 for w in problem.windows) or problem.arithmetic.kind != "f":
        return None
    machine, lanes, (deep, down, across) = problem.machine, problem.lanes, _extents(problem)
    if folded := deep.kernel == down.kernel == 1 < across.kernel:
        lines = ([_Side((_NO_TRANSFORM,), (0.0,), 1, extent.outputs)] for extent in (deep, down))
        options = [*lines, _foldings(across, lanes, machine)]
    else:
        options = [
            _sides(deep, 1, 1, machine),
            _sides(down, 2, 1, machine),
            _sides(across, 1, lanes, machine),
        ]
    if not all(options):
        return None

    # The sides meet only in the tile's size, so a few rounds of improving one at a time settle them.
    sides = [own[len(own) * 2 // 3] for own in options]
    for axis in 2, 1, 0, 2, 1:
        if len(options[axis]) > 1 and (axis == 2 or not folded):
            sides = min(
                ([*sides[:axis], side, *sides[axis + 1 :]] for side in options[axis]),
                key=lambda s: _price(problem, s),
            )
    cycles, scratch, tiles = _price(problem, sides)
    transforms = [found for side in sides for found in side.transforms][-3:]
    build = functools.partial(
        kernels.SpectralRowKernel,
        problem,
        radices=[found.radices[::-1] for found in transforms],
        steps=[side.step for side in sides],
        folded=folded,
        keep_spectra=tiles > 1,
        share_tiles=scratch > max(4 * machine.l2_bytes, 4 << 20)
        or (tiles * problem.groups < 4 and scratch > 1 << 19),
        inputs_per_thread=problem.inputs_per_thread(cycles),
        cached_bytes=machine.l3_bytes // 4,
    )
    return PricedKernel(cycles, scratch, (transforms[1].size, transforms[2].size), build)
