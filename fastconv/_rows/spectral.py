"""Chooses the tile of an FFT convolution, and estimates its cost.

Costs are in cycles for each point of a complex tile, a point being a whole vector.
"""

from __future__ import annotations

import functools
from itertools import combinations_with_replacement
from math import lcm, prod
from typing import NamedTuple

import numpy as np

from fastconv._extension import kernels
from fastconv._rows.problem import Plan, Problem, threads_worth, volume
from fastconv.runtime import instruction_set

_PASS_CYCLES = {1: 2.5, 2: 2.6, 3: 2.6, 4: 2.6, 5: 2.9, 6: 2.9, 7: 3.5, 8: 3.0, 9: 3.8, 10: 3.7, 12: 3.6}
_TWIDDLE_CYCLES = 0.8
_MOST_PASSES = 5
_L1_BYTES, _L2_BYTES, _L3_BYTES = 48 << 10, 1 << 20, 24 << 20


@functools.cache
def _factorings() -> dict[int, tuple[float, tuple[int, ...]]]:
    """The cost and the radices of each size that the transform takes."""
    best: dict[int, tuple[float, tuple[int, ...]]] = {1: (0.0, (1, 1))}
    radices = [r for r in _PASS_CYCLES if r > 1]
    choices: list[tuple[int, ...]] = [(r, 1) for r in radices]
    for passes in range(2, _MOST_PASSES + 1):
        choices += combinations_with_replacement(radices[::-1], passes)
    for choice in choices:
        size = prod(choice)
        twiddles = 0 if lcm(*choice) == size else len(choice) - 1
        cost = sum(map(_PASS_CYCLES.__getitem__, choice)) + twiddles * _TWIDDLE_CYCLES + 30 / size
        if size not in best or cost < best[size][0]:
            best[size] = cost, choice
    return best


@functools.cache
def _transforms(multiple: int, vector_bytes: int) -> tuple[np.ndarray, np.ndarray]:
    """The sizes that are multiples of a number, in order, and their costs."""
    table = _factorings()
    sizes = np.array(sorted(n for n in table if n % multiple == 0))
    spill = np.clip(sizes * 4 * vector_bytes / _L1_BYTES - 0.7, 0, 2)
    return sizes, np.array([table[n][0] for n in sizes]) * (1 + 0.25 * spill)


@functools.cache
def _foldings(lanes: int, vector_bytes: int) -> tuple[np.ndarray, ...]:
    """The heights and widths that a line may be folded to, and their costs, in order of length."""
    sizes, costs = _transforms(lanes, vector_bytes)
    h, w = np.nonzero((sizes[:, None] <= 3 * sizes) & (sizes <= 4 * sizes[:, None]) & (sizes < 2**15))
    order = np.argsort(sizes[h] * sizes[w], kind="stable")
    h, w = h[order], w[order]
    return sizes[h], sizes[w], costs[h], costs[w], 2 * sizes[h] * sizes[w]


class _Span(NamedTuple):
    """One axis of the problem."""

    kernel: int
    outputs: int
    whole: int  # the length of a tile that yields every output

    def step(self, lengths: np.ndarray) -> np.ndarray:
        return np.where(lengths >= self.whole, self.outputs, lengths - self.kernel + 1)

    def tiles(self, lengths: np.ndarray) -> np.ndarray:
        return -(-self.outputs // self.step(lengths))

    def worth_trying(self, lengths: np.ndarray, small: int) -> slice:
        """Tiles follow the kernel, not the image."""
        first, last = lengths.searchsorted([self.kernel, min(1.15 * self.whole, max(8 * self.kernel, small))])
        return slice(first, last + 1)


def _spans(problem: Problem) -> list[_Span]:
    spans = []
    for (kernel, _, _, before), size, outputs in zip(
        problem.axes, volume(problem.size), volume(problem.out_size), strict=True
    ):
        whole = outputs + kernel - 1
        if problem.boundary == "constant" and before >= 0:
            # A single tile may wrap around into the zeros before the data.
            whole = min(whole, max(before + size, whole - before, kernel, outputs))
        spans.append(_Span(kernel, outputs, whole))
    return spans


def _shortlist(span: _Span, scale: int, multiple: int, vector_bytes: int) -> tuple[np.ndarray, np.ndarray]:
    """The best size in each third of an octave, and its cost. A tile is `scale` times that size."""
    sizes, costs = _transforms(multiple, vector_bytes)
    chosen = span.worth_trying(scale * sizes, 320)
    sizes, costs = sizes[chosen], costs[chosen]
    octaves = np.floor(3 * np.log2(sizes))
    order = np.lexsort((span.tiles(scale * sizes) * sizes * (costs + 25), octaves))
    best = order[np.diff(octaves, prepend=-1) > 0]
    return sizes[best], costs[best]


def least_spectral_cycles(problem: Problem) -> float:
    """A bound under the cost of any plan, which takes far less time than making one."""
    vectors = (
        problem.images * prod(problem.out_size) * problem.arithmetic.itemsize / instruction_set().vector_bytes
    )
    return 10_000 + 16 * vectors * (problem.channels + problem.filters)


def plan_spectral(problem: Problem) -> Plan | None:
    """None if a transform cannot run the problem. The plan takes no `fill`, and rounds into integers."""
    if max(problem.stride + problem.dilation, default=1) > 1 or problem.arithmetic.kind != "f":
        return None
    vector_bytes = instruction_set().vector_bytes
    lanes = vector_bytes // problem.arithmetic.itemsize
    spans = _spans(problem)
    folded = spans[0].kernel == spans[1].kernel == 1 and problem.kernel[-1] > 1
    if folded:
        *options, lengths = _foldings(lanes, vector_bytes)
        chosen = spans[2].worth_trying(lengths, 2**14)
        height, width, column_cost, row_cost, length = (a[chosen] for a in (*options, lengths))
        depth, shape = np.array(1), (np.array(1), np.array(1), length)
        row_cost, filter_share = row_cost + 4, np.array(1)
    else:
        lists = [_shortlist(*a, vector_bytes) for a in zip(spans, (1, 2, 1), (1, 1, lanes), strict=True)]
        depth, height, width = np.ix_(*(sizes for sizes, _ in lists))
        depth_cost, column_cost, row_cost = np.ix_(*(costs for _, costs in lists))
        shape, column_cost = (depth, 2 * height, width), 1.3 * depth_cost + column_cost
        filter_share = np.minimum((spans[2].kernel + lanes) / width, 1)

    channels, filters = problem.channels // problem.groups, problem.filters // problem.groups
    pairs = channels * filters
    tiles = problem.images * prod(span.tiles(n) * 1.0 for span, n in zip(spans, shape, strict=True))
    points = -(-depth * height // lanes) * width
    scratch = (
        2.0 * vector_bytes * points * (max(channels, filters) + pairs * np.where(tiles > 1, 1, filter_share))
    )
    traffic = np.interp(
        np.log2(scratch),
        np.log2([_L1_BYTES, _L2_BYTES / 2, 2 * _L2_BYTES, _L3_BYTES, 4 * _L3_BYTES]),
        [11, 16, 30, 45, 75],
    )
    moving = traffic + 25 * lanes / width
    transform = moving + column_cost + row_cost + 4
    per_tile = points * ((channels + filters) * transform + 3 * pairs) + 600
    per_group = points * pairs * ((moving + column_cost) * filter_share + row_cost + 4)
    costs = problem.groups * (tiles * per_tile + per_group) + 2000
    if costs.size == 0:
        return None

    best = np.unravel_index(costs.argmin(), costs.shape)

    def pick(values: object) -> float:
        return (np.zeros(costs.shape) + values)[best]

    radices = [_factorings()[int(pick(n))][1] for n in (depth, height, width)]
    steps = [int(pick(span.step(n))) for span, n in zip(spans, shape, strict=True)]
    cycles, tile_count, scratch_bytes = costs[best], pick(tiles), int(pick(scratch))
    share_tiles = scratch_bytes > 4 * _L2_BYTES or (
        tile_count * problem.groups < 4 and scratch_bytes > _L2_BYTES / 2
    )
    return kernels.SpectralRowKernel(
        problem,
        cycles,
        scratch_bytes,
        threads_worth(cycles),
        radices,
        steps,
        folded,
        tile_count > 1,
        share_tiles,
    )
