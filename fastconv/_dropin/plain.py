"""The correlation in plain NumPy: for types that the kernels lack, and for a handful of very long sums."""

from __future__ import annotations

from math import prod

import numpy as np

from fastconv._core.padding import gather, sources
from fastconv._core.window import Window
from fastconv._dropin.correlation import Correlation, Route

_CALL_CYCLES = 30_000  # of one pass through its loop
LEAST_PLAIN_CYCLES = 2 * _CALL_CYCLES
_DOT_TERMS = 1024  # BLAS spreads these over enough accumulators not to drift


def covered(window: Window, size: int, outputs: int, boundary: str) -> np.ndarray:
    return sources(-window.before, window.reach(outputs) - window.before, size, boundary)


def _stays_inside(window: Window, size: int, outputs: int) -> bool:
    return window.before == 0 and window.reach(outputs) <= size


def _extended(job: Correlation, x: np.ndarray, out: np.ndarray, fill: np.ndarray | None) -> np.ndarray:
    x = x.astype(job.sum_type, copy=False)
    for a, axis in enumerate(job.axes):
        lengths = axis.window, x.shape[a], out.shape[a]
        if not (axis.paired or _stays_inside(*lengths)):
            x = gather(x, a, covered(*lengths, job.boundary), fill)
    return x


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    whole = len(a) - len(a) % _DOT_TERMS
    pieces = a[:whole].reshape(-1, 1, _DOT_TERMS) @ b[:whole].reshape(-1, _DOT_TERMS, 1)
    return pieces.sum(dtype=a.dtype) + a[whole:] @ b[whole:]


def plan_plain(job: Correlation) -> Route:
    """Loop over the taps or the outputs, whichever are fewer."""
    taps = tuple(1 if along.paired else along.window.kernel for along in job.axes)
    outputs = prod(along.outputs for along in job.axes)
    by_output = outputs < prod(taps) and not any(along.paired for along in job.axes)

    def run(
        x: np.ndarray, weight: np.ndarray, out: np.ndarray, threads: int, fill: np.ndarray | None
    ) -> bool:
        if out.size == 0 or weight.size == 0:
            out[...] = 0
            return True
        x, weight = _extended(job, x, out, fill), np.ascontiguousarray(weight, job.sum_type)
        with np.errstate(all="ignore"):
            if by_output:
                for at in np.ndindex(out.shape):
                    window = x[tuple(slice(i, i + k) for i, k in zip(at, taps, strict=True))]
                    out[at] = _dot(window.ravel(), weight.ravel())
            else:
                out[...] = 0
                for tap in np.ndindex(taps):
                    axes = list(zip(tap, job.axes, strict=True))
                    shifted = x[tuple(slice(j, j + n) for j, n in zip(tap, out.shape, strict=True))]
                    out += shifted * weight[tuple(slice(j, None if s.paired else j + 1) for j, s in axes)]
        return weight.dtype.kind not in "fc" or bool(np.isfinite(out).all() or np.isfinite(weight).all())

    competes = by_output and job.sum_type.kind in "fc" and all(_stays_inside(*axis[:3]) for axis in job.axes)
    return Route(run, (outputs + 1) * (_CALL_CYCLES + prod(taps)) if competes else np.inf)
