"""Chooses the reducing kernel's method and tile. Nothing here depends on the number of threads."""

from __future__ import annotations

import math
from typing import NamedTuple

from fastconv._core.extension import kernels
from fastconv._core.machine import Machine
from fastconv._core.window import Window, ceil_div, even_part

DirectPass = kernels.DirectPass

_PIECE_BYTES = 512
_TASK_BYTES = 1 << 18  # of input: a few microseconds, which is worth another thread's attention
_AHEAD_BYTES = 1 << 13  # in flight from memory
_MAX_CHAIN = 32  # of additions, for sums not to drift


class _Arranged(NamedTuple):
    """One of the kernel's axes. Unless the array is large, its lengths are a size class and its step is 0."""

    window: Window
    size: int
    outputs: int
    pools: bool
    step: int  # in bytes


def _shared_rows(rows: _Arranged) -> int:
    kernel, stride, dilation, *_ = rows.window
    shares = dilation == 1 and kernel > 6 * stride and rows.outputs > 2
    return min(kernel // stride, rows.outputs, _MAX_CHAIN) if shares else 1


def _direct_pass(axes: list[_Arranged], lanes: int, shuffles: int) -> tuple[kernels.DirectPass, int]:
    """The quickest single pass, if one beats two, and the windows in each of its steps.

    `shuffles` is the cost of a permutation of two vectors, or 0 if not even one can be permuted quickly.
    """
    *_, rows, columns, channels = axes
    down, across, taps = rows.window, columns.window, math.prod([axis.window.kernel for axis in axes[:-2]])
    if taps > 2 * _MAX_CHAIN or _shared_rows(rows) > 1:
        return DirectPass.none, 0
    slides = shuffles > 0 and down.span == down.kernel in (3, 5) and down.stride == 1 and rows.outputs > 2
    if not columns.pools:
        return DirectPass.sliding if slides else DirectPass.across, 0
    # Costs are vector operations for a line. Two passes also pay for storing and loading their scratch.
    best = 3 * (taps + across.kernel + 8) * ceil_div(columns.size * channels.size, lanes), DirectPass.none, 0
    for vectors, method in ((1, DirectPass.one_vector), (2, DirectPass.two_vectors)) if shuffles else ():
        count = min(across.outputs(vectors * lanes // channels.size), lanes // channels.size, columns.outputs)
        if count > 0:
            step = 3 * vectors * (taps + 1) + ((shuffles if vectors == 2 else 1) + 2) * across.kernel + 4
            if vectors == 1 and slides and across.kernel == down.kernel:
                step, method = step - 3 * (taps - taps // down.kernel), DirectPass.sliding
            # Windows of unusual sizes have loops, which only long steps along long rows repay.
            usual = taps == 1 or taps == across.kernel <= 5 or method == DirectPass.sliding
            if usual or (vectors == 2 and columns.size * channels.size > lanes):
                best = min(best, (step * ceil_div(columns.outputs, count), method, count))
    return best[1:]


def _read_ahead(axes: list[_Arranged], in_order: bool, cached_bytes: int) -> tuple[int, int]:
    *_, rows, columns, channels = axes
    if not columns.step or math.prod([axis.size for axis in axes]) * channels.step < cached_bytes:
        return 0, 1
    down, step = rows.window, rows.step
    long_rows = in_order and step > 1024 and step == columns.size * columns.step
    if long_rows and 1 < down.stride <= down.kernel == down.span <= min(cached_bytes // step, _MAX_CHAIN):
        return max(down.kernel * step, _AHEAD_BYTES), down.stride
    distant = [axis.window for axis in axes[:-2] if abs(axis.step) > 1024]
    return max(_AHEAD_BYTES // math.prod([min(w.kernel, w.stride) for w in distant]), 512), 1


def choose_method(
    given: list[dict[str, int]],
    *,
    machine: Machine,
    input_size: int,
    accumulator_size: int,
    plain: bool,
    narrow: bool,
    filled: bool,
    byte_means: bool = False,
) -> dict[str, int]:
    """The fields of the kernel's ReduceMethod.

    Values that are `plain` are their own accumulators, and `narrow` ones could be if no lane moved.
    `byte_means` are floats, made from unsigned bytes.
    """
    axes = [
        _Arranged(
            Window(a["kernel"], a["stride"], a["dilation"]),
            a["size"],
            a["outputs"],
            bool(a["pools"]),
            a["input_step"],
        )
        for a in given
    ]
    *_, planes, rows, columns, channels = axes
    down, across, dense = rows.window, columns.window, channels.step == input_size
    # Rows a multiple of 4096 bytes apart share one set of L1, so many of them are best read a few at a time.
    crowded = rows.step and rows.step % 4096 == 0 and down.kernel > _MAX_CHAIN
    direct, windows_per_step = DirectPass.none, 0
    if dense and (plain or (narrow and not columns.pools)) and not filled and not crowded:
        shuffles = {64: 1, 32: 3}.get(machine.vector_bytes, 0) if plain else 0
        direct, windows_per_step = _direct_pass(axes, machine.vector_bytes // input_size, shuffles)
    pairs = channels.size == 1 and across.span == across.kernel == across.stride == 2 and columns.size > 48
    few_lines = math.prod([axis.window.kernel for axis in axes[:-2]]) <= 4
    if byte_means and dense and pairs and few_lines and not filled:
        direct = DirectPass.byte_pairs

    # A tile's accumulators stay in L1, with the lines that feed them and the results.
    tile_bytes = 1 << (machine.l1_bytes // 4).bit_length() - 1
    pixel, shared_rows, sliding = (
        channels.size * accumulator_size,
        _shared_rows(rows),
        direct == DirectPass.sliding,
    )
    lines_read = math.prod([min(axis.window.kernel, axis.size) for axis in axes[:-2]]) // shared_rows + 1
    least_rows = min(4 * down.kernel, rows.outputs) if sliding else shared_rows
    if sliding:  # its input and output are both walked in strips
        budget = max(2 * tile_bytes, 2048 * least_rows)
    elif direct or (dense and plain and across.kernel > 4 and all(axis.size == 1 for axis in axes[:-2])):
        budget = 8 * tile_bytes  # the first pass stores nothing
    elif shared_rows > 1:
        budget = max(2 * tile_bytes, 1024 * shared_rows)
    else:  # a tile of very tall windows is narrower, to be done before Ctrl-C would seem slow
        budget = max(min(tile_bytes, (1 << 28) // lines_read), 256)

    overlaps_little = across.kernel <= 4 * across.stride or columns.outputs <= 4
    if overlaps_little and across.span == across.kernel >= max(64, 4 * budget // pixel):
        piece = max(_PIECE_BYTES // pixel, 1)
        width, pitch, lines_read = 1, 2 * piece, lines_read * ceil_div(across.kernel, 2 * piece)
    else:
        piece, room = 0, budget // least_rows // pixel
        if across.span > across.stride:
            room = max(room, 3 * across.span)  # or the overlap between tiles would be most of the work
        width = even_part(columns.outputs, across.outputs(room))
        pitch = ceil_div(across.reach(width), across.stride) * across.stride
    # A tile of tall windows has fewer of them, so that there are still tiles to share among threads.
    fresh_lines = math.prod([min(axis.window.kernel, axis.window.stride) for axis in axes[:-2]])
    lines = max(min(budget, 2 * _TASK_BYTES // fresh_lines) // (pitch * pixel), least_rows)
    height = rows.outputs if lines >= rows.outputs else lines // shared_rows * shared_rows
    depth = even_part(planes.outputs, lines // rows.outputs)

    held_bytes = depth * height * pitch * pixel
    distance, rate = _read_ahead(axes, not piece and shared_rows == 1, machine.l2_bytes // 2)
    if distance and sliding:
        distance = held_bytes if width == columns.outputs else width * across.stride * pixel
    return {
        "shared_rows": shared_rows,
        "piece": piece,
        "direct": direct,
        "windows_per_step": windows_per_step,
        "ahead_distance": distance,
        "ahead_rate": rate,
        "tiles_per_task": max(_TASK_BYTES // (held_bytes * lines_read), 1),
        "tile_planes": depth,
        "tile_rows": height,
        "tile_columns": width,
    }
