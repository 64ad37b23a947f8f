"""An extreme or a rank, and its kernel for arrays whose axes are in their final order."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fastconv._core.arrays import Shape
from fastconv._core.extension import kernels
from fastconv._core.machine import Machine
from fastconv._core.window import BOUNDARIES, Window
from fastconv._order.extremes import extreme_program
from fastconv._order.program import Footprint, Program
from fastconv._order.ranks import rank_program

MAX_RANK = 8
LARGEST_BLOCK_BYTES = 2 << 20
_MOST_UNPLANNED_PLACES, _MOST_UNPLANNED_PRODUCTS = 1 << 18, 300_000
_ROW_START_BYTES = 512  # to start on a row costs about as much as to move these

Run = Callable[[np.ndarray, np.ndarray, np.ndarray | None, int], None]  # x, out, fill, threads


class Selection(NamedTuple):
    """The value of a certain rank in each window. Any NaN in the window makes it NaN."""

    footprint: Footprint
    before: Shape  # the taps in front of each output
    rank: int
    boundary: str
    dtype: np.dtype
    on: Machine

    @property
    def is_extreme(self) -> bool:
        return self.rank in (0, self.footprint.size - 1)

    def transposed(self, order: Sequence[int]) -> Selection:
        before = tuple(self.before[axis] for axis in order)
        return self._replace(footprint=self.footprint.transposed(order), before=before)

    def reshaped(self, shape: Shape, before: Shape) -> Selection:
        return self._replace(footprint=self.footprint._replace(shape=shape), before=before)

    def with_box(self, shape: Shape, before: Shape) -> Selection:
        """The same extreme of another box."""
        rank = math.prod(shape) - 1 if self.rank else 0
        return self._replace(footprint=Footprint(shape), before=before, rank=rank)

    def most_unplanned(self) -> int:
        """The size up to which to plan would take longer than SciPy does, and reading each tap is quick."""
        (shape, flags), taps = self.footprint, self.footprint.size
        if math.prod(shape) > _MOST_UNPLANNED_PLACES:
            return 0
        if self.rank in (0, taps - 1):
            return min(_MOST_UNPLANNED_PRODUCTS // taps, 2048 if flags is None else 32768)
        if taps >> 8 * self.dtype.itemsize:  # a lane could not count them
            return 0
        if flags is None and taps in (9, 25, 27, 49):  # their medians have networks ready
            return 32
        # A network takes longer to plan for each tap, the more taps it has.
        return 400 + 15_000 // taps if taps < 64 else min(400 + 15 * taps, 2500 + taps // 6)

    def unplanned(self) -> Run:
        """A kernel for any layout, which reads every tap of every window."""
        (shape, flags), before, is_line = self.footprint, self.before, len(self.before) == 1
        if is_line:
            shape, before = (1, *shape), (0, *before)
        run = kernels.TapKernel(
            shape, flags, before, self.rank, BOUNDARIES[self.boundary], self.on.isa
        ).filter
        return (lambda x, out, fill, threads: run(x[None], out[None], fill, threads)) if is_line else run

    def program(self, pixel: int = 1, dense_rows: bool = False) -> Program:
        if self.is_extreme:
            return extreme_program(self.footprint, self.rank > 0, pixel, dense_rows)
        return rank_program(
            self.footprint, self.rank, pixel, self.dtype.kind != "f" and self.dtype.itemsize == 8
        )


def _block(program: Program, windows: list[Window], shape: Shape, item: int, on: Machine) -> list[int]:
    """Doubles the side that saves the most halo, until a block fills its share of cache or of time."""
    halos = [window.kernel - 1 for window in windows]
    waste = [*halos[:-1], halos[-1] + _ROW_START_BYTES // item]
    block = [
        *[1] * (len(shape) - 2),
        min(program.tile_rows, shape[-2]),
        min(on.vector_bytes // item, shape[-1]),
    ]
    cycles = program.cycles * item / on.vector_bytes
    longest = min(
        max(math.prod(shape) * cycles / 8, 4 * on.cycles_worth_a_thread), on.longest_task_cycles / 4
    )
    while growing := [axis for axis, size in enumerate(shape) if block[axis] < size]:
        packed, outputs = math.prod(map(sum, zip(block, halos, strict=True))), math.prod(block)
        repacked = math.prod(1 + halos[axis] / block[axis] for axis in growing)
        room = LARGEST_BLOCK_BYTES if repacked > 2 else on.l2_bytes // 4
        if (packed * item > room and repacked < 16) or outputs * cycles > longest:
            break
        axis = max(growing, key=lambda a: (waste[a] / block[a], a))
        block[axis] = min(2 * block[axis], shape[axis])
    return block


def kernel_for(selection: Selection, shape: Shape, pixel: int = 1, dense: bool = False) -> Run:
    """For outputs of about this shape, with two axes or more. The input may have any other."""
    on, item = selection.on, selection.dtype.itemsize
    # A wrapped margin lies outside the block, and would be combined one element at a time.
    in_place = dense and selection.dtype.isnative and selection.boundary != "wrap"
    program = selection.program(pixel, in_place and shape[-1] * item >= 2 * on.vector_bytes)
    windows = [Window(k, before=b) for k, b in zip(selection.footprint.shape, selection.before, strict=True)]
    windows[-1] = Window((windows[-1].kernel - 1) * pixel + 1, before=windows[-1].before * pixel)
    windows[-2] = windows[-2]._replace(kernel=windows[-2].kernel + 1 - program.packed_rows)
    if max(window.kernel for window in windows) >= 2**31:  # the places of taps have 32 bits
        raise MemoryError(f"a window of {selection.footprint.shape} is too large")
    return kernels.OrderKernel(
        program,
        windows=windows,
        block=_block(program, windows, shape, item, on),
        boundary=BOUNDARIES[selection.boundary],
        pixel=pixel,
        isa=on.isa,
        outputs_per_thread=on.inputs_per_thread(on.vector_bytes // item, program.cycles),
    ).filter
