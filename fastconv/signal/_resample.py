"""upfirdn, and the two resamplers that design a filter for it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core.arrays import on_host
from fastconv._core.dtypes import FLOAT32, FLOAT64
from fastconv._core.window import ceil_div
from fastconv._dropin.correlation import operand
from fastconv._dropin.originals import hand_back, scipy_module
from fastconv.runtime import thread_count
from fastconv.signal._phases import Rate
from fastconv.signal._polyphase import add_margins, along, is_whole, polyphase, suits_signal, suits_taps

# upfirdn names its modes as np.pad does, and the kernels as ndimage does.
_BOUNDARIES = {
    "constant": "constant",
    "wrap": "wrap",
    "edge": "nearest",
    "symmetric": "reflect",
    "reflect": "mirror",
}
_EXTRAPOLATED = ("line", "smooth", "antireflect", "antisymmetric")
_FEW_PRODUCTS = 200_000
_BACKGROUNDS: dict[str, Callable[..., np.ndarray]] = {
    "mean": np.mean,
    "median": np.median,
    "minimum": np.min,
    "maximum": np.max,
}


def _suits_mode(mode: Any, cval: Any, size: int) -> bool:
    known = isinstance(mode, str) and (mode in _BOUNDARIES or (mode in _EXTRAPOLATED and size > 1))
    return known and isinstance(cval, (int, float, np.integer, np.floating))


def _refuse_to_extend_nothing(x: np.ndarray, mode: Any) -> None:
    """SciPy divides by zero, and ends the process."""
    if (
        x.size == 0
        and isinstance(mode, str)
        and mode != "constant"
        and mode in (*_BOUNDARIES, *_EXTRAPOLATED)
    ):
        raise ValueError(f"an empty signal, of shape {x.shape}, cannot be extended by {mode!r}")


def _is_quicker_in_scipy(
    taps: np.ndarray, x: np.ndarray, up: int, mode: str = "constant", cval: float = 0
) -> bool:
    """Complex taps, and margins that the kernels do not make themselves, take further passes here."""
    products = x.size * len(taps)
    if taps.dtype.kind == "c":
        return len(taps) < 16 * up or products < _FEW_PRODUCTS
    return products < _FEW_PRODUCTS and _needs_margins(mode, cval)


def _needs_margins(mode: str, cval: float) -> bool:
    return mode in _EXTRAPOLATED or (mode == "constant" and cval != 0)


def _margin(x: np.ndarray, axis: int, width: int, mode: str, cval: float, dtype: np.dtype) -> np.ndarray:
    """The samples past the end of a signal."""
    size, steps = x.shape[axis], np.arange(1, width + 1).reshape(-1, *(1,) * (x.ndim - 1 - axis))
    if mode == "constant":
        return np.full((*x.shape[:axis], width, *x.shape[axis + 1 :]), cval, dtype)
    if mode in ("line", "smooth"):
        span = size - 1 if mode == "line" else 1
        earlier, last = (x[along(axis, size - 1 - back, size - back)].astype(dtype) for back in (span, 0))
        return last + steps * ((last - earlier) / span)
    tail = x[along(axis, -width - 1, None)].astype(dtype)
    # On both sides, because NumPy before 2.0 loses the period where only one needs several reflections.
    widths = [(width * (a == axis),) * 2 for a in range(x.ndim)]
    if mode == "antireflect":
        return np.pad(tail, widths, "reflect", reflect_type="odd")[along(axis, -width, None)]
    mirrored = np.pad(tail, widths, "symmetric")[along(axis, -width, None)]
    return np.where((steps - 1) // size % 2, mirrored, -mirrored)


def _resample(
    x: np.ndarray,
    taps: np.ndarray,
    axis: int,
    count: int,
    rate: Rate,
    threads: int,
    mode: str = "constant",
    cval: float = 0,
) -> np.ndarray:
    dtype, axis = np.result_type(taps.dtype, x.dtype, FLOAT32), int(axis) % x.ndim
    out = polyphase(x, taps, dtype, axis, count, rate, threads, _BOUNDARIES.get(mode, "constant"))
    if _needs_margins(mode, cval):
        backwards, width = along(axis, None, None, -1), ceil_div(len(taps), rate.up)
        with np.errstate(all="ignore"):
            before, after = (_margin(end, axis, width, mode, cval, dtype) for end in (x[backwards], x))
        add_margins(out, (before[backwards], after), x.shape[axis], taps, axis, rate, threads)
    return out


def upfirdn(
    h: ArrayLike,
    x: ArrayLike,
    up: int = 1,
    down: int = 1,
    axis: int = -1,
    mode: str = "constant",
    cval: float = 0,
    *,
    workers: int | None = None,
) -> np.ndarray:
    """Put `up - 1` zeros between the samples, convolve with the taps `h`, and keep every `down`-th result.

    Only the terms that count are computed. `mode` extends the signal: "constant" with `cval`, "edge", "wrap",
    "symmetric", "reflect", "antisymmetric", "antireflect", "smooth" or "line".
    """
    threads, signal, taps = thread_count(workers), operand(x), np.asarray(h)
    if not (
        is_whole(up, 1)
        and is_whole(down, 1)
        and suits_signal(signal, axis)
        and suits_taps(taps)
        and _suits_mode(mode, cval, signal.shape[axis])
    ) or _is_quicker_in_scipy(taps, signal, up, mode, cval):
        _refuse_to_extend_nothing(signal, mode)
        return hand_back("signal.upfirdn", h, x, up, down, axis, mode, cval)
    rate = Rate(int(up), int(down))
    count = ceil_div((signal.shape[axis] - 1) * rate.up + len(taps), rate.down)
    return _resample(signal, taps, axis, count, rate, threads, mode, cval)


@functools.lru_cache(maxsize=16, typed=True)
def _low_pass(
    length: int, factor: int, dtype: np.dtype, gain: int, is_tuple: bool, *window: Any
) -> np.ndarray:
    """SciPy's design, which takes longer than filtering a short signal does."""
    firwin = scipy_module("signal", "The design of a resampling filter").firwin
    taps = firwin(length, 1 / factor, window=window if is_tuple else window[0])
    return taps.astype(dtype.char if dtype.kind in "fc" else FLOAT64) * gain


def _resampling_taps(window: Any, up: int, down: int, dtype: np.dtype) -> np.ndarray | None:
    if isinstance(window, (list, np.ndarray)):
        taps = np.asarray(window)
        return taps * up if taps.dtype.kind in "fc" or taps.dtype == np.int64 else None
    parts = window if isinstance(window, tuple) else (window,)
    if not all(isinstance(part, (str, int, float)) for part in parts):
        return None
    return _low_pass(20 * max(up, down) + 1, max(up, down), dtype, up, isinstance(window, tuple), *parts)


def _as_integer(factor: Any) -> Any:
    """Sampling rates are often given as floats."""
    return int(factor) if isinstance(factor, float) and factor.is_integer() else factor


def resample_poly(
    x: ArrayLike,
    up: int,
    down: int,
    axis: int = 0,
    window: Any = ("kaiser", 5.0),
    padtype: str = "constant",
    cval: float | None = None,
    *,
    workers: int | None = None,
) -> np.ndarray:
    """Change the sampling rate along `axis` by `up / down`, through a low-pass filter with no delay.

    `window` names the window that the filter is designed with, or is the taps themselves. `padtype` is a mode
    of `upfirdn`, or the "mean", "median", "minimum" or "maximum" of each signal.
    """
    threads, signal, taps = thread_count(workers), operand(x), None
    background = _BACKGROUNDS.get(padtype) if isinstance(padtype, str) else None
    mode, fill = "constant" if background else padtype, 0 if cval is None else cval
    up, down = _as_integer(up), _as_integer(down)
    if (
        is_whole(up, 1)
        and is_whole(down, 1)
        and suits_signal(signal, axis)
        and _suits_mode(mode, fill, signal.shape[axis])
        and (cval is None or padtype == "constant")
    ):
        if up == down:
            return signal.copy("K")
        common = math.gcd(up, down)
        up, down = int(up) // common, int(down) // common
        taps = _resampling_taps(window, up, down, signal.dtype)
    if taps is None or not suits_taps(taps) or _is_quicker_in_scipy(taps, signal, up):
        _refuse_to_extend_nothing(signal, mode)
        return hand_back("signal.resample_poly", x, up, down, axis, window, padtype, cval)
    count, rate = ceil_div(signal.shape[axis] * up, down), Rate(up, down, (len(taps) - 1) // 2)
    if not background:
        return _resample(signal, taps, axis, count, rate, threads, mode, fill)
    level = background(signal, axis=axis, keepdims=True)
    out = _resample(signal - level, taps, axis, count, rate, threads)
    out += level
    return out


def _decimating_taps(ftype: Any, q: int, n: int | None, dtype: np.dtype) -> np.ndarray | None:
    """None for a recursive filter."""
    if isinstance(ftype, str):
        length = 1 + (20 * q if n is None else int(n))
        return _low_pass(length, q, dtype, 1, False, "hamming") if ftype == "fir" else None
    if not isinstance(ftype, scipy_module("signal", "decimate").dlti):
        return None
    system = ftype.to_tf()
    return system.num / system.den if len(system.den) == 1 else None


def decimate(
    x: ArrayLike,
    q: int,
    n: int | None = None,
    ftype: Any = "iir",
    axis: int = -1,
    zero_phase: bool = True,
    *,
    workers: int | None = None,
) -> np.ndarray:
    """Keep every `q`-th sample along `axis`, after a low-pass filter of order `n`.

    `ftype="fir"`, or a `dlti` with no poles, runs here. The default filter is recursive, and SciPy runs it.
    """
    threads, taps = thread_count(workers), None
    if (
        ftype != "iir"
        and is_whole(q, 2)
        and (n is None or is_whole(n, 0))
        and suits_signal(signal := operand(x), axis)
    ):
        taps = _decimating_taps(ftype, int(q), n, signal.dtype)
    if taps is None or not suits_taps(taps) or _is_quicker_in_scipy(taps, signal, 1):
        return hand_back("signal.decimate", on_host(x, "x"), q, n, ftype, axis, zero_phase)
    rate = Rate(1, int(q), (len(taps) - 1) // 2 if zero_phase else 0)
    return _resample(signal, taps, axis, ceil_div(signal.shape[axis], rate.down), rate, threads)
