"""Plans for the kernel that reduces windows."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastconv._arrays import empty_result
from fastconv._extension import kernels
from fastconv.pooling._axes import Axis, arrange, memory_order
from fastconv.pooling._tiling import MAX_CHAIN, DirectPass, Tiling, direct_pass, tile
from fastconv.pooling._windows import Shape, Window
from fastconv.runtime import INSTRUCTION_SETS, thread_count

# In the order of the extension's DType and PoolReduction.
_TYPES = ("b1", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8")
_REDUCTIONS = ("sum", "max", "min")
_CONSTANT, _COUNTED_POSITIONS, _VALUES_NOT_NAN = range(3)

MAX_AXES = 9  # the kernel takes 12, and arranging them may add 3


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
            out = empty_result(self.stored_shape, self.dtype)
            if self.axes is not None:
                out = out.transpose(self.axes)
        if self.packed is not None:
            kernels.reduce_windows(self.packed, x, out, threads)
        return out


def _accumulator(dtype: np.dtype, operation: Operation, area: int) -> np.dtype:
    """Integer sums are exact: 32 bits if they must fit, and otherwise 64."""
    if operation.reduction != "sum":
        return np.dtype(f"{'f' if dtype.kind == 'f' else 'i'}{max(dtype.itemsize, 4)}")
    if dtype.kind != "f" and area << 8 * dtype.itemsize <= 2**31:
        return np.dtype("i4")
    may_wrap = dtype.itemsize >= 4 and area << 8 * dtype.itemsize > 2**63
    if operation.result.kind == "f" and (dtype.kind == "f" or may_wrap):
        return operation.result
    return np.dtype("i8")


def _choose_tiling(
    axes: list[Axis], dtype: np.dtype, accumulator: np.dtype, operation: Operation, vector_bytes: int
) -> Tiling:
    dense = dtype.isnative and axes[-1].input_step == dtype.itemsize and not operation.skip_nan
    plain = dense and dtype == accumulator and dtype.kind == "f" and operation.reduction != "min"
    narrow = dense and dtype.itemsize <= 2 and operation.reduction != "sum" and not axes[-2].window.pools
    direct = DirectPass.NONE, 0
    # Rows a multiple of 4096 bytes apart share one set of L1, so many of them are best read a few at a time.
    crowded = axes[-3].input_step % 4096 == 0 and axes[-3].window.kernel > MAX_CHAIN
    if (plain or narrow) and operation.fill is None and not crowded:
        shuffles = {64: 1, 32: 3}.get(vector_bytes, 0) if plain else 0
        direct = direct_pass([axis.window for axis in axes], vector_bytes // dtype.itemsize, shuffles)
    return tile(axes, accumulator.itemsize, direct, plain)


def pack_axis(window: Window, input_step: int, output_step: int, outputs_in_tile: int) -> bytes:
    return struct.pack("11q", *window, input_step, output_step, outputs_in_tile)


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
    order = memory_order(tuple(window.size for window in windows), strides)
    axes = None if order == sorted(order) else tuple(order.index(axis) for axis in range(len(order)))
    plan = Plan(shape, operation.result, tuple(shape[axis] for axis in order), axes, None)
    if 0 in shape:
        return plan
    output_size = operation.result.itemsize
    if out_strides is None:
        out_strides = tuple(
            math.prod(plan.stored_shape[order.index(axis) + 1 :]) * output_size for axis in range(len(order))
        )
    area = math.prod(w.kernel if operation.fill else min(w.kernel, w.size) for w in windows)
    accumulator = _accumulator(dtype, operation, area)
    given = [Axis(windows[axis], strides[axis], out_strides[axis]) for axis in order]
    arranged = arrange(given, dtype.itemsize, accumulator.itemsize, output_size)
    tiling = _choose_tiling(arranged, dtype, accumulator, operation, INSTRUCTION_SETS[isa].vector_bytes)
    counted = _VALUES_NOT_NAN if operation.skip_nan else _COUNTED_POSITIONS
    header = struct.pack(
        "7q2dq8s8q",
        _REDUCTIONS.index(operation.reduction),
        operation.skip_nan,
        type_code(dtype),
        not dtype.isnative,
        type_code(accumulator),
        type_code(operation.result),
        counted if operation.divisor is None else _CONSTANT,
        operation.divisor or 1.0,
        1 / operation.divisor if operation.divisor and math.frexp(operation.divisor)[0] == 0.5 else 0.0,
        operation.fill is not None,
        operation.fill or b"",
        *tiling[:-1],
        len(arranged),
    )
    body = b"".join(
        pack_axis(axis.window, axis.input_step, axis.output_step, outputs)
        for axis, outputs in zip(arranged, tiling.tiles, strict=True)
    )
    return replace(plan, packed=as_plan(header + body.ljust(12 * 88, b"\0")))
