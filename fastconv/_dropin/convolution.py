"""scipy.signal's modes: each is a range of the full convolution, whose operands may trade places."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

import numpy as np

from fastconv._arrays import check_result_size, empty_result
from fastconv._dropin import routes
from fastconv._dropin.job import LARGE_RESULT, Job, Span

Shape = tuple[int, ...]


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


def _signs(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "c":
        return _signs(array.real) + 1j * _signs(array.imag)
    return (array > 0).astype(np.float32) - (array < 0)


class Convolution:
    """A planned call. To correlate, the second operand is reversed and conjugated."""

    def __init__(
        self,
        shape1: Shape,
        shape2: Shape,
        job: Job,
        ranges: list[range],
        paired: Shape = (),
        correlate: bool = False,
        swap: bool | None = None,
    ) -> None:
        """`job` describes the call as given, but for its spans."""
        self.shape, self.dtype = tuple(map(len, ranges)), job.sum_type
        check_result_size(self.shape, self.dtype)
        large = prod(self.shape) >= LARGE_RESULT and self.dtype.kind != "O"
        self._empty: Callable[[Shape, np.dtype], np.ndarray] = empty_result if large else np.empty
        self._arguments = shape1, shape2, job, ranges, paired, correlate
        self._conjugates = correlate and job.weight_type.kind == "c"
        zero_padded = job.boundary == "constant" and not job.filled and 0 not in (*shape1, *shape2)

        def taps(size: Shape, kernel: Shape) -> int:
            axes = enumerate(zip(size, kernel, ranges, strict=True))
            return prod(min(k, n + len(kept) - 1) for a, (n, k, kept) in axes if n > 1 and a not in paired)

        if swap is None:
            swap = zero_padded and (taps(shape2, shape1), prod(shape1)) < (taps(shape1, shape2), prod(shape2))
        self.swaps = swap
        size, kernel = (shape2, shape1) if swap else (shape1, shape2)
        spans, x_index, weight_index = [], [], []
        for a, (n, k, kept) in enumerate(zip(size, kernel, ranges, strict=True)):
            # Indices are listed as the correlation reads them.
            xs, ws = (
                range(n)[:: -1 if correlate and swap else 1],
                range(k)[:: 1 if correlate and not swap else -1],
            )
            if a in paired or (zero_padded and n == 1 < k):
                ws = ws[::-1][kept.start : kept.stop]
                spans.append(Span(n, len(ws), len(ws), paired=len(ws) > 1))
            elif zero_padded:
                ws = ws[max(0, k - kept.stop) : n + k - 1 - kept.start]  # the rest meet only padding
                xs = xs[: kept.stop][(skipped := max(0, kept.start - k + 1)) :]
                spans.append(Span(len(xs), len(ws), len(kept), min(k, kept.stop) - 1 - kept.start + skipped))
            else:
                spans.append(Span(n, k, len(kept), k - 1 - kept.start))
            x_index.append(xs)
            weight_index.append(ws)
        self._x_index, self._weight_index = _index(x_index, size), _index(weight_index, kernel)
        if swap:
            job = job._replace(x_type=job.weight_type, weight_type=job.x_type)
        self.route = routes.plan(job._replace(spans=tuple(spans)))
        self._run = self.route.run
        # SciPy's direct sums multiply the weights by the padding too, except in one dimension.
        self._skips_padding = zero_padded and (swap or job.method != "direct" or len(spans) == 1)

    def run(
        self, in1: np.ndarray, in2: np.ndarray, threads: int, fill: np.ndarray | None = None
    ) -> np.ndarray:
        x, weight = in1, in2.conj() if self._conjugates else in2
        if self.swaps:
            x, weight = weight, x
        if self._x_index:
            x = x[self._x_index]
        if self._weight_index:
            weight = weight[self._weight_index]
        empty, run = self._empty, self._run
        out = empty(self.shape, self.dtype)
        if run(x, weight, out, threads, fill) or not self._skips_padding:
            return out
        return self._with_wild_weights(in1, in2, threads)

    def _with_wild_weights(self, in1: np.ndarray, in2: np.ndarray, threads: int) -> np.ndarray:
        """Keep NaNs and infinities in the kernel local too, by giving them a turn as the image.

        Any term with such a factor depends only on the sign of the other.
        """
        shape1, shape2, job, *rest = self._arguments
        x, weight = (in2, in1) if self.swaps else (in1, in2)
        finite = np.isfinite(weight)
        tame = x, np.where(finite, weight, _signs(weight).astype(weight.dtype))
        wild = _signs(x), np.where(finite, 0, weight)
        if self.swaps:
            tame, wild = tame[::-1], wild[::-1]
        job = job._replace(x_type=wild[0].dtype, weight_type=wild[1].dtype, method="fastest")
        exchanged = Convolution(shape1, shape2, job, *rest, swap=not self.swaps)  # type: ignore[arg-type, misc]
        with np.errstate(invalid="ignore"):
            return self.run(*tame, threads) + exchanged.run(*wild, threads)


def _index(ranges: list[range], shape: Shape) -> tuple[slice, ...]:
    """The slices that pick these indices, or none if they are the whole array."""
    if all(picked == range(n) for picked, n in zip(ranges, shape, strict=True)):
        return ()
    return tuple(slice(r.start, r.stop if r.stop >= 0 else None, r.step) for r in ranges)
