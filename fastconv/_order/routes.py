"""Lays an extreme or a rank out for the kernel: which axes are joined, and which the lanes run along."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from fastconv._core.arrays import Shape
from fastconv._core.size_classes import broad_class
from fastconv._core.window import ceil_div
from fastconv._order.selection import LARGEST_BLOCK_BYTES, Run, Selection, kernel_for

_MOST_CHANNELS = 4  # up to here, a size class is one length
_LONGEST_UNSHARED = 16  # a longer rank along the row alone is turned, so that its windows share their sorting
_SEGMENTS_AT_ONCE = 32
_LONGEST_PADDED = 1 << 16
# With no plan, the lanes run along the last axis. Only a tiny array bears a short one.
_SHORT_AXIS, _TINY_SIZE = 4, 256


class Filter(dict[tuple[Shape, Shape | None, bool], Run]):
    """A selection's routes, by the size class and the layout of the arrays."""

    def __init__(self, selection: Selection) -> None:
        self.selection, self.least = selection, (1,) * len(selection.before)
        self._most_unplanned = selection.most_unplanned()
        self._unplanned: Run | None = None

    def run(self, x: np.ndarray, out: np.ndarray, fill: np.ndarray | None, threads: int) -> None:
        """`out` has the shape and type of `x`, in the machine's byte order. It is apart, and not empty."""
        if x.size <= self._most_unplanned and (x.shape[-1] > _SHORT_AXIS or x.size <= _TINY_SIZE):
            run = self._unplanned = self._unplanned or self.selection.unplanned()
            return run(x, out, fill, threads)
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


def in_turn(runs: Sequence[Run]) -> Run:
    def run(x: np.ndarray, out: np.ndarray, fill: np.ndarray | None, threads: int) -> None:
        spare = np.empty_like(out)
        for left, each in enumerate(runs, 1 - len(runs)):
            target = spare if left % 2 else out
            each(x, target, fill, threads)
            x = target

    return runs[0] if len(runs) == 1 else run


def _within_reach(selection: Selection, shape: Shape) -> Selection:
    """A box cut down to twice each axis's length to either side, past which no boundary shows more."""
    sides = zip(selection.footprint.shape, selection.before, shape, strict=True)
    before, after = zip(*((min(b, 2 * n), min(k - 1 - b, 2 * n)) for k, b, n in sides), strict=True)
    return selection.with_box(tuple(b + 1 + a for b, a in zip(before, after, strict=True)), before)


def _lines(selection: Selection, shape: Shape) -> list[Selection]:
    """A box as one window for each axis, if the halo of all together would swamp a block or the array."""
    box, before = selection.footprint.shape, selection.before
    growth = math.prod((n + k - 1) / n for n, k in zip(shape, box, strict=True))
    if growth < 16 and math.prod(box) * selection.dtype.itemsize < LARGEST_BLOCK_BYTES / 16:
        return []
    axes = range(len(box))
    return [
        selection.with_box(
            tuple(box[a] if a == own else 1 for a in axes), tuple(before[a] * (a == own) for a in axes)
        )
        for own in axes
        if box[own] > 1
    ]


def _joined(selection: Selection, shape: Shape, axis: int) -> Run:
    """Makes one axis of this one and the next, which are dense and not filtered."""
    sizes, before = (
        (*each[:axis], *each[axis + 1 :]) for each in (selection.footprint.shape, selection.before)
    )
    joined = (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
    inner = _route(selection.reshaped(sizes, before), joined, tuple(range(len(joined))), True)

    def run(x: np.ndarray, out: np.ndarray, fill: np.ndarray | None, threads: int) -> None:
        shape = (*x.shape[:axis], -1, *x.shape[axis + 2 :])
        inner(x.reshape(shape), out.reshape(shape), fill, threads)

    return run


def _route(selection: Selection, shape: Shape, order: Shape, dense: bool) -> Run:
    """`order` lists the axes as they lie in the result, and `dense` is whether both arrays are in C order."""
    if selection.is_extreme and selection.footprint.flags is None:
        selection = _within_reach(selection, shape)
        if len(lines := _lines(selection, shape)) > 1:
            return in_turn([_route(line, shape, order, dense) for line in lines])
    sizes = selection.footprint.shape
    for axis in range(len(shape) - 1):
        if dense and sizes[axis] == sizes[axis + 1] == 1:
            return _joined(selection, shape, axis)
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
    run = kernel_for(
        selection.transposed(axes), tuple(shape[axis] for axis in axes), 1, dense and axes[-1] == order[-1]
    )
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
