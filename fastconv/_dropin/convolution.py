"""scipy.signal's modes: each is a range of the full convolution, whose operands may trade places."""

from __future__ import annotations

import functools
from collections.abc import Callable
from math import prod
from operator import add, ge, sub

import numpy as np

from fastconv._conv.rows import Problem, plan_direct
from fastconv._core.arrays import Shape, check_result_size, empty_result
from fastconv._core.extension import kernels
from fastconv._core.machine import Machine
from fastconv._core.size_classes import broad_class
from fastconv._core.window import Window
from fastconv._dropin import routes
from fastconv._dropin.correlation import LARGE_RESULT, Axis, Correlation


def output_ranges(
    shape1: Shape, shape2: Shape, mode: str, axes: Shape, late_centre: bool = False
) -> list[range]:
    """The part of the full result that a mode keeps. Operands broadcast along axes that are not listed."""
    if mode not in ("valid", "same", "full"):
        raise ValueError(f"acceptable mode flags are 'valid', 'same', or 'full', not {mode!r}")
    if (
        mode == "valid"
        and any(shape1[a] < shape2[a] for a in axes)
        and any(shape1[a] > shape2[a] for a in axes)
    ):
        raise ValueError(
            "For 'valid' mode, one must be at least as large as the other in every dimension, "
            f"but the shapes are {shape1} and {shape2}"
        )
    ranges = []
    for a, (n, k) in enumerate(zip(shape1, shape2, strict=True)):
        full = n + k - 1 if a in axes else max(n, k)
        if mode == "same":
            start = (full - n + late_centre) // 2
            ranges.append(range(start, start + n))
        elif mode == "valid" and a in axes:
            ranges.append(range(min(n, k) - 1, max(n, k)))
        elif full < 0:
            raise ValueError(f"arrays of shapes {shape1} and {shape2} have no full convolution")
        else:
            ranges.append(range(full))
    return ranges


@functools.lru_cache(maxsize=256)
def _line_kernel(lengths: Shape, dtype: np.dtype, machine: Machine) -> kernels.RowKernel:
    size, taps, outputs = lengths
    return plan_direct(Problem(machine, dtype, (Window(taps),), (size,), (outputs,))).build()


def sum_lines(
    in1: np.ndarray, in2: np.ndarray, mode: str, correlate: bool, machine: Machine, threads: int
) -> np.ndarray | None:
    """Two float signals of like length, by direct sums. Both lengths may be new on every call, and a plan for
    their classes is quicker to find than a Convolution is to make. None if the shorter is not finite."""
    [kept] = output_ranges(in1.shape, in2.shape, mode, (0,))
    in2 = in2[::-1] if correlate else in2
    x, taps = (in1, in2) if len(in1) >= len(in2) else (in2, in1)
    out = np.empty(len(kept), in1.dtype.char)
    kernel = _line_kernel(broad_class((len(x), len(taps), len(kept)), (1, 1, 1)), out.dtype, machine)
    return out if kernel.correlate(x, taps[::-1], out, threads, before=len(taps) - 1 - kept.start) else None


def _signs(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "c":
        return _signs(array.real) + 1j * _signs(array.imag)
    return (array > 0).astype(np.float32) - (array < 0)


class Convolution:
    """A planned call. To correlate, the second operand is reversed and conjugated.

    If the first shape is nowhere smaller than the second, it may stand for its size class.
    """

    def __init__(
        self,
        shape1: Shape,
        shape2: Shape,
        job: Correlation,
        ranges: list[range],
        paired: Shape = (),
        correlate: bool = False,
        swap: bool | None = None,
    ) -> None:
        """`job` describes the call as given, but for its axes."""
        shape, self.dtype = tuple(map(len, ranges)), job.sum_type
        check_result_size(shape, self.dtype)
        self._growth = tuple(map(sub, shape, shape1))
        large = prod(shape) >= LARGE_RESULT and self.dtype.kind != "O"
        self._empty: Callable[[Shape, np.dtype], np.ndarray] = empty_result if large else np.empty
        self._arguments = job, ranges, paired, correlate
        self._conjugates = correlate and job.weight_type.kind == "c"
        zero_padded = job.boundary == "constant" and not job.filled and 0 not in (*shape1, *shape2)

        def taps(size: Shape, kernel: Shape) -> int:
            lengths = enumerate(zip(size, kernel, ranges, strict=True))
            return prod(min(k, n + len(kept) - 1) for a, (n, k, kept) in lengths if n > 1 and a not in paired)

        if swap is None:
            swap = (
                zero_padded
                and not all(map(ge, shape1, shape2))
                and (taps(shape2, shape1), prod(shape1)) < (taps(shape1, shape2), prod(shape2))
            )
        self.swaps = swap
        size, kernel = (shape2, shape1) if swap else (shape1, shape2)
        axes, x_index, weight_index = [], [], []
        for a, (n, k, kept) in enumerate(zip(size, kernel, ranges, strict=True)):
            # Indices are listed as the correlation reads them.
            xs, ws = (
                range(n)[:: -1 if correlate and swap else 1],
                range(k)[:: 1 if correlate and not swap else -1],
            )
            if a in paired or (zero_padded and n == 1 < k):
                ws = ws[::-1][kept.start : kept.stop]
                axes.append(Axis(Window(len(ws)), n, len(ws), paired=len(ws) > 1))
            elif zero_padded:
                ws = ws[max(0, k - kept.stop) : n + k - 1 - kept.start]  # the rest meet only padding
                xs = xs[: kept.stop][(skipped := max(0, kept.start - k + 1)) :]
                axes.append(
                    Axis(
                        Window(len(ws), before=min(k, kept.stop) - 1 - kept.start + skipped),
                        len(xs),
                        len(kept),
                    )
                )
            else:
                axes.append(Axis(Window(k, before=k - 1 - kept.start), n, len(kept)))
            x_index.append(xs)
            weight_index.append(ws)
        self._x_index, self._weight_index = _index(x_index, size), _index(weight_index, kernel)
        if swap:
            job = job._replace(x_type=job.weight_type, weight_type=job.x_type)
        self.route = routes.plan(job._replace(axes=tuple(axes)))
        self._run = self.route.run
        # SciPy's direct sums multiply the weights by the padding too, except in one dimension.
        self._skips_padding = zero_padded and (swap or job.method != "direct" or len(axes) == 1)

    def result_shape(self, shape1: Shape) -> Shape:
        return tuple(map(add, shape1, self._growth))

    def run(
        self, in1: np.ndarray, in2: np.ndarray, shape: Shape, threads: int, fill: np.ndarray | None = None
    ) -> np.ndarray:
        x, weight = in1, in2.conj() if self._conjugates else in2
        if self.swaps:
            x, weight = weight, x
        if self._x_index:
            x = x[self._x_index]
        if self._weight_index:
            weight = weight[self._weight_index]
        empty, run = self._empty, self._run
        out = empty(shape, self.dtype)
        if run(x, weight, out, threads, fill) or not self._skips_padding:
            return out
        return self._with_weights_not_finite(in1, in2, shape, threads)

    def _with_weights_not_finite(
        self, in1: np.ndarray, in2: np.ndarray, shape: Shape, threads: int
    ) -> np.ndarray:
        """Keep NaNs and infinities in the kernel local too, by giving them a turn as the image.

        Any term with such a factor depends only on the sign of the other.
        """
        job, ranges, paired, correlate = self._arguments
        ranges = [kept[:length] for kept, length in zip(ranges, shape, strict=True)]
        x, weight = (in2, in1) if self.swaps else (in1, in2)
        finite = np.isfinite(weight)
        ordinary = x, np.where(finite, weight, _signs(weight).astype(weight.dtype))
        others = _signs(x), np.where(finite, 0, weight)
        if self.swaps:
            ordinary, others = ordinary[::-1], others[::-1]
        job = job._replace(x_type=others[0].dtype, weight_type=others[1].dtype, method="fastest")
        exchanged = Convolution(in1.shape, in2.shape, job, ranges, paired, correlate, swap=not self.swaps)
        with np.errstate(invalid="ignore"):
            return self.run(*ordinary, shape, threads) + exchanged.run(*others, shape, threads)


def _index(ranges: list[range], shape: Shape) -> tuple[slice, ...]:
    """The slices that pick these indices, or none if they are the whole array."""
    if ranges == list(map(range, shape)):
        return ()
    return tuple(slice(r.start, r.stop if r.stop >= 0 else None, r.step) for r in ranges)
