"""Correlations with `exact=False`: the quickest route that keeps the accuracy contract."""

from __future__ import annotations

import functools
from math import prod

import numpy as np

from fastconv._conv.rows import Summation
from fastconv._core.arrays import Shape
from fastconv._core.size_classes import broad_class, fft_class
from fastconv._core.window import Window
from fastconv._dropin import routes
from fastconv._dropin.correlation import Axis, Correlation, Route
from fastconv.ndimage._arguments import fits_single

_LEAST_PRODUCTS = 2**16  # fewer do not repay the checks here
_SINGLE_RANGE = 1e-30, 1e30  # of the largest weight, which leaves float32 room for the others


@functools.lru_cache(maxsize=256)
def _plan(
    job: Correlation, windows: tuple[Window, ...], shape: Shape, sum_type: np.dtype, filled: bool
) -> Route:
    axes = tuple(map(Axis, windows, shape, shape))
    return routes.plan(
        job._replace(
            axes=axes, sum_type=sum_type, filled=filled, method="fastest", summation=Summation.fastest
        )
    )


def _add_fill(windows: tuple[Window, ...], weight: np.ndarray, out: np.ndarray, fill: np.ndarray) -> None:
    """Add the fill value's terms to sums that were taken with zeros around.

    A window's terms are counted by the first axis on which they lie outside, so nothing is subtracted.
    """
    # Along the axes that are done, this holds for each kind of place the sum of the weights inside.
    inside = weight.astype(np.result_type(weight, fill)) * fill[0]
    kinds: list[np.ndarray] = []
    for axis, (window, size) in enumerate(zip(windows, out.shape, strict=True)):
        before, after = min(window.before, size), min(window.after, size)
        by_tap = inside.swapaxes(0, axis)
        heads, tails = by_tap.cumsum(0), by_tap[::-1].cumsum(0)
        leading, trailing = (
            heads[: window.before][::-1][:before],
            tails[: window.after][window.after - after :],
        )
        for edge, sums in (slice(before), leading), (slice(size - after, size), trailing):
            terms = sums.swapaxes(0, axis).sum(tuple(range(axis + 1, out.ndim)), keepdims=True)
            for earlier, kind in enumerate(kinds):
                terms = terms.take(kind, earlier)
            out[(slice(None),) * axis + (edge,)] += terms
        if axis + 1 < out.ndim:
            # All the places in the middle are of one kind.
            places = np.arange(size)
            middle = max(size - before - after - 1, 0)
            kinds.append(places - np.clip(places - before, 0, middle))
            starts = window.before - places[(places <= before) | (places > before + middle)]
            sums = [by_tap[max(start, 0) : start + size].sum(0) for start in starts.tolist()]
            inside = np.array(sums).swapaxes(0, axis)


def sum_quickly(
    job: Correlation,
    windows: tuple[Window, ...],
    x: np.ndarray,
    weight: np.ndarray,
    out: np.ndarray,
    threads: int,
    fill: np.ndarray | None,
) -> bool:
    """False where the exact route must run: for integers too, as truncation would magnify round-off."""
    if out.dtype.kind not in "fc" or x.size * weight.size < _LEAST_PRODUCTS:
        return False
    least, most = _SINGLE_RANGE
    if not least < float(np.abs(weight).max()) < most or not (fill is None or abs(fill[0]) < most):
        return False
    sum_type = out.dtype if out.dtype.char in "fF" and fits_single(x.dtype) else job.sum_type
    if sum_type.kind == "c" and sum_type != out.dtype:
        return False
    ones = (1,) * x.ndim
    largest = broad_class(x.shape, ones)
    route = _plan(job, windows, largest, sum_type, False)
    if route.transforms:
        cycles = route.cycles * x.size / prod(largest)
        _plan(job, windows, fft_class(x.shape, ones, cycles), sum_type, False).run(
            x, weight, out, threads, None
        )
        if fill is not None:
            _add_fill(windows, weight, out, fill)
    else:
        route = route if fill is None else _plan(job, windows, largest, sum_type, True)
        route.run(x, weight, out, threads, None if fill is None else fill.astype(sum_type))
    return True
