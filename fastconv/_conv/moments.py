"""The mean and the standard deviation of every patch, by steps that neither cancel nor overflow."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from fastconv._core.window import Window

# The first value, the mean less that value, and a spread. The mean itself would round off the detail.
_Moments = tuple[np.ndarray, ...]
# The spread of two parts, from their own, the gap between their means, and the second's share.
_Merge = Callable[[np.ndarray, np.ndarray, np.ndarray, float], np.ndarray]


def _merge_variances(first: np.ndarray, second: np.ndarray, gap: np.ndarray, share: float) -> np.ndarray:
    return (1 - share) * (first + share * gap * gap) + share * second


def _merge_deviations(first: np.ndarray, second: np.ndarray, gap: np.ndarray, share: float) -> np.ndarray:
    root = math.sqrt(share)
    return np.hypot(math.sqrt(1 - share) * np.hypot(first, root * gap), root * second)


def _slid(moments: _Moments, axis: int, window: Window, merge: _Merge) -> _Moments:
    """The moments of each window along an axis, by doubling."""
    lead = (slice(None),) * axis

    def joined(first: _Moments, count: int, second: _Moments, more: int) -> _Moments:
        shift, share = count * window.dilation, more / (count + more)
        start, excess, spread = (part[(*lead, slice(second[0].shape[axis] - shift))] for part in first)
        later = [part[(*lead, slice(shift, None))] for part in second]
        gap = (later[0] - start) + (later[1] - excess)
        return start, excess + share * gap, merge(spread, later[2], gap, share)

    runs, count = moments, 1
    for bit in bin(window.kernel)[3:]:
        runs, count = joined(runs, count, runs, count), 2 * count
        if bit == "1":
            runs, count = joined(runs, count, moments, 1), count + 1
    return tuple(part[(*lead, slice(None, None, window.stride))] for part in runs)


def patch_moments(grouped: np.ndarray, windows: tuple[Window, ...], squarable: bool) -> _Moments:
    """Of images as (image, channel, ...). Values that are not `squarable` take several times as long."""
    gaps = grouped - grouped[:, :1]
    excess = gaps.mean(axis=1)
    if squarable:
        spread = gaps.var(axis=1)
    else:
        spread = np.hypot.reduce(gaps - excess[:, None], axis=1) / math.sqrt(grouped.shape[1])
    moments: _Moments = grouped[:, 0], excess, spread
    for axis, window in enumerate(windows, 1):
        moments = _slid(moments, axis, window, _merge_variances if squarable else _merge_deviations)
    return moments[0] + moments[1], np.sqrt(moments[2]) if squarable else moments[2]
