"""Chooses the reducing kernel's method and tile. Nothing here depends on the number of threads."""

from __future__ import annotations

import math
from enum import IntEnum
from typing import NamedTuple

from fastconv.pooling._axes import Axis
from fastconv.pooling._windows import Window

TILE_BYTES = 1 << 13  # of accumulators: with the lines that feed them and the results, they stay in L1
UNSTORED_TILE_BYTES = 1 << 16  # of a tile whose first pass stores nothing
SLIDING_TILE_BYTES = 1 << 14  # its input and output are both walked in strips, and both stay in L1
PIECE_BYTES = 512
TASK_BYTES = 1 << 18  # of input: a few microseconds, which is worth another thread's attention
AHEAD_BYTES = 1 << 13  # in flight from memory
CACHED_BYTES = 1 << 19  # what L2 can be trusted to hold
MAX_CHAIN = 32  # of additions, for sums not to drift


class DirectPass(IntEnum):
    NONE = 0
    ACROSS = 1
    ONE_VECTOR = 2
    TWO_VECTORS = 3
    SLIDING = 4


class Tiling(NamedTuple):
    """The kernel's ReducePlan explains these."""

    shared_rows: int
    piece: int
    direct: DirectPass
    windows_per_step: int
    ahead_distance: int
    ahead_rate: int
    tiles_per_task: int
    tiles: list[int]


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _split_evenly(total: int, most: int) -> int:
    return _ceil(total, _ceil(total, max(most, 1)))


def _shared_rows(rows: Window) -> int:
    shares = rows.dilation == 1 and rows.kernel > 6 * rows.stride and rows.outputs > 2
    return min(rows.kernel // rows.stride, rows.outputs, MAX_CHAIN) if shares else 1


def direct_pass(windows: list[Window], lanes: int, shuffles: int) -> tuple[DirectPass, int]:
    """The quickest single pass, if one beats two, and the windows in each of its steps.

    `shuffles` is the cost of a permutation of two vectors, or 0 if not even one can be permuted quickly.
    """
    *others, rows, columns, channels = windows
    taps = math.prod(window.kernel for window in (*others, rows))
    if taps > 2 * MAX_CHAIN or _shared_rows(rows) > 1:
        return DirectPass.NONE, 0
    slides = shuffles > 0 and rows.span == rows.kernel in (3, 5) and rows.stride == 1 and rows.outputs > 2
    if not columns.pools:
        return DirectPass.SLIDING if slides else DirectPass.ACROSS, 0
    # Costs are vector operations for a line. Two passes also pay for storing and loading their scratch.
    best = 3 * (taps + columns.kernel + 8) * _ceil(columns.size * channels.size, lanes), DirectPass.NONE, 0
    for vectors, method in ((1, DirectPass.ONE_VECTOR), (2, DirectPass.TWO_VECTORS)) if shuffles else ():
        room = vectors * lanes // channels.size - columns.span
        count = min(room // columns.stride + 1, lanes // channels.size, columns.outputs)
        if count > 0:
            step = 3 * vectors * (taps + 1) + ((shuffles if vectors == 2 else 1) + 2) * columns.kernel + 4
            if vectors == 1 and slides and columns.kernel == rows.kernel:
                step, method = step - 3 * (taps - taps // rows.kernel), DirectPass.SLIDING
            best = min(best, (step * _ceil(columns.outputs, count), method, count))
    return best[1:]


def _read_ahead(axes: list[Axis], in_order: bool) -> tuple[int, int]:
    *others, rows, columns, channels = axes
    if math.prod(axis.window.size for axis in axes) * channels.input_step < CACHED_BYTES:
        return 0, 1
    window, step = rows.window, rows.input_step
    long_rows = in_order and step > 1024 and step == columns.window.size * columns.input_step
    if long_rows and 1 < window.stride <= window.kernel == window.span <= min(
        CACHED_BYTES // step, MAX_CHAIN
    ):
        return max(window.kernel * step, AHEAD_BYTES), window.stride
    distant = [axis.window for axis in (*others, rows) if abs(axis.input_step) > 1024]
    return max(AHEAD_BYTES // math.prod(min(w.kernel, w.stride) for w in distant), 512), 1


def tile(axes: list[Axis], accumulator_size: int, direct: tuple[DirectPass, int], in_place: bool) -> Tiling:
    """`in_place` says that lines need no converting, so that a lone one can be read where it lies."""
    *outer, planes, rows, columns, channels = (axis.window for axis in axes)
    pixel, shared_rows = channels.size * accumulator_size, _shared_rows(rows)
    lines_read = math.prod(min(w.kernel, w.size) for w in (*outer, planes, rows)) // shared_rows + 1
    least_rows = shared_rows
    if direct[0] == DirectPass.SLIDING:
        least_rows = min(4 * rows.kernel, rows.outputs)
        budget = max(SLIDING_TILE_BYTES, 2048 * least_rows)
    elif direct[0] or (in_place and columns.kernel > 4 and all(w.size == 1 for w in (*outer, planes, rows))):
        budget = UNSTORED_TILE_BYTES
    elif shared_rows > 1:
        budget = max(2 * TILE_BYTES, 1024 * shared_rows)
    else:
        # A tile of very tall windows is narrower, to be done before Ctrl-C would seem slow.
        budget = max(min(TILE_BYTES, (1 << 28) // lines_read), 256)

    overlaps_little = columns.kernel <= 4 * columns.stride or columns.outputs <= 4
    if overlaps_little and columns.span == columns.kernel >= max(64, 4 * budget // pixel):
        piece = max(PIECE_BYTES // pixel, 1)
        width, pitch, lines_read = 1, 2 * piece, lines_read * _ceil(columns.kernel, 2 * piece)
    else:
        piece, room = 0, budget // least_rows // pixel
        if columns.span > columns.stride:
            room = max(room, 3 * columns.span)  # or the overlap between tiles would be most of the work
        width = _split_evenly(columns.outputs, (room - columns.span) // columns.stride + 1)
        pitch = _ceil((width - 1) * columns.stride + columns.span, columns.stride) * columns.stride
    # A tile of tall windows has fewer of them, so that there are still tiles to share among threads.
    fresh_lines = math.prod(min(w.kernel, w.stride) for w in (*outer, planes, rows))
    lines = max(min(budget, 2 * TASK_BYTES // fresh_lines) // (pitch * pixel), least_rows)
    height = rows.outputs if lines >= rows.outputs else lines // shared_rows * shared_rows
    depth = _split_evenly(planes.outputs, lines // rows.outputs)

    tile_bytes = depth * height * pitch * pixel
    distance, rate = _read_ahead(axes, not piece and shared_rows == 1)
    if distance and direct[0] == DirectPass.SLIDING:
        distance = tile_bytes if width == columns.outputs else width * columns.stride * pixel
    tiles = [1] * len(outer) + [depth, height, width, channels.size]
    return Tiling(
        shared_rows, piece, *direct, distance, rate, max(TASK_BYTES // (tile_bytes * lines_read), 1), tiles
    )
