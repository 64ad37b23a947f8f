"""Plans for the kernel that reduces windows. No plan depends on the number of threads."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastconv._extension import kernels
from fastconv.pooling._windows import Shape, Window
from fastconv.runtime import INSTRUCTION_SETS, thread_count

# In the order of the extension's DType and PoolReduction.
_TYPES = ("b1", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8")
_REDUCTIONS = ("sum", "max", "min")
_CONSTANT, _COUNTED_POSITIONS, _VALUES_NOT_NAN = range(3)
_NOT_DIRECT, _ACROSS = range(2)

MAX_AXES = 9  # the kernel takes 12, and arranging them may add 3
TILE_BYTES = 8192  # of accumulators: with the lines that feed them and the results, they stay in L1
TASK_BYTES = 1 << 18  # of input: a few microseconds, which is worth another thread's attention
UNSTORED_TILE_BYTES = 1 << 16  # of a tile whose first pass stores nothing
PIECE_BYTES = 512
AHEAD_BYTES = 8192  # in flight from memory
CACHED_BYTES = 1 << 19  # what L2 can be trusted to hold
MAX_CHAIN = 32  # of additions, for sums not to drift


def type_code(dtype: np.dtype) -> int:
    return _TYPES.index(dtype.str[1:])


def is_compiled(dtype: np.dtype) -> bool:
    return dtype.str[1:] in _TYPES


class Operation(NamedTuple):
    reduction: str
    result: np.dtype
    divisor: float | None = 1.0  # None divides by the values counted in each window
    skip_nan: bool = False
    fill: bytes | None = None  # an input element that positions past the array's end hold


@dataclass(frozen=True, slots=True)
class Plan:
    shape: Shape
    dtype: np.dtype
    stored_shape: Shape  # the result's axes in memory order
    axes: Shape | None  # what transposes that to `shape`
    packed: np.ndarray | None  # None if the result is empty

    def run(self, x: np.ndarray, out: np.ndarray | None, workers: int | None) -> np.ndarray:
        """`x` and `out` must have the shapes, strides and types that the plan was made for."""
        threads = thread_count(workers)
        if out is None:
            out = np.empty(self.stored_shape, self.dtype)
            if self.axes is not None:
                out = out.transpose(self.axes)
        if self.packed is not None:
            kernels.reduce_windows(self.packed, x, out, threads)
        return out


@dataclass(frozen=True)
class _Axis:
    window: Window
    input_step: int
    output_step: int


_UNIT = _Axis(Window(1, 1), 0, 0)


def _memory_order(shape: Shape, strides: Shape) -> list[int]:
    """Outermost first. A broadcast axis is outermost, and one of length 1 stays beside its neighbour."""
    keys = [math.inf] * len(shape)
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        keys[axis] = abs(stride) or math.inf if size > 1 else keys[axis - 1]
    return sorted(range(len(shape)), key=lambda axis: -keys[axis])


def _simplified(window: Window) -> Window:
    if window.kernel == 1:
        window = window._replace(dilation=1)
    if window.outputs == 1:
        window = window._replace(stride=window.span)
    return window


def _merged(outer: _Axis, inner: _Axis, innermost: bool) -> _Axis | None:
    """The two as one axis, if that describes the same windows. Longer axes mean fewer, fuller vectors."""
    a, b = outer.window, inner.window
    abutting = b.before == 0 and b.span <= b.stride and b.size == b.outputs * b.stride
    if not abutting or outer.input_step != b.size * inner.input_step:
        return None
    if innermost and b.outputs == b.dilation == a.dilation == 1 and b.kernel == b.size and a.pools:
        n = b.size
        counted = a.counted_first * n, min(a.counted_last * n, 2**62)
        window = Window(a.size * n, a.outputs, a.kernel * n, a.stride * n, 1, a.before * n, *counted)
        return _Axis(window, inner.input_step, outer.output_step)
    step = outer.output_step if b.outputs == 1 else inner.output_step
    if not a.pools and outer.output_step == b.outputs * step:
        window = Window(a.size * b.size, a.size * b.outputs, b.kernel, b.stride, b.dilation)
        return _Axis(window, inner.input_step, step)
    return None


def _merge(axes: list[_Axis]) -> list[_Axis]:
    merged: list[_Axis] = []
    for axis in reversed(axes):
        wide_pixels = len(merged) == 2 and not merged[1].window.pools and merged[1].window.size >= 16
        both = _merged(axis, merged[0], len(merged) == 1 or wide_pixels) if merged else None
        merged[: both is not None] = [both or axis]
    return merged


def _keeps_channels(axes: list[_Axis], accumulator_size: int) -> bool:
    """Whether the last axis should ride inside the one before it, or be the kernel's lines by itself."""
    if len(axes) < 2 or axes[-1].window.pools:
        return False
    columns, channels = axes[-2].window, axes[-1].window.size
    if axes[-2].input_step != channels * axes[-1].input_step:
        return False
    pixel = channels * accumulator_size
    if pixel < 64:
        return True
    return columns.kernel > 3 * columns.stride and pixel <= 4 * TILE_BYTES


def _arrange(axes: list[_Axis], accumulator_size: int) -> list[_Axis]:
    """Give the axes the kernel's roles: any number of outer ones, then planes, rows, columns and channels."""
    channels = axes.pop() if _keeps_channels(axes, accumulator_size) else _UNIT
    last = axes[-1].window if axes else _UNIT.window
    # Columns take scratch for their padding and gaps, and rows do not.
    if not axes or last.span > 4 * last.size + 64 or last.stride > 8 * last.span + 256:
        axes += [channels]
        channels = _UNIT
    columns = axes.pop()
    rows = axes.pop() if axes else _UNIT
    planes = axes.pop() if axes else _UNIT
    return [*axes, planes, rows, columns, channels]


def _split_evenly(total: int, most: int) -> int:
    return -(-total // -(-total // max(most, 1)))


class _Tiling(NamedTuple):
    tiles: list[int]
    shared_rows: int
    piece: int
    tiles_per_task: int


def _direct_pass(
    windows: list[Window], dtype: np.dtype, operation: Operation, vector_bytes: int
) -> tuple[int, int]:
    """The kernel's DirectPass for lines that are dense and native, and the windows in each of its steps."""
    *others, columns, channels = windows
    taps = math.prod(window.kernel for window in others)
    plain = not operation.skip_nan and operation.fill is None and dtype == operation.result
    if not plain or taps > 2 * MAX_CHAIN or _shared_rows(others[-1]) > 1:
        return _NOT_DIRECT, 0
    floats = dtype.kind == "f" and operation.reduction != "min"
    if not columns.pools:
        return _ACROSS if floats or dtype.itemsize <= 2 else _NOT_DIRECT, 0
    if not floats or vector_bytes <= 16:
        return _NOT_DIRECT, 0
    pixels = vector_bytes // dtype.itemsize // channels.size
    # Costs are vector operations for each window. The two passes pay for storing and loading their scratch.
    vectors_read = -(-columns.size * channels.size * dtype.itemsize // vector_bytes)
    best = 3 * (taps + columns.kernel + 8) * vectors_read / columns.outputs, _NOT_DIRECT, 0
    for vectors in (1, 2):
        room = vectors * vector_bytes // dtype.itemsize // channels.size - columns.span
        count = min(room // columns.stride + 1, pixels, columns.outputs)
        if count > 0:
            permutation = 1 if vectors == 1 or vector_bytes == 64 else 3
            step = 2 * vectors * (taps + 1) + (permutation + 2) * columns.kernel + 4
            best = min(
                best, (step * -(-columns.outputs // count) / columns.outputs, _ACROSS + vectors, count)
            )
    return best[1:]


def _shared_rows(rows: Window) -> int:
    shares = rows.dilation == 1 and rows.kernel > 6 * rows.stride and rows.outputs > 2
    return min(rows.kernel // rows.stride, rows.outputs, MAX_CHAIN) if shares else 1


def _tile(windows: list[Window], accumulator_size: int, direct: bool, in_place: bool) -> _Tiling:
    *outer, planes, rows, columns, channels = windows
    pixel = channels.size * accumulator_size
    shared_rows = _shared_rows(rows)
    lines_read = math.prod(min(w.kernel, w.size) for w in (*outer, planes, rows)) // shared_rows + 1
    # A tile of very tall windows is narrower, to be done before Ctrl-C would seem slow.
    budget = max(min(TILE_BYTES, (1 << 28) // lines_read), 256)
    if shared_rows > 1:
        budget = max(2 * budget, 1024 * shared_rows)
    if direct or in_place:
        budget = UNSTORED_TILE_BYTES

    few = columns.kernel <= 4 * columns.stride or columns.outputs <= 4
    stacked = few and columns.dilation == 1 and columns.kernel >= 64
    piece = max(PIECE_BYTES // pixel, 1) if stacked and columns.kernel * pixel > budget * 4 else 0
    if piece:
        width, pitch, lines_read = 1, 2 * piece, lines_read * -(-columns.kernel // (2 * piece))
    else:
        room = budget // shared_rows // pixel
        if columns.span > columns.stride:
            room = max(room, 3 * columns.span)  # or the overlap between tiles would be most of the work
        width = _split_evenly(columns.outputs, (room - columns.span) // columns.stride + 1)
        pitch = -(-((width - 1) * columns.stride + columns.span) // columns.stride) * columns.stride
    lines = max(budget // (pitch * pixel), shared_rows)
    height = rows.outputs if lines >= rows.outputs else lines // shared_rows * shared_rows
    depth = _split_evenly(planes.outputs, lines // rows.outputs)
    work = depth * height * pitch * pixel * lines_read
    tiles = [1] * len(outer) + [depth, height, width, channels.size]
    return _Tiling(tiles, shared_rows, piece, max(TASK_BYTES // work, 1))


def _read_ahead(axes: list[_Axis], tiling: _Tiling) -> tuple[int, int]:
    """The kernel's ReadAhead."""
    *others, rows, columns, channels = axes
    if math.prod(axis.window.size for axis in axes) * channels.input_step < CACHED_BYTES:
        return 0, 1
    window, step = rows.window, rows.input_step
    long_rows = step > 1024 and step == columns.window.size * columns.input_step
    if (
        long_rows
        and window.span == window.kernel >= window.stride > 1
        and window.kernel * step <= CACHED_BYTES
    ):
        if not tiling.piece and tiling.shared_rows == 1:
            return max(window.kernel * step, AHEAD_BYTES), window.stride
    streams = math.prod(
        min(a.window.kernel, a.window.stride) for a in (*others, rows) if abs(a.input_step) > 1024
    )
    return max(AHEAD_BYTES // streams, 1024), 1


def _accumulator(dtype: np.dtype, operation: Operation, area: int) -> np.dtype:
    """Integer sums are exact: 32 bits if they must fit, and otherwise 64."""
    if operation.reduction != "sum":
        return np.dtype(f"{'f' if dtype.kind == 'f' else 'i'}{max(dtype.itemsize, 4)}")
    if dtype.kind != "f" and area << 8 * dtype.itemsize <= 2**31:
        return np.dtype("i4")
    if operation.result.kind == "f" and (dtype.kind == "f" or area << 8 * dtype.itemsize > 2**63):
        return operation.result
    return np.dtype("i8")


def pack_axis(window: Window, input_step: int, output_step: int, tile: int) -> bytes:
    return struct.pack("11q", *window, input_step, output_step, tile)


def as_plan(packed: bytes) -> np.ndarray:
    return np.frombuffer(packed, np.int64).copy()  # a copy is aligned


def plan_reduction(
    windows: Sequence[Window],
    strides: Shape,
    dtype: np.dtype,
    operation: Operation,
    out_strides: Shape | None,
    isa: int,
) -> Plan:
    """`strides` are the input's. Without `out_strides`, the result gets the input's memory order."""
    shape = tuple(window.outputs for window in windows)
    order = _memory_order(tuple(window.size for window in windows), strides)
    axes = None if order == sorted(order) else tuple(order.index(axis) for axis in range(len(order)))
    plan = Plan(shape, operation.result, tuple(shape[axis] for axis in order), axes, None)
    if 0 in shape:
        return plan
    output_size = operation.result.itemsize
    if out_strides is None:
        out_strides = tuple(
            math.prod(plan.stored_shape[order.index(axis) + 1 :]) * output_size for axis in range(len(order))
        )
    accumulator = _accumulator(dtype, operation, math.prod(window.kernel for window in windows))
    given = [_Axis(_simplified(windows[axis]), strides[axis], out_strides[axis]) for axis in order]
    kept = [axis for axis in given if axis.window.size > 1 or axis.window.pools]
    *rest, columns, channels = _arrange(_merge(kept), accumulator.itemsize)
    # The kernel takes its step along a line from the channels, and looks for dense output by these steps.
    if channels.window.size == 1:
        channels = _Axis(
            channels.window, columns.input_step or dtype.itemsize * (columns is _UNIT), output_size
        )
    if columns.window.outputs == 1:
        columns = replace(columns, output_step=channels.window.size * output_size)
    arranged = [*rest, columns, channels]
    windows = [axis.window for axis in arranged]
    dense = dtype.isnative and channels.input_step == dtype.itemsize
    direct = (
        _direct_pass(windows, dtype, operation, INSTRUCTION_SETS[isa].vector_bytes)
        if dense
        else (_NOT_DIRECT, 0)
    )
    one_line = all(window.size == 1 for window in windows[:-2]) and columns.window.kernel > 4
    in_place = (
        dense
        and one_line
        and dtype == accumulator
        and operation.reduction != "min"
        and not operation.skip_nan
    )
    tiling = _tile(windows, accumulator.itemsize, direct[0] != _NOT_DIRECT, in_place)
    counted = _VALUES_NOT_NAN if operation.skip_nan else _COUNTED_POSITIONS
    header = struct.pack(
        "7qdq8s8q",
        _REDUCTIONS.index(operation.reduction),
        operation.skip_nan,
        type_code(dtype),
        not dtype.isnative,
        type_code(accumulator),
        type_code(operation.result),
        counted if operation.divisor is None else _CONSTANT,
        operation.divisor or 1.0,
        operation.fill is not None,
        operation.fill or b"",
        tiling.shared_rows,
        tiling.piece,
        *direct,
        *_read_ahead(arranged, tiling),
        tiling.tiles_per_task,
        len(arranged),
    )
    body = b"".join(
        pack_axis(axis.window, axis.input_step, axis.output_step, tile)
        for axis, tile in zip(arranged, tiling.tiles, strict=True)
    )
    return replace(plan, packed=as_plan(header + body.ljust(12 * 88, b"\0")))
