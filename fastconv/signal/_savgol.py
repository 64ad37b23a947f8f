"""The Savitzky-Golay filter."""

from __future__ import annotations

import functools

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core.dtypes import FLOAT32, FLOAT64
from fastconv._dropin.correlation import operand
from fastconv._dropin.originals import hand_back, scipy_module
from fastconv.ndimage import convolve1d
from fastconv.signal._polyphase import along, is_whole, suits_signal

_MODES = ("interp", "mirror", "constant", "nearest", "wrap")


@functools.lru_cache(maxsize=64)
def _taps(length: int, order: int, deriv: int, delta: float) -> np.ndarray:
    return scipy_module("signal", "The design of savgol_filter").savgol_coeffs(length, order, deriv, delta)


@functools.lru_cache(maxsize=64)
def _polynomial_fit(length: int, order: int, deriv: int, delta: float) -> tuple[np.ndarray, np.ndarray]:
    """A window times the first is its best polynomial, and that times the second is the derivative at each
    sample. Legendre polynomials keep the fit well conditioned."""
    legendre, places = np.polynomial.legendre, np.linspace(-1, 1, length)
    derivatives = legendre.legder(np.eye(order + 1), deriv, 2 / ((length - 1) * delta))
    return np.linalg.pinv(legendre.legvander(places, order)).T, legendre.legval(places, derivatives)


def savgol_filter(
    x: ArrayLike,
    window_length: int,
    polyorder: int,
    deriv: int = 0,
    delta: float = 1.0,
    axis: int = -1,
    mode: str = "interp",
    cval: float = 0.0,
    *,
    workers: int | None = None,
) -> np.ndarray:
    """Smooth along `axis`, or take derivative `deriv` at spacing `delta`, by a polynomial for each window.

    With `mode="interp"` the first and last windows' polynomials give the ends. "mirror", "nearest", "wrap"
    and "constant", with `cval`, extend the signal instead.
    """
    signal = operand(x)
    if (
        suits_signal(signal, axis)
        and signal.dtype.kind != "c"
        and is_whole(window_length, 2)
        and is_whole(polyorder, 0)
        and is_whole(deriv, 0)
        and isinstance(delta, (int, float))
        and 0 < abs(delta) < np.inf
        and mode in _MODES
        and (mode != "interp" or window_length <= signal.shape[axis])
    ):
        length, time = int(window_length), int(axis) % signal.ndim
        design = length, int(polyorder), int(deriv), float(delta)
        taps, dtype = _taps(*design), FLOAT32 if signal.dtype == FLOAT32 else FLOAT64
        if mode != "interp":
            return convolve1d(signal, taps, time, dtype, mode, cval, workers=workers)
        ends = np.array(
            [signal[along(time, *end)].swapaxes(time, -1) for end in ((0, length), (-length, None))]
        )
        if np.isfinite(ends).all():  # whether SciPy refuses the rest depends on its version
            out = convolve1d(signal, taps, time, dtype, "constant", workers=workers)
            (fit, values), half, lines = _polynomial_fit(*design), length // 2, out.swapaxes(time, -1)
            first, last = ends @ fit
            lines[..., :half], lines[..., -half:] = first @ values[:, :half], last @ values[:, -half:]
            return out
    return hand_back("signal.savgol_filter", x, window_length, polyorder, deriv, delta, axis, mode, cval)
