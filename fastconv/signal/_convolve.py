"""The convolutions and correlations."""

from __future__ import annotations

import functools
import math
import operator
import timeit
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core import machine
from fastconv._core.arrays import Shape, on_host
from fastconv._core.extension import kernels
from fastconv._core.machine import Machine
from fastconv._core.size_classes import broad_class, fft_class
from fastconv._dropin.convolution import Convolution, output_ranges, sum_lines
from fastconv._dropin.correlation import Correlation, operand
from fastconv.runtime import thread_count

_BOUNDARIES = {
    "fill": "constant",
    "pad": "constant",
    "wrap": "wrap",
    "circular": "wrap",
    "symm": "reflect",
    "symmetric": "reflect",
}


# Bound once, because each look-up in NumPy or the extension shows in a tiny call.
_ndarray, _default_threads = np.ndarray, kernels.get_num_threads


def _cached(planner: Callable[..., Convolution]) -> Callable[..., tuple[Convolution, Shape]]:
    """Remember a planner's answers by size class, and in front of that by exact shape, which is quicker.

    Each answer comes with the shape of its result.
    """
    by_class = functools.lru_cache(maxsize=512)(planner)

    @functools.lru_cache(maxsize=128)
    def by_shape(shape1: Shape, shape2: Shape, *rest: Any) -> tuple[Convolution, Shape]:
        try:
            plan = by_class(largest := broad_class(shape1, shape2), shape2, *rest)
        except ValueError:
            plan = None
        if plan is None:
            plan = planner(shape1, shape2, *rest)  # fails again, and shows the caller's shape
        elif plan.route.transforms:
            cycles = plan.route.cycles * math.prod(shape1) / math.prod(largest)
            plan = by_class(fft_class(shape1, shape2, cycles), shape2, *rest)
        return plan, plan.result_shape(shape1)

    return by_shape


def _result_type(type1: np.dtype, type2: np.dtype, refused: str = "") -> np.dtype:
    if type1.kind in "biufcO" and type2.kind in "biufcO":
        dtype = np.result_type(type1, type2).newbyteorder("=")
        if dtype.char not in refused:
            return dtype
    raise ValueError(f"this convolution is not available for arrays of {type1} and {type2}")


def _check_ranks(shape1: Shape, shape2: Shape) -> None:
    if len(shape1) != len(shape2):
        raise ValueError(f"in1 and in2 should have the same dimensionality, not shapes {shape1} and {shape2}")


@_cached
def _plan_2d(
    shape1: Shape,
    shape2: Shape,
    type1: np.dtype,
    type2: np.dtype,
    mode: str,
    boundary: str,
    filled: bool,
    correlate: bool,
    on: Machine,
) -> Convolution:
    if not len(shape1) == len(shape2) == 2:
        name = "correlate2d" if correlate else "convolve2d"
        raise ValueError(f"{name} inputs must both be 2-D arrays, not of shapes {shape1} and {shape2}")
    ranges = output_ranges(shape1, shape2, mode, (0, 1), late_centre=correlate)
    if boundary not in _BOUNDARIES:
        raise ValueError(
            f"acceptable boundary flags are {', '.join(map(repr, _BOUNDARIES))}, not {boundary!r}"
        )
    job = Correlation(on, (), type1, type2, _result_type(type1, type2, refused="?eO"))
    if mode != "valid":
        job = job._replace(boundary=_BOUNDARIES[boundary], filled=filled)
    return Convolution(shape1, shape2, job, ranges, correlate=correlate)


def _cast_fill(fillvalue: Any, dtype: np.dtype) -> np.ndarray | None:
    try:
        # Python numbers are checked for range, where an array would wrap silently.
        fill = np.array(np.ravel(fillvalue).tolist(), dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"could not cast `fillvalue` directly to the output type, {dtype}") from error
    if fill.size != 1:
        raise ValueError(f"`fillvalue` must be scalar or an array with one element, not {fill.size}")
    return fill if fill[0] != 0 else None


def _convolve_2d(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str,
    boundary: str,
    fillvalue: Any,
    correlate: bool,
    workers: int | None,
) -> np.ndarray:
    # Tiny calls are mostly overhead, so the usual arguments skip the helpers.
    a = in1 if type(in1) is _ndarray else operand(in1)
    b = in2 if type(in2) is _ndarray else operand(in2)
    fill = None
    if (type(fillvalue) is not int or fillvalue) and _BOUNDARIES.get(boundary) == "constant":
        fill = _cast_fill(fillvalue, _result_type(a.dtype, b.dtype))
    plan, shape = _plan_2d(
        a.shape, b.shape, a.dtype, b.dtype, mode, boundary, fill is not None, correlate, machine.active
    )
    return plan.run(
        a,
        b,
        shape,
        _default_threads() if workers is None else thread_count(workers),
        None if mode == "valid" else fill,
    )


def convolve2d(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: Any = 0,
    *,
    workers: int | None = None,
) -> np.ndarray:
    """Convolve two 2-D arrays by direct sums, so that zeros and counts stay exact.

    `mode` is "full", "same" (the shape of `in1`) or "valid". `boundary` extends `in1`: "fill" with
    `fillvalue`, "wrap" periodically, or "symm" by reflection. The result has `np.result_type(in1, in2)`.
    """
    return _convolve_2d(in1, in2, mode, boundary, fillvalue, False, workers)


def correlate2d(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: Any = 0,
    *,
    workers: int | None = None,
) -> np.ndarray:
    """Cross-correlate two 2-D arrays, conjugating `in2`. The arguments are those of `convolve2d`."""
    return _convolve_2d(in1, in2, mode, boundary, fillvalue, True, workers)


@_cached
def _plan_nd(
    shape1: Shape,
    shape2: Shape,
    type1: np.dtype,
    type2: np.dtype,
    mode: str,
    method: str,
    correlate: bool,
    on: Machine,
) -> Convolution:
    _check_ranks(shape1, shape2)
    ranges = output_ranges(shape1, shape2, mode, tuple(range(len(shape1))))
    if 0 in (*shape1, *shape2):
        raise ValueError(f"in1 and in2 cannot be empty, but their shapes are {shape1} and {shape2}")
    refused = "" if len(shape1) == 1 else "?eO" if method == "direct" else "O"
    job = Correlation(on, (), type1, type2, _result_type(type1, type2, refused), method=method)
    return Convolution(shape1, shape2, job, ranges, correlate=correlate)


def _scipy_may_sum_directly(shape1: Shape, shape2: Shape, mode: str) -> bool:
    """Where SciPy's method="auto" does, each output errs only as its own terms do, and so must ours.

    These lines lie just above the ones at which SciPy turns to its FFT.
    """
    size1, size2 = math.prod(shape1), math.prod(shape2)
    if (products := size1 * size2) < (3.6e6 if len(shape1) == 1 else 7000):
        return True
    points = math.prod([n + k - 1 for n, k in zip(shape1, shape2, strict=False)])
    if mode == "valid":
        products = min(size1, size2) * math.prod(
            [abs(n - k) + 1 for n, k in zip(shape1, shape2, strict=False)]
        )
    transform = points * math.log(points)
    if len(shape1) > 1:
        return products < 7000 + 0.42 * transform
    if mode == "same":
        return products - (size2 <= size1) * (size2**2 / 4) < 3.6e6 + 35 * transform
    return products < 4.8e6 + 27 * transform


@functools.lru_cache(maxsize=128)
def _choose(shape1: Shape, shape2: Shape, mode: str, method: str) -> tuple[str, bool]:
    """Our method for SciPy's, and whether the operands suit `sum_lines`."""
    if method not in ("auto", "direct", "fft"):
        raise ValueError(f"acceptable method flags are 'auto', 'direct', or 'fft', not {method!r}")
    if method != "auto" or not _scipy_may_sum_directly(shape1, shape2, mode):
        return "direct" if method == "direct" else "fastest", False
    return "termwise", len(shape1) == len(shape2) == 1 and 16 <= shape1[0] <= 4 * shape2[0] <= 16 * shape1[0]


def _may_round_integers(a: np.ndarray, b: np.ndarray) -> bool:
    """SciPy also sums directly where an operand holds integers and the sums may pass 2**52.

    Two arrays of integers are left out: their result is exact on every route.
    """
    kinds = {a.dtype.kind, b.dtype.kind}
    if not kinds <= set("iufc") or not kinds & {"i", "u"} or _result_type(a.dtype, b.dtype).kind in "iu":
        return False
    peaks = [
        np.abs(array, dtype=float if array.dtype.kind != "c" else None).max(initial=0) for array in (a, b)
    ]
    return float(peaks[0]) * float(peaks[1]) * min(a.size, b.size) >= 2**52


def _is_finite(array: np.ndarray) -> bool:
    if array.dtype.kind not in "fc":
        return True
    parts = array.view(array.real.dtype)
    return bool(np.isfinite(parts.max()) and np.isfinite(parts.min()))


def _convolve_nd(
    in1: ArrayLike, in2: ArrayLike, mode: str, method: str, correlate: bool, workers: int | None
) -> np.ndarray:
    a, b = in1 if type(in1) is _ndarray else operand(in1), in2 if type(in2) is _ndarray else operand(in2)
    if a.ndim == b.ndim == 0:
        return a * (b.conj() if correlate and b.dtype.kind == "c" else b)
    chosen, are_like_lines = _choose(a.shape, b.shape, mode, method)
    if are_like_lines and a.dtype.char == b.dtype.char in "fd":
        sums = sum_lines(a, b, mode, correlate, machine.active, thread_count(workers))
        if sums is not None:
            return sums
    if a.dtype is not b.dtype and chosen == "fastest" and method == "auto" and _may_round_integers(a, b):
        chosen = "termwise"
    plan, shape = _plan_nd(a.shape, b.shape, a.dtype, b.dtype, mode, chosen, correlate, machine.active)
    out = plan.run(a, b, shape, _default_threads() if workers is None else thread_count(workers))
    if method == "fft" and not _is_finite(out):
        message = (
            "Use of fft convolution on input with NaN or inf gives NaN or inf wherever a window holds one"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return out


def convolve(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto", *, workers: int | None = None
) -> np.ndarray:
    """Convolve two arrays with the same number of dimensions.

    `mode` is "full", "same" (the shape of `in1`) or "valid". With `method="direct"`, floats are summed term
    by term, as they are under "auto" wherever SciPy would; otherwise the fastest algorithm runs. Either way
    integers are exact, and a NaN or an outlier changes only the outputs whose window holds it. The result has
    `np.result_type(in1, in2)`.
    """
    return _convolve_nd(in1, in2, mode, method, False, workers)


def correlate(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto", *, workers: int | None = None
) -> np.ndarray:
    """Cross-correlate two arrays, conjugating `in2`. The arguments are those of `convolve`."""
    return _convolve_nd(in1, in2, mode, method, True, workers)


def _listed_axes(axes: Any) -> Shape | None:
    if axes is None:
        return None
    try:
        return tuple(map(operator.index, axes if np.iterable(axes) else [axes]))
    except TypeError:
        raise ValueError(f"axes must be a scalar or iterable of integers, not {axes!r}") from None


@_cached
def _plan_floats(
    shape1: Shape, shape2: Shape, type1: np.dtype, type2: np.dtype, mode: str, axes: Shape | None, on: Machine
) -> Convolution:
    rank = len(shape1)
    axes = tuple(range(rank)) if axes is None else axes
    if not axes:
        raise ValueError("when provided, axes cannot be empty")
    if not all(-rank <= a < rank for a in axes):
        raise ValueError(f"axes exceeds dimensionality of input: {axes} for {rank} dimensions")
    if len({a % rank for a in axes}) < len(axes):
        raise ValueError(f"all axes must be unique, not {axes}")
    long_axes = [a for a in range(rank) if shape1[a] > 1 and shape2[a] > 1]
    convolved = tuple(a for a in long_axes if a in axes or a - rank in axes)
    paired = tuple(a for a in long_axes if a not in convolved)
    if any(shape1[a] != shape2[a] for a in paired):
        raise ValueError(f"incompatible shapes for in1 and in2: {shape1} and {shape2}")
    floats = [np.dtype("d" if t.kind in "biu" else "f" if t.char == "e" else t) for t in (type1, type2)]
    job = Correlation(on, (), type1, type2, _result_type(floats[0], floats[1], refused="O"), method="fastest")
    return Convolution(shape1, shape2, job, output_ranges(shape1, shape2, mode, convolved), paired)


def _convolve_floats(in1: ArrayLike, in2: ArrayLike, mode: str, axes: Any, workers: int | None) -> np.ndarray:
    a, b = operand(in1), operand(in2)
    if a.ndim == b.ndim == 0:
        return a * b
    _check_ranks(a.shape, b.shape)
    if a.size == 0 or b.size == 0:
        return np.array([])
    a, b = (array.astype(float) if array.dtype.kind == "O" else array for array in (a, b))
    plan, shape = _plan_floats(a.shape, b.shape, a.dtype, b.dtype, mode, _listed_axes(axes), machine.active)
    return plan.run(a, b, shape, thread_count(workers))


def fftconvolve(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", axes: Any = None, *, workers: int | None = None
) -> np.ndarray:
    """Convolve two arrays along `axes` (all by default) by the fastest algorithm; other axes broadcast.

    Integers and booleans count as float64. A NaN or an outlier reaches only the windows that hold it.
    """
    return _convolve_floats(in1, in2, mode, axes, workers)


def oaconvolve(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", axes: Any = None, *, workers: int | None = None
) -> np.ndarray:
    """The same as `fftconvolve`, which already works in tiles wherever that is faster."""
    a, b = operand(in1), operand(in2)
    out = _convolve_floats(a, b, mode, axes, workers)
    # SciPy's own tests require the product of two single integers to stay an integer.
    return a * b if a.size == b.size == 1 and a.dtype == b.dtype == np.int64 else out


def choose_conv_method(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", measure: bool = False, *, workers: int | None = None
) -> str | tuple[str, dict[str, float]]:
    """Return "fft" or "direct": the algorithm that `convolve` takes for these arrays.

    With `measure`, time both instead, and return the faster with a dict of the two times in seconds.
    """
    a, b, threads = *np.atleast_1d(on_host(in1, "in1"), on_host(in2, "in2")), thread_count(workers)

    def plan(method: str) -> Convolution:
        return _plan_nd(a.shape, b.shape, a.dtype, b.dtype, mode, method, False, machine.active)[0]

    if measure:
        times = {
            "fft": _seconds(plan("transform"), a, b, threads),
            "direct": _seconds(plan("direct"), a, b, threads),
        }
        return min(times, key=times.__getitem__), times
    kinds = {a.dtype.kind, b.dtype.kind}
    if not kinds <= set("biufc") or kinds == {"b"} or 0 in (a.size, b.size):
        return "direct"
    fastest = plan("termwise" if _may_round_integers(a, b) else _choose(a.shape, b.shape, mode, "auto")[0])
    return "fft" if fastest.route.transforms else "direct"


def _seconds(plan: Convolution, a: np.ndarray, b: np.ndarray, threads: int) -> float:
    shape = plan.result_shape(a.shape)
    timer = timeit.Timer(lambda: plan.run(a, b, shape, threads))
    first = timer.timeit(1)
    number = max(1, int(1e-3 / first))
    return first if first > 0.5 else min(timer.repeat(3, number)) / number
