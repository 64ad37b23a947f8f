"""Chooses the blocks of a direct sum, and estimates its cost."""

from __future__ import annotations

import enum
from math import gcd, prod

from fastconv._extension import kernels
from fastconv._rows.problem import Plan, Problem, ceil_div, threads_worth, volume
from fastconv.runtime import instruction_set

_TILE_VECTORS = 6
_SMALL_BLOCK_BYTES = 24 << 10  # half of L1
_LARGE_BLOCK_BYTES = 384 << 10  # for a halo, or channels, that L1 cannot hold
_ROW_BYTES = 2048  # long enough for the hardware to prefetch
_TASK_CYCLES = 4e6  # keeps threads evenly loaded, and Ctrl-C prompt


class Summation(enum.IntEnum):
    """All but the first round as scipy.ndimage does, in float64 and with one filter."""

    FASTEST = 0
    NONZERO_IN_ORDER = 1
    ALONG_LINE = 2


def _packed_axis(axis: tuple[int, int, int, int], outputs: int) -> tuple[int, int]:
    """The runs that hold the input of so many outputs, and the length of each."""
    kernel, stride, dilation, _ = axis
    common = gcd(stride, dilation)
    phases = min(stride // common, kernel)
    length = outputs + (kernel - 1) // phases * (dilation // common)
    return (phases, length) if phases * length <= kernel * outputs else (kernel, outputs)


def _even_part(total: int, most: int, unit: int = 1) -> int:
    """The size, in whole units and about `most` at most, that cuts `total` into near-equal parts."""
    parts = ceil_div(total, max(most // unit, 1) * unit)
    return min(ceil_div(total, parts * unit) * unit, total)


def _tile_rows(problem: Problem, summation: Summation, columns: int) -> int:
    """How many output rows share each load."""
    _, stride, dilation, _ = problem.axes[1]
    if summation == Summation.ALONG_LINE or stride % dilation:
        return 1
    return max(1, min(columns // (problem.filters // problem.groups), volume(problem.out_size)[1]))


def plan_direct(problem: Problem, summation: Summation = Summation.FASTEST) -> Plan:
    isa = instruction_set()
    itemsize = problem.arithmetic.itemsize
    lanes, columns = isa.vector_bytes // itemsize, isa.registers // 8
    axes, whole = problem.axes, (problem.images, *volume(problem.out_size))
    channels, filters = problem.channels // problem.groups, problem.filters // problem.groups
    rows = _tile_rows(problem, summation, columns)

    # A tile makes two multiplications a cycle, or one unaligned load.
    taps = channels * prod(problem.kernel)
    height = axes[1][0]
    loads = taps * (height + min(axes[1][1], height) * (rows - 1)) / height * ceil_div(filters, columns)
    slot_cycles = max(0.53 * taps * filters * rows, 1.15 * loads) + 2.5 * filters * rows + 3

    def slots(block: list[int]) -> int:
        return block[0] * block[1] * ceil_div(block[2], rows) * ceil_div(block[3], lanes)

    def lines_and_vectors(block: list[int]) -> tuple[int, int]:
        depth, down, across = (_packed_axis(axis, n) for axis, n in zip(axes, block[1:], strict=True))
        lines = channels * block[0] * prod(depth) * prod(down) * across[0]
        return lines, lines * ceil_div(across[1], lanes)

    def packing_cycles(block: list[int]) -> int:
        lines, vectors = lines_and_vectors(block)
        return 12 * lines + 3 * vectors

    def cycles_per_output(block: list[int]) -> float:
        tiles = ceil_div(slots(block), _TILE_VECTORS)
        return (tiles * _TILE_VECTORS * slot_cycles + packing_cycles(block) + 200) / prod(block)

    # Double the block along whichever axis saves the most, for as long as that pays for the cache it takes.
    units = (1, 1, rows, lanes)
    row_bytes = min(_ROW_BYTES, _LARGE_BLOCK_BYTES // (4 * channels))
    block = [1, 1, min(rows, whole[2]), _even_part(whole[3], row_bytes // itemsize, lanes)]
    cost = cycles_per_output(block)
    while cost * prod(block) < _TASK_CYCLES:
        options = []
        for a in range(4):
            if block[a] < whole[a]:
                grown = block.copy()
                grown[a] = _even_part(whole[a], 2 * block[a] + units[a] - 1, units[a])
                options.append((cycles_per_output(grown), -a, grown))
        if not options:
            break
        grown_cost, _, grown = min(options)
        size = lines_and_vectors(grown)[1] * isa.vector_bytes
        saving = 0.0 if size <= _SMALL_BLOCK_BYTES else 0.04 if size <= _LARGE_BLOCK_BYTES else 0.2
        if grown == block or grown_cost > cost * (1 - saving):
            break
        block, cost = grown, grown_cost

    runs = [_packed_axis(axis, n)[0] for axis, n in zip(axes, block[1:], strict=True)]
    preparation = 1500 + 3 * taps * (problem.filters * rows + 2)
    cycles = cost * prod(whole) * problem.groups + preparation
    scratch = lines_and_vectors(block)[1] * isa.vector_bytes + taps * (24 + columns * itemsize)
    return kernels.DirectRowKernel(
        problem, cycles, scratch, threads_worth(cycles), summation, block, runs, rows
    )
