"""More than three window axes as one long line, with zeros between the rows so that none meets another.

The line's windows are wider than the real ones, so the kernel's guard cannot vouch for them. This route
checks the data itself, and leaves what is uneven to another.
"""

from __future__ import annotations

import functools
from math import prod

import numpy as np

from fastconv._core.arrays import Shape
from fastconv._core.dtypes import FLOAT32, FLOAT64
from fastconv._core.window import Window
from fastconv._dropin.correlation import Axis, Correlation, Route
from fastconv._dropin.volumes import plan_volumes

# The guard's ranges, by the type of the result and then of the transform, the quickest first.
_RANGES: dict[np.dtype, dict[np.dtype, float]] = {
    FLOAT32: {FLOAT32: 2.0**6, FLOAT64: 2.0**34},
    FLOAT64: {FLOAT64: 2.0**14},
}
_CYCLES_A_PLACE = 6  # to check, clear and copy
_LONGEST_LINE = 2**27


def _spread(x: np.ndarray, windows: list[Window], outputs: Shape) -> float:
    """The peak over that of the dimmest window. It is NaN or infinite if some value is not finite."""
    sizes = np.abs(x, dtype=np.result_type(x, FLOAT32))
    peak = float(sizes.max())
    for axis, (window, count) in enumerate(zip(windows, outputs, strict=True)):
        starts = range(-window.before, count - window.before)
        spans = sorted({(max(start, 0), start + window.kernel) for start in starts})
        # Of those that start together, the shortest is the dimmest.
        shortest = dict(reversed(spans))
        by_place = sizes.swapaxes(0, axis)
        sizes = np.stack([by_place[slice(*span)].max(0, initial=0) for span in shortest.items()]).swapaxes(
            0, axis
        )
    return peak / dimmest if (dimmest := float(sizes.min())) else np.inf


def _as_line(array: np.ndarray, pitches: Shape, dtype: np.dtype) -> np.ndarray:
    grid = np.zeros((len(array), *pitches[1:]), dtype)
    grid[tuple(map(slice, array.shape))] = array
    return grid.ravel()[: _place([n - 1 for n in array.shape], pitches) + 1]


def _place(index: list[int], pitches: Shape) -> int:
    return sum(i * prod(pitches[a + 1 :]) for a, i in enumerate(index))


def plan_flattened(job: Correlation, other: Route) -> Route:
    """The `other` route, unless this one is quicker."""
    windows = [axis.window for axis in job.axes]
    zero_padded = job.boundary == "constant" and not job.filled and all(w.before >= 0 for w in windows)
    if not zero_padded or job.sum_type not in _RANGES or job.method not in ("fastest", "transform"):
        return other
    pitches = tuple(
        max(w.before + n, w.reach(count) - w.before, w.kernel, count) for w, n, count, _ in job.axes
    )
    if any(axis.paired for axis in job.axes) or prod(pitches) > _LONGEST_LINE:
        return other
    taps, size = (
        _place(last, pitches) + 1
        for last in ([w.kernel - 1 for w in windows], [axis.size - 1 for axis in job.axes])
    )
    window = Window(taps, before=_place([w.before for w in windows], pitches))
    line = Axis(window, size, job.axes[0].outputs * prod(pitches[1:]))

    @functools.cache
    def plan_in(dtype: np.dtype) -> Route:
        return plan_volumes(Correlation(job.machine, (line,), dtype, dtype, dtype, method="transform"))

    own = plan_in(job.sum_type)
    cycles = own.cycles + _CYCLES_A_PLACE * prod(pitches) + 300_000
    # A line that leaves the caches runs far slower than its price.
    if not own.transforms or (2 if prod(pitches) < 2**20 else 5) * cycles > other.cycles:
        return other

    def run(
        x: np.ndarray, weight: np.ndarray, out: np.ndarray, threads: int, fill: np.ndarray | None
    ) -> bool:
        spread = _spread(x, windows, out.shape)
        for dtype, most in _RANGES[job.sum_type].items():
            if spread <= most:
                sums = np.empty((len(out), *pitches[1:]), dtype)
                operands = _as_line(x, pitches, dtype), _as_line(weight, pitches, dtype)
                if finite := plan_in(dtype).run(*operands, sums.ravel(), threads, None):
                    with np.errstate(over="ignore"):
                        out[...] = sums[tuple(map(slice, out.shape))]
                return finite
        return other.run(x, weight, out, threads, fill)

    return Route(run, cycles, transforms=True)
