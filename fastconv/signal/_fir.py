"""lfilter and filtfilt, where the filter has no feedback."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core.arrays import on_host
from fastconv._core.dtypes import FLOAT64
from fastconv._dropin.correlation import operand
from fastconv._dropin.originals import hand_back
from fastconv.runtime import thread_count
from fastconv.signal._phases import Rate
from fastconv.signal._polyphase import add_margins, along, is_whole, polyphase, suits_signal, suits_taps


def _is_a_gain(a: np.ndarray) -> bool:
    return a.size == 1 and a.ndim <= 1 and a.dtype.kind in "biufc" and 0 < abs(a.item()) < np.inf


def _taps(b: np.ndarray, a: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """None if the filter is not one for the kernels."""
    if dtype.char not in "fdFD":
        return None
    taps = np.array(b, dtype, ndmin=1)
    if a.item() != 1:
        taps /= a.astype(dtype)
    return taps if suits_taps(taps) else None


def _fits(state: np.ndarray, x: np.ndarray, axis: int, delays: int) -> bool:
    if state.ndim != x.ndim or state.shape[axis] != delays:
        return False
    return all(n in (1, x.shape[a]) for a, n in enumerate(state.shape) if a != axis)


def lfilter(
    b: ArrayLike,
    a: ArrayLike,
    x: ArrayLike,
    axis: int = -1,
    zi: ArrayLike | None = None,
    *,
    workers: int | None = None,
) -> Any:
    """Filter along `axis` with the taps `b / a`. A longer `a` makes a recursive filter, which SciPy runs.

    Given the state `zi` that an earlier block left, return the result and the new state.
    """
    threads, gain = (
        thread_count(workers),
        np.atleast_1d(on_host(a, "a")),
    )  # NumPy 1 ignores the type of a scalar
    if not (_is_a_gain(gain) and suits_signal(signal := operand(x), axis)):
        return hand_back("signal.lfilter", b, a, on_host(x, "x"), axis, zi)
    numerator, states, time = np.asarray(b), [] if zi is None else [np.asarray(zi)], int(axis) % signal.ndim
    taps = _taps(numerator, gain, np.result_type(numerator, gain, signal, *states))
    if taps is None or (states and not _fits(states[0], signal, time, len(taps) - 1)):
        return hand_back("signal.lfilter", b, a, x, axis, zi)
    size = signal.shape[time]
    if not states:
        return polyphase(signal, taps, taps.dtype, time, size, Rate(), threads)
    full = polyphase(signal, taps, taps.dtype, time, size + len(taps) - 1, Rate(), threads)
    full[along(time, 0, len(taps) - 1)] += states[0]
    return full[along(time, 0, size)], full[along(time, size, None)].copy()


def _margins(x: np.ndarray, axis: int, width: int, padtype: str) -> tuple[np.ndarray, np.ndarray]:
    """As in SciPy, an odd extension is computed in the signal's own type."""
    size = x.shape[axis]
    first, last = x[along(axis, 0, 1)], x[along(axis, -1, None)]
    if padtype == "constant":
        return first.repeat(width, axis), last.repeat(width, axis)
    backwards = along(axis, None, None, -1)
    before, after = x[along(axis, 1, width + 1)][backwards], x[along(axis, size - 1 - width, -1)][backwards]
    return (before, after) if padtype == "even" else (2 * first - before, 2 * last - after)


def filtfilt(
    b: ArrayLike,
    a: ArrayLike,
    x: ArrayLike,
    axis: int = -1,
    padtype: str | None = "odd",
    padlen: int | None = None,
    method: str = "pad",
    irlen: int | None = None,
    *,
    workers: int | None = None,
) -> np.ndarray:
    """Filter forwards and then backwards with the taps `b / a`, which leaves no delay.

    The signal is first extended by `padlen` samples, three filter lengths by default, in the manner of
    `padtype`: "odd", "even", "constant" or None. SciPy runs recursive filters and `method="gust"`.
    """
    threads, gain, taps = thread_count(workers), np.atleast_1d(on_host(a, "a")), None
    if (
        _is_a_gain(gain)
        and method == "pad"
        and padtype in ("odd", "even", "constant", None)
        and (padlen is None or is_whole(padlen, 0))
        and suits_signal(signal := operand(x), axis)
        and (numerator := np.asarray(b)).size > 1
        and (own := np.result_type(numerator, gain)).char in "fdFD" + np.typecodes["AllInteger"]
    ):
        # SciPy's initial state is computed from the filter alone, and takes part in the result's type.
        divided = (gain / gain).dtype if gain.item() != 1 else own
        state_type = np.result_type(own, divided) if own.kind in "fc" else FLOAT64
        taps = _taps(numerator, gain, np.result_type(state_type, signal))
        edge = 0 if padtype is None else 3 * numerator.size if padlen is None else int(padlen)
    if taps is None or signal.shape[axis] <= edge:
        return hand_back("signal.filtfilt", b, a, on_host(x, "x"), axis, padtype, padlen, method, irlen)

    time, size, dtype, delay = int(axis) % signal.ndim, signal.shape[axis], taps.dtype, len(taps) - 1
    margins = _margins(signal, time, min(edge, delay), padtype or "even")
    if edge >= delay:  # the passes' initial states then reach no output, and the two are one filter
        wide = np.result_type(dtype, FLOAT64)
        both = polyphase(taps, taps[::-1], wide, 0, 2 * delay + 1, Rate(), threads).astype(dtype, copy=False)
        out = polyphase(signal, both, dtype, time, size, Rate(start=delay), threads)
        add_margins(out, margins, size, both, time, Rate(start=delay), threads)
        return out
    # Each pass starts in the state that its first sample would have brought about, had it always been there.
    extended = np.concatenate((margins[0], signal, margins[1]), time) if edge else signal
    forward = polyphase(extended, taps, dtype, time, size + edge, Rate(start=edge), threads, "nearest")
    return polyphase(forward, taps[::-1], dtype, time, size, Rate(start=delay), threads, "nearest")
