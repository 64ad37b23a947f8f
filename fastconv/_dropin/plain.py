"""The correlation in plain NumPy: for types that the kernels lack, and for a handful of very long sums."""

from __future__ import annotations

from math import prod

import numpy as np

from fastconv._dropin.job import Job, Route, Span

_PAD_MODES = {"wrap": "wrap", "reflect": "symmetric", "mirror": "reflect", "nearest": "edge"}
_DOT_TERMS = 1024  # BLAS spreads these over enough accumulators not to drift


def sources(span: Span, boundary: str) -> np.ndarray:
    """For each position that the windows cover, its index in the array, or -1 for the fill value."""
    positions = np.arange(span.outputs + span.kernel - 1) - span.before
    if boundary == "constant" or span.size == 0:
        return np.where((positions >= 0) & (positions < span.size), positions, -1)
    margin = abs(span.before) + len(positions)
    return np.pad(np.arange(span.size), margin, _PAD_MODES[boundary])[positions + margin]  # type: ignore[call-overload]


def gather(x: np.ndarray, axis: int, indices: np.ndarray, fill: np.ndarray | None) -> np.ndarray:
    shape = (*x.shape[:axis], len(indices), *x.shape[axis + 1 :])
    gathered = np.zeros(shape, x.dtype) if fill is None else np.full(shape, fill[0], fill.dtype)
    gathered.swapaxes(0, axis)[indices >= 0] = x.swapaxes(0, axis)[indices[indices >= 0]]
    return gathered


def _stays_inside(span: Span) -> bool:
    return span.before == 0 and span.outputs + span.kernel - 1 <= span.size


def _extended(job: Job, x: np.ndarray, fill: np.ndarray | None) -> np.ndarray:
    x = x.astype(job.sum_type, copy=False)
    for axis, span in enumerate(job.spans):
        if not (span.paired or _stays_inside(span)):
            x = gather(x, axis, sources(span, job.boundary), fill)
    return x


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    whole = len(a) - len(a) % _DOT_TERMS
    pieces = a[:whole].reshape(-1, 1, _DOT_TERMS) @ b[:whole].reshape(-1, _DOT_TERMS, 1)
    return pieces.sum(dtype=a.dtype) + a[whole:] @ b[whole:]


def plan_plain(job: Job) -> Route:
    """Loop over the taps or the outputs, whichever are fewer."""
    taps = tuple(1 if span.paired else span.kernel for span in job.spans)
    outputs = prod(span.outputs for span in job.spans)
    by_output = outputs < prod(taps) and not any(span.paired for span in job.spans)

    def run(
        x: np.ndarray, weight: np.ndarray, out: np.ndarray, threads: int, fill: np.ndarray | None
    ) -> bool:
        if out.size == 0 or weight.size == 0:
            out[...] = 0
            return True
        x, weight = _extended(job, x, fill), np.ascontiguousarray(weight, job.sum_type)
        with np.errstate(all="ignore"):
            if by_output:
                for at in np.ndindex(out.shape):
                    window = x[tuple(slice(i, i + k) for i, k in zip(at, taps, strict=True))]
                    out[at] = _dot(window.ravel(), weight.ravel())
            else:
                out[...] = 0
                for tap in np.ndindex(taps):
                    axes = list(zip(tap, job.spans, strict=True))
                    shifted = x[tuple(slice(j, j + span.outputs) for j, span in axes)]
                    out += shifted * weight[tuple(slice(j, None if s.paired else j + 1) for j, s in axes)]
        return weight.dtype.kind not in "fc" or bool(np.isfinite(out).all() or np.isfinite(weight).all())

    competes = by_output and job.sum_type.kind in "fc" and all(map(_stays_inside, job.spans))
    return Route(run, (outputs + 1) * (30_000 + prod(taps)) if competes else np.inf)
