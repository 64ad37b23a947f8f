"""convolve, correlate and their one-dimensional forms."""

from __future__ import annotations

import functools
import operator
import warnings
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._conv.rows import Summation
from fastconv._core import machine
from fastconv._core.arrays import Shape, empty_result
from fastconv._core.checks import are_plain, plain_values
from fastconv._core.dtypes import FLOAT64, is_real
from fastconv._core.machine import Machine
from fastconv._core.size_classes import broad_class
from fastconv._core.window import BOUNDARIES, Window
from fastconv._dropin import routes
from fastconv._dropin.correlation import LARGE_RESULT, Axis, Correlation, Run, operand
from fastconv.runtime import thread_count

_COMPLEX128 = np.dtype(np.complex128)
_BOUNDARIES = {
    **{name: name for name in BOUNDARIES},
    "grid-mirror": "reflect",
    "grid-constant": "constant",
    "grid-wrap": "wrap",
}


def _check_type(dtype: np.dtype, name: str) -> None:
    if dtype.kind not in "biu" and dtype.char not in "fdFD":
        raise RuntimeError(f"data type not supported: the {name} holds {dtype}")


def _as_weights(weights: ArrayLike, convolve: bool) -> np.ndarray:
    """The weights as a correlation multiplies by them, though not yet reversed."""
    array = operand(weights)
    if array.dtype.kind != "c":
        return array if is_real(array.dtype) else array.astype(FLOAT64)
    return (array if convolve else array.conj()).astype(_COMPLEX128, copy=False)


def _make_output(output: Any, x: np.ndarray, is_complex: bool) -> np.ndarray:
    if output is None:
        dtype = np.promote_types(x.dtype, np.complex64 if is_complex else x.dtype)
        return np.empty(x.shape, dtype) if x.size < LARGE_RESULT else empty_result(x.shape, dtype)
    if isinstance(output, (type, np.dtype)) and is_complex and np.dtype(output).kind != "c":
        warnings.warn("promoting specified output dtype to complex", stacklevel=4)
        output = np.promote_types(output, np.complex64)
    out = np.empty(x.shape, output) if isinstance(output, (type, np.dtype, str)) else np.asarray(output)
    if out.shape != x.shape:
        raise RuntimeError(f"output shape not correct: {out.shape} for an input of shape {x.shape}")
    if is_complex and out.dtype.kind != "c":
        raise RuntimeError(f"output must have complex dtype, not {out.dtype}")
    if isinstance(output, str) and out.dtype.kind not in "iufc":
        raise RuntimeError(f"output must have numeric dtype, not {out.dtype}")
    _check_type(out.dtype, "output")
    if not out.flags.writeable:
        raise ValueError("output array is read-only")
    return out


class _Routes(dict[tuple[Shape, bool], Run]):
    """A filter's routes, by the input's size class and whether there is a fill value."""

    def __init__(self, correlation: Correlation, windows: tuple[Window, ...], index: tuple[Any, ...]) -> None:
        self.correlation, self.windows, self.is_complex = (
            correlation,
            windows,
            correlation.sum_type.kind == "c",
        )
        self.index = index  # gives the weights the input's rank, in the order that they are multiplied
        self.least = (1,) * len(self.windows)

    def __missing__(self, key: tuple[Shape, bool]) -> Run:
        shape, filled = key
        if len(self) >= 256:
            self.clear()
        axes = tuple(map(Axis, self.windows, shape, shape))
        run = self[key] = routes.plan(self.correlation._replace(axes=axes, filled=filled)).run
        return run


def _describe(
    kernel: Shape,
    axes: list[int],
    origins: Shape,
    rank: int,
    types: tuple[np.dtype, np.dtype],
    mode: Any,
    convolve: bool,
    summation: Summation,
    on: Machine,
) -> _Routes:
    """As in SciPy, the weights follow the axes of the array, and the origins follow the list."""
    if not isinstance(mode, str) or mode not in _BOUNDARIES:
        raise RuntimeError(f"boundary mode not supported: {mode!r} is none of {', '.join(_BOUNDARIES)}")
    _check_type(types[0], "input")
    windows, index = [Window()] * max(rank, 1), [None] * max(rank, 1)
    for axis, k in zip(sorted(axes), kernel, strict=True):
        origin = origins[axis if len(axes) == rank else axes.index(axis)]
        before = (k - 1) // 2 - origin if convolve else k // 2 + origin
        if not 0 <= before < k:
            raise ValueError(f"Invalid origin {origin}: {k} weights allow {-(k // 2)} to {(k - 1) // 2}")
        windows[axis] = Window(k, before=before, after=k - 1 - before)
        index[axis] = slice(None, None, -1 if convolve else 1)  # type: ignore[call-overload]
    is_complex = "c" in (types[0].kind, types[1].kind)
    sum_type = _COMPLEX128 if is_complex else FLOAT64
    correlation = Correlation(on, (), *types, sum_type, _BOUNDARIES[mode], summation=summation)
    return _Routes(correlation, tuple(windows), tuple(index))


def _filter(
    describe: Any,
    convolve: bool,
    input: ArrayLike,
    weights: ArrayLike,
    output: Any,
    cval: Any,
    placing: tuple[Any, Any, Any],
    workers: int | None,
) -> np.ndarray:
    """`placing` is the mode, the origin, and the axis or axes."""
    x, weight = operand(input), _as_weights(weights, convolve)
    if type(cval) is not float and x.dtype.kind != "c" and np.iscomplexobj(cval):
        error = ValueError if weight.dtype.kind == "c" else TypeError
        raise error("Cannot provide a complex-valued cval when the input is real")
    if not are_plain(placing):
        placing = plain_values(placing)
        describe = describe if are_plain(placing) else describe.__wrapped__
    own = describe(weight.shape, x.ndim, (x.dtype, weight.dtype), convolve, machine.active, *placing)
    is_complex, fill = own.is_complex, None
    if cval or type(cval) is not float:
        value = complex(cval) if is_complex else float(cval)
        fill = np.array([value]) if value and own.correlation.boundary == "constant" else None
    sums = target = out = _make_output(output, x, is_complex)
    if output is not None:
        if not out.dtype.isnative or np.may_share_memory(x, out) or np.may_share_memory(weight, out):
            sums = target = np.empty(out.shape, out.dtype.char)
        if not is_complex and target.dtype.kind == "c":
            target.imag, sums = 0, target.real
    if x.ndim == 0:
        x, sums = x[None], sums[None]
    run = own[broad_class(x.shape, own.least), fill is not None]
    run(x, weight[own.index], sums, thread_count(workers), fill)
    if target is not out:
        out[...] = target
    return out


def _listed_axes(axes: Any, rank: int) -> list[int]:
    given: Any = [axes] if np.isscalar(axes) else axes
    if not np.iterable(given):
        raise ValueError(f"axes must be an integer, iterable of integers, or None, not {axes!r}")
    listed = [operator.index(a) for a in given]
    if not all(-rank <= a < rank for a in listed):
        raise ValueError(f"specified axis is out of range: {listed} for {rank} dimensions")
    if len({a % rank for a in listed}) < len(listed):
        raise ValueError(f"axes must be unique, not {listed}")
    return [a % rank for a in listed]


@functools.lru_cache(maxsize=128, typed=True)
def _describe_nd(
    kernel: Shape, rank: int, types: Any, convolve: bool, on: Machine, mode: Any, origin: Any, axes: Any
) -> _Routes:
    listed = list(range(rank)) if axes is None else _listed_axes(axes, rank)
    if len(kernel) != len(listed):
        raise RuntimeError(f"weights.ndim ({len(kernel)}) must match len(axes) ({len(listed)})")
    if 0 in kernel:
        raise RuntimeError(f"no filter weights given: their shape is {kernel}")
    origins = tuple(map(operator.index, origin if np.iterable(origin) else [origin] * len(listed)))
    if len(origins) != len(listed):
        raise RuntimeError(f"sequence argument must have length equal to input rank: origin is {origin!r}")
    return _describe(kernel, listed, origins, rank, types, mode, convolve, Summation.nonzero_in_order, on)


@functools.lru_cache(maxsize=128, typed=True)
def _describe_1d(
    kernel: Shape, rank: int, types: Any, convolve: bool, on: Machine, mode: Any, origin: Any, axis: Any
) -> _Routes:
    if len(kernel) != 1 or 0 in kernel:
        raise RuntimeError(f"no filter weights given: they must be one row, not of shape {kernel}")
    if not -rank <= (axis := operator.index(axis)) < rank:
        raise np.exceptions.AxisError(axis, rank)
    origins = (operator.index(origin),)
    return _describe(kernel, [axis % rank], origins, rank, types, mode, convolve, Summation.along_line, on)


def correlate(
    input: ArrayLike,
    weights: ArrayLike,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    workers: int | None = None,
) -> np.ndarray:
    """Correlate an array with `weights`, which has one dimension for each of `axes` (all by default).

    The result has the shape of the input, and its type unless `output` gives a type or an array to fill.
    `mode` extends the input: "reflect", "mirror", "nearest", "wrap", or "constant" with `cval`. `origin`
    shifts the window. Weights that are exactly zero are skipped, and complex ones are conjugated.
    """
    return _filter(_describe_nd, False, input, weights, output, cval, (mode, origin, axes), workers)


def convolve(
    input: ArrayLike,
    weights: ArrayLike,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    workers: int | None = None,
) -> np.ndarray:
    """Convolve an array with `weights`. The arguments are those of `correlate`."""
    return _filter(_describe_nd, True, input, weights, output, cval, (mode, origin, axes), workers)


def correlate1d(
    input: ArrayLike,
    weights: ArrayLike,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    workers: int | None = None,
) -> np.ndarray:
    """Correlate each line along `axis` with one row of weights. Other arguments are those of `correlate`."""
    return _filter(_describe_1d, False, input, weights, output, cval, (mode, origin, axis), workers)


def convolve1d(
    input: ArrayLike,
    weights: ArrayLike,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    workers: int | None = None,
) -> np.ndarray:
    """Convolve each line along `axis` with one row of weights. Other arguments are those of `correlate`."""
    return _filter(_describe_1d, True, input, weights, output, cval, (mode, origin, axis), workers)
