"""Chooses the blocks of a direct sum, and estimates its cost."""

from __future__ import annotations

import enum
from math import gcd, prod

from fastconv._arrays import ceil_div
from fastconv._extension import kernels
from fastconv._rows.problem import Plan, Problem, threads_worth, volume
from fastconv.runtime import instruction_set

_TILE_VECTORS = 6
_SMALL_BLOCK_BYTES = 24 << 10  # half of L1
_LARGE_BLOCK_BYTES = 384 << 10  # for a halo, or channels, that L1 cannot hold
_ROW_BYTES = 16 << 10  # whole rows stream from memory much faster than pieces of them
_SMALL_TASK_CYCLES = 2000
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

    if taps == 9 and rows == columns and axes[1][:3] == axes[2][:3] == (3, 1, 1):
        slot_cycles = (0.53 * taps + 1) * rows  # the weights stay in registers

    def slots(block: list[int]) -> int:
        return block[0] * block[1] * ceil_div(block[2], rows) * ceil_div(block[3], lanes)

    def lines_and_vectors(block: list[int]) -> tuple[int, int]:
        depth, down, across = map(_packed_axis, axes, block[1:])
        lines = channels * block[0] * prod(depth) * prod(down) * across[0]
        return lines, lines * ceil_div(across[1], lanes)

    def packing_cycles(block: list[int]) -> float:
        lines, vectors = lines_and_vectors(block)
        first_touch = 3 * prod(block) / (prod(whole) * problem.groups)
        return 4 * lines + (3 + first_touch) * vectors + 60 * channels * block[0] * block[1]

    def cycles_per_output(block: list[int]) -> float:
        tiles = ceil_div(slots(block), _TILE_VECTORS)
        return (tiles * _TILE_VECTORS * slot_cycles + packing_cycles(block) + 300) / prod(block)

    def doubled(block: list[int], a: int) -> list[int]:
        unit = (1, 1, rows, lanes)[a]
        return [*block[:a], _even_part(whole[a], 2 * block[a] + unit - 1, unit), *block[a + 1 :]]

    # Keep doubling the block along whichever axis saves the most, and then take the best for its cache.
    lines = channels * axes[0][0] * (2 * rows + height)
    row_bytes = max(
        min(_ROW_BYTES * min(rows, 2), _LARGE_BLOCK_BYTES // lines), 2 * _TILE_VECTORS * isa.vector_bytes
    )
    row_bytes = min(row_bytes, max(int(_TASK_CYCLES / slot_cycles), _TILE_VECTORS) * isa.vector_bytes)
    block = [1, 1, min(rows, whole[2]), _even_part(whole[3], row_bytes // itemsize, lanes)]
    if lines_and_vectors(list(whole))[1] * isa.vector_bytes <= _SMALL_BLOCK_BYTES:
        block = list(whole)  # a search would take far longer than the call
    cost, tried = cycles_per_output(block), []
    while True:
        size = lines_and_vectors(block)[1] * isa.vector_bytes
        penalty = 1 if size <= _SMALL_BLOCK_BYTES else 1.04 if size <= _LARGE_BLOCK_BYTES else 1.25
        tried.append((cost * penalty, cost, block))
        # Several images share a block only if they are small: one at a time streams better.
        growable = (3, 2, 1, 0) if cost * prod(block) < _SMALL_TASK_CYCLES else (3, 2, 1)
        options = [grown for a in growable if block[a] < whole[a] and (grown := doubled(block, a)) != block]
        if not options or size > 4 * _LARGE_BLOCK_BYTES or cost * prod(block) > _TASK_CYCLES:
            break
        cost, block = min((cycles_per_output(grown), grown) for grown in options)
    _, cost, block = min(tried)

    runs = [_packed_axis(axis, n)[0] for axis, n in zip(axes, block[1:], strict=True)]
    preparation = 1500 + 3 * taps * (problem.filters * rows + 2)
    cycles = cost * prod(whole) * problem.groups + preparation
    scratch = lines_and_vectors(block)[1] * isa.vector_bytes + taps * (24 + columns * itemsize)
    return kernels.DirectRowKernel(
        problem, cycles, scratch, threads_worth(cycles), summation, block, runs, rows
    )
