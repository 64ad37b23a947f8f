"""Lays an extreme or a rank out for the kernel: which axis the lanes run along, and how large a block is."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fastconv._core.arrays import Shape
from fastconv._core.extension import kernels
from fastconv._core.machine import Machine
from fastconv._core.size_classes import broad_class
from fastconv._core.window import BOUNDARIES, Window, ceil_div
from fastconv._order.extremes import extreme_program
from fastconv._order.program import Footprint, Program
from fastconv._order.ranks import rank_program

MAX_RANK = 8
Run = Callable[[np.ndarray, np.ndarray, np.ndarray | None, int], None]  # x, out, fill, threads

_ROW_START_BYTES = 512  # to start on a row costs about as much as to move these
_LARGEST_BLOCK_BYTES = 2 << 20
_MOST_CHANNELS = 4  # up to here, a size class is one length
_LONGEST_UNSHARED = 24  # a longer rank along the row alone is turned, so that its windows share their sorting
_SEGMENTS_AT_ONCE = 32
_LONGEST_PADDED = 1 << 16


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

    def program(self, pixel: int = 1, dense_rows: bool = False) -> Program:
        if self.is_extreme:
            return extreme_program(self.footprint, self.rank > 0, pixel, dense_rows)
        return rank_program(
            self.footprint, self.rank, pixel, self.dtype.kind != "f" and self.dtype.itemsize == 8
        )


class Filter(dict[tuple[Shape, Shape | None, bool], Run]):
    """A selection's routes, by the size class and the layout of the arrays."""

    def __init__(self, selection: Selection) -> None:
        self.selection, self.least = selection, (1,) * len(selection.before)

    def run(self, x: np.ndarray, out: np.ndarray, fill: np.ndarray | None, threads: int) -> None:
        """`out` has the shape and type of `x`, in the machine's byte order. It is apart, and not empty."""
        order = None
        if not out.flags.c_contiguous:
            order = tuple(sorted(range(out.ndim), key=lambda axis: -abs(out.strides[axis])))
        self[broad_class(x.shape, self.least), order, x.flags.c_contiguous](x, out, fill, threads)

    def __missing__(self, key: tuple[Shape, Shape | None, bool]) -> Run:
        if len(self) >= 256:
            self.clear()
        shape, order, dense = key
        run = self[key] = _route(
            self.selection, shape, order or tuple(range(len(shape))), dense and not order
        )
        return run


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
        room = _LARGEST_BLOCK_BYTES if repacked > 2 else int(__import__('os').environ.get('RB',64))<<10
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
    return kernels.OrderKernel(
        program,
        windows=windows,
        block=_block(program, windows, shape, item, on),
        boundary=BOUNDARIES[selection.boundary],
        pixel=pixel,
        isa=on.isa,
        outputs_per_thread=on.inputs_per_thread(on.vector_bytes // item, program.cycles),
    ).filter


def in_turn(runs: Sequence[Run]) -> Run:
    def run(x: np.ndarray, out: np.ndarray, fill: np.ndarray | None, threads: int) -> None:
        spare = np.empty_like(out)
        for left, each in enumerate(runs, 1 - len(runs)):
            target = spare if left % 2 else out
            each(x, target, fill, threads)
            x = target

    return runs[0] if len(runs) == 1 else run


def _route(selection: Selection, shape: Shape, order: Shape, dense: bool) -> Run:
    """`order` lists the axes as they lie in the result, and `dense` is whether both arrays are in C order."""
    if selection.is_extreme and selection.footprint.flags is None:
        # Twice an axis's length to either side, every boundary has shown all that it has.
        sides = zip(selection.footprint.shape, selection.before, shape, strict=True)
        before, after = zip(*((min(b, 2 * n), min(k - 1 - b, 2 * n)) for k, b, n in sides), strict=True)
        box = tuple(b + 1 + a for b, a in zip(before, after, strict=True))
        selection = selection.with_box(box, before)
        if (
            math.prod(box) > max(box)
            and math.prod(box) * selection.dtype.itemsize > _LARGEST_BLOCK_BYTES / 16
        ):
            alone = np.eye(len(box), dtype=int)[np.array(box) > 1]  # the halo of all axes would swamp a block
            lines = [
                selection.with_box(tuple((a * box | 1 - a).tolist()), tuple((a * before).tolist()))
                for a in alone
            ]
            return in_turn([_route(line, shape, order, dense) for line in lines])
    sizes = selection.footprint.shape
    if len(shape) == 1:
        if not selection.is_extreme and selection.footprint.size > _LONGEST_UNSHARED:
            return _in_segments(selection, shape[0])
        row = kernel_for(selection.reshaped((1, *sizes), (0, *selection.before)), (1, *shape))
        return lambda x, out, fill, threads: row(x[None], out[None], fill, threads)
    if dense and len(shape) > 2 and shape[-1] <= _MOST_CHANNELS and sizes[-1] == 1:
        pixels = selection.reshaped(sizes[:-1], selection.before[:-1])
        rows = kernel_for(pixels, (*shape[:-2], shape[-2] * shape[-1]), shape[-1], True)
        return lambda x, out, fill, threads: rows(
            x.reshape(*x.shape[:-2], -1), out.reshape(*x.shape[:-2], -1), fill, threads
        )
    axes = _arranged(selection, shape, order)
    run = kernel_for(selection.transposed(axes), tuple(shape[axis] for axis in axes), 1, dense and axes[-1] == order[-1])
    if axes == sorted(axes):
        return run
    return lambda x, out, fill, threads: run(x.transpose(axes), out.transpose(axes), fill, threads)


def _arranged(selection: Selection, shape: Shape, order: Shape) -> list[int]:
    """The lanes take the last axis, which must be long enough; a rank's tile takes the one before it."""
    axes, sizes = list(order), selection.footprint.shape
    lanes = min(selection.on.vector_bytes // selection.dtype.itemsize, 16)
    longest = max(reversed(axes[:-1]), key=lambda axis: min(shape[axis], 4 * lanes))
    lone_row = not selection.is_extreme and math.prod(sizes) == sizes[axes[-1]] > _LONGEST_UNSHARED
    if shape[axes[-1]] < min(lanes, shape[longest]) or (lone_row and shape[longest] > 1):
        axes.append(axes.pop(axes.index(longest)))
    if not selection.is_extreme:
        tallest = max(reversed(axes[:-1]), key=lambda axis: min(sizes[axis], shape[axis]))
        axes.insert(len(axes) - 2, axes.pop(axes.index(tallest)))
    return axes


def _in_segments(selection: Selection, size: int) -> Run:
    """A long rank along a signal. Each lane takes a segment of it, and goes down that in tiles."""
    [width], [before] = selection.footprint.shape, selection.before
    column = selection.reshaped((width, 1), (0, 0))
    tile = column.program().tile_rows
    length = min(ceil_div(size, _SEGMENTS_AT_ONCE * tile), ceil_div(1000, tile)) * tile
    down = kernel_for(column, (length, ceil_div(size, length)))
    pad = kernel_for(selection.with_box((1, 1), (0, before)), (1, size + width))

    def whole_segments(x: np.ndarray, out: np.ndarray, threads: int) -> None:
        [step], count = x.strides, len(out) // length
        segments = np.lib.stride_tricks.as_strided(x, (length + width - 1, count), (step, length * step))
        down(segments, out.reshape(count, length).T, None, threads)

    def padded(x: np.ndarray, fill: np.ndarray | None, threads: int) -> np.ndarray:
        out = np.empty(ceil_div(len(x), length) * length, x.dtype.char)
        extended = np.empty(len(out) + width - 1, x.dtype.char)
        pad(x[None], extended[None], fill, 1)
        whole_segments(extended, out, threads)
        return out[: len(x)]

    def run(x: np.ndarray, out: np.ndarray, fill: np.ndarray | None, threads: int) -> None:
        end = 2 * width + length
        if len(x) < max(_LONGEST_PADDED, 4 * end):
            out[...] = padded(x, fill, threads)
            return
        # Only the two ends are copied. Joined, they have the signal's own boundary.
        out[:end], out[-end:] = np.split(padded(np.concatenate([x[:end], x[-end:]]), fill, threads), 2)
        whole_segments(x, out[before : before + (len(x) - width + 1) // length * length], threads)

    return run
