"""Plans for the kernel that reduces windows."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastconv._core.arrays import Shape, empty_result
from fastconv._core.dtypes import kernel_type
from fastconv._core.extension import kernels
from fastconv._core.machine import Machine
from fastconv._core.window import Window
from fastconv.pooling._method import choose_method
from fastconv.runtime import thread_count

MAX_AXES = 9  # the kernel takes 12, and arranging them may add 3
_default_threads = kernels.get_num_threads  # bound once, because each look-up shows in a tiny call


class Operation(NamedTuple):
    reduction: str
    result: np.dtype
    divisor: float | None = 1.0  # None divides by the values counted in each window
    counts_padding: bool = False
    skip_nan: bool = False
    fill: bytes | None = None  # an input element that positions past the array's end hold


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


@functools.lru_cache(256)
def _stored_as(shape: Shape, *order: int) -> tuple[Shape, Shape]:
    """The shape with its axes in this order, and the transposition that undoes that."""
    return tuple([shape[axis] for axis in order]), tuple(map(order.index, range(len(order))))


class Reducer:
    """One operation on arrays of one type and rank, with any shape and strides."""

    def __init__(
        self, windows: Sequence[Window], dtype: np.dtype, operation: Operation, machine: Machine
    ) -> None:
        self.dtype, Divisor = operation.result, kernels.Divisor
        accumulator = _accumulator(dtype, operation, math.prod([window.kernel for window in windows]))
        counted = Divisor.values_not_nan if operation.skip_nan else Divisor.counted_positions
        in_lanes = dtype.isnative and not operation.skip_nan
        self._run = kernels.ReduceKernel(
            isa=machine.isa,
            windows=windows,
            counts_padding=operation.counts_padding,
            accumulator_size=accumulator.itemsize,
            cached_bytes=machine.l2_bytes // 2,
            choose_method=functools.partial(
                choose_method,
                machine=machine,
                input_size=dtype.itemsize,
                accumulator_size=accumulator.itemsize,
                plain=in_lanes
                and dtype == accumulator
                and dtype.kind == "f"
                and operation.reduction != "min",
                narrow=in_lanes and dtype.itemsize <= 2 and operation.reduction != "sum",
                filled=operation.fill is not None,
                byte_means=in_lanes and dtype == np.uint8 and operation.result.kind == "f",
            ),
            reduction=kernels.Reduction[operation.reduction],
            input_type=kernel_type(dtype),
            accumulator_type=kernel_type(accumulator),
            output_type=kernel_type(operation.result),
            swapped=not dtype.isnative,
            skip_nan=operation.skip_nan,
            divisor_kind=counted if operation.divisor is None else Divisor.constant,
            divisor=operation.divisor or 1.0,
            filled=operation.fill is not None,
            fill=list((operation.fill or b"").ljust(8, b"\0")),
        ).run

    def run(self, x: np.ndarray, shape: Shape, out: np.ndarray | None, workers: int | None) -> np.ndarray:
        """Without `out`, the result gets the input's memory order."""
        threads = _default_threads() if workers is None else thread_count(workers)
        if out is None and x.flags.c_contiguous:
            out = empty_result(shape, self.dtype)
        elif out is None:
            stored, back = _stored_as(shape, *kernels.memory_order(x))
            out = empty_result(stored, self.dtype).transpose(back)
        self._run(x, out, threads)
        return out
