"""Chooses the blocks of a direct sum in closed form, and estimates its cost."""

from __future__ import annotations

import functools
import math
from typing import TypeAlias

from fastconv._conv.rows.problem import PricedKernel, Problem
from fastconv._core.extension import kernels
from fastconv._core.window import POINT, Window, ceil_div, even_part, volume

Summation: TypeAlias = kernels.Summation  # all but the fastest round as scipy.ndimage does, with one filter

_TILE_VECTORS = 6
_ROW_BYTES = 16 << 10  # whole rows stream from memory much faster than pieces of them
_SMALL_TASK_CYCLES = 2000  # several images share a block only below this: one at a time streams better
_TASK_CYCLES = 4e6  # keeps threads evenly loaded, and Ctrl-C prompt
_STREAMS, _STRETCH_BYTES = 16, 8 << 10  # that the processor's own prefetching follows well
_MOST_FILTERS_IN_PLACE = 16
_LONGEST_CHAIN = 64  # of additions, within the accuracy contract


class _Blocks:
    """A block is the outputs of one task: images, depth, height and width."""

    def __init__(self, problem: Problem, summation: Summation) -> None:
        self.problem, self.lanes, self.windows = problem, problem.lanes, problem.volume_windows
        self.whole = (problem.images, *volume(problem.outputs, 1))
        self.channels, filters = problem.channels // problem.groups, problem.filters // problem.groups
        (deep, down, across), columns = self.windows, problem.machine.tile_columns
        # Output rows that share each load.
        alone = summation == Summation.along_line or down.stride % down.dilation
        self.rows = rows = 1 if alone else max(1, min(columns // filters, self.whole[2]))
        plain = summation == Summation.fastest and down.kernel == across.stride == across.dilation == 1
        self.along_row = (
            plain and columns >= 2 * filters and min(across.kernel, self.whole[3] // 8) >= 4 * self.lanes
        )
        if self.along_row:
            self.rows = rows = 1
        self.tile_rows = columns // filters if self.along_row else rows
        self.taps = taps = self.channels * deep.kernel * down.kernel * across.kernel
        if taps == 9 and rows == columns and down[:3] == across[:3] == (3, 1, 1):
            self.slot_cycles = (0.53 * taps + 1) * rows  # the weights stay in registers
        elif self.along_row:
            self.slot_cycles = 0.56 * filters * taps * (1 + self.lanes / across.kernel) + 2.5 * filters + 3
        else:  # a tile makes two multiplications a cycle, or one unaligned load
            loads = taps * (1 + min(down.stride / down.kernel, 1) * (rows - 1)) * ceil_div(filters, columns)
            self.slot_cycles = max(0.53 * taps * filters * rows, 1.15 * loads) + 2.5 * filters * rows + 3

    def price(self, block: tuple[int, ...]) -> tuple[float, int]:
        """The cycles for each output, and the bytes of packed input."""
        images, depth, height, width = block
        (z_runs, z_halo), (y_runs, y_halo), (x_runs, x_halo) = map(Window.runs, self.windows, block[1:])
        lines = self.channels * images * z_runs * (depth + z_halo) * y_runs * (height + y_halo) * x_runs
        vectors, outputs = lines * ceil_div(width + x_halo, self.lanes), images * depth * height * width
        slots = images * depth * ceil_div(height, self.rows) * ceil_div(width, self.lanes)
        first_touch = 3 * outputs / (math.prod(self.whole) * self.problem.groups)
        packing = 4 * lines + (3 + first_touch) * vectors + 60 * self.channels * images * depth
        if self.windows[2].stride > 1:  # each line is picked apart, not copied
            packing += 20 * lines + 4 * vectors
        cycles = ceil_div(slots, _TILE_VECTORS) * _TILE_VECTORS * self.slot_cycles + packing + 300
        return cycles / outputs, vectors * self.problem.machine.vector_bytes

    def filling(self, room_bytes: int, largest_bytes: int) -> tuple[int, ...]:
        """The block whose packed input fills so many bytes: rows first, then planes, then images."""
        (images, depth, height, width), lanes, rows = self.whole, self.lanes, self.rows
        (deep, down, _), vector_bytes = self.windows, self.problem.machine.vector_bytes
        (z_runs, z_halo), (y_runs, y_halo), (x_runs, x_halo) = map(Window.runs, self.windows, self.whole[1:])
        room = room_bytes / vector_bytes / (self.channels * z_runs * y_runs * x_runs)
        most_slots = max(_TASK_CYCLES / self.slot_cycles, _TILE_VECTORS)

        least_lines = self.channels * deep.kernel * (2 * rows + down.kernel)
        row_bytes = max(
            min(_ROW_BYTES * min(rows, 2), largest_bytes // least_lines), 2 * _TILE_VECTORS * vector_bytes
        )
        all_rows = (room / ((depth + z_halo) * (height + y_halo))) * lanes - x_halo
        across = even_part(
            width, int(min(max(row_bytes // vector_bytes * lanes, all_rows), most_slots * lanes)), lanes
        )

        lines = room / ceil_div(across + x_halo, lanes)
        most_lines = most_slots * rows / ceil_div(across, lanes)
        # The halos cost least when the block's depth and height are in the same ratio as they are.
        planes = min(
            max(math.sqrt(lines * z_halo / max(y_halo, 0.5)) - z_halo, 1), depth, most_lines / rows + 1
        )
        tall = even_part(height, int(min(lines / (planes + z_halo) - y_halo, most_lines / planes)), rows)
        planes = even_part(depth, int(min(lines / (tall + y_halo) - z_halo, most_lines / tall)))
        together = min(
            lines / ((planes + z_halo) * (tall + y_halo)),
            2 * _SMALL_TASK_CYCLES / _TASK_CYCLES * most_lines / (planes * tall),
        )
        return even_part(images, int(together)), planes, tall, across


def _channels_at_once(problem: Problem, summation: Summation) -> int:
    """A pointwise layer with few filters takes longer to copy its input than to sum it where it lies."""
    channels, filters = problem.channels // problem.groups, problem.filters // problem.groups
    suits = (
        summation == Summation.fastest
        and problem.arithmetic.kind == "f"
        and not problem.channels_last
        and problem.sizes[-1] >= _TILE_VECTORS * problem.lanes
        and filters <= _MOST_FILTERS_IN_PLACE
        and 1 < channels <= 64 * _LONGEST_CHAIN
    )
    return max(_STREAMS, ceil_div(channels, _LONGEST_CHAIN)) if suits else 0


def plan_direct(problem: Problem, summation: Summation = Summation.fastest) -> PricedKernel:
    one_line = (
        len(problem.windows) > 1
        and all(window == POINT for window in problem.windows)
        and problem.sizes == problem.outputs
    )
    if one_line:
        line = (*[1] * (len(problem.sizes) - 1), math.prod(problem.sizes))
        problem = problem._replace(sizes=line, outputs=line)
    blocks, machine = _Blocks(problem, summation), problem.machine
    # Half of L1; or for a halo, or channels, that L1 cannot hold, part of L2.
    small, large = machine.l1_bytes // 2, machine.l2_bytes * 3 // 8
    block: tuple[int, ...] = blocks.whole
    cost, size = blocks.price(block)
    if at_once := one_line and _channels_at_once(problem, summation):
        block = 1, 1, 1, even_part(block[3], _STRETCH_BYTES // problem.arithmetic.itemsize, blocks.lanes)
        tiles = ceil_div(problem.filters // problem.groups, machine.tile_columns)
        each = max(0.6 * problem.filters / problem.groups, 1.2 * tiles) * (1 + 3 / at_once)
        cost, size = (
            blocks.channels * (each / blocks.lanes + 12 * tiles / block[3]),
            _STRETCH_BYTES * machine.tile_columns,
        )
    elif size > small:

        def weighed(option: tuple[int, ...]) -> tuple[float, float, int, tuple[int, ...]]:
            cost, size = blocks.price(option)
            return cost * (1 if size <= small else 1.04 if size <= large else 1.25), cost, size, option

        rooms = (small, large // 4, large) + (4 * large,) * (blocks.taps * machine.vector_bytes > small)
        _, cost, size, block = min(
            map(weighed, {blocks.filling(room, large) for room in rooms[: 1 + size * 8 // large]})
        )

    preparation = 1500 + 3 * blocks.taps * (problem.filters * blocks.tile_rows + 2)
    cycles = cost * math.prod(blocks.whole) * problem.groups + preparation
    build = functools.partial(
        kernels.DirectRowKernel,
        problem,
        summation=summation,
        block=block,
        tile_rows=blocks.tile_rows,
        along_row=blocks.along_row,
        one_line=one_line,
        channels_at_once=at_once,
        inputs_per_thread=problem.inputs_per_thread(cycles),
        cached_bytes=machine.l2_bytes,
    )
    return PricedKernel(
        cycles, size + blocks.taps * (24 + machine.tile_columns * problem.arithmetic.itemsize), (1, 1), build
    )
