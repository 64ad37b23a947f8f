"""convolve, correlate and their one-dimensional forms."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._conv.rows import Summation
from fastconv._core import machine
from fastconv._core.arrays import Shape
from fastconv._core.dtypes import FLOAT64, is_real
from fastconv._core.machine import Machine
from fastconv._core.size_classes import broad_class
from fastconv._core.window import Window
from fastconv._dropin import routes
from fastconv._dropin.correlation import Axis, Correlation, Run, operand
from fastconv.ndimage import _tiny
from fastconv.ndimage._arguments import (
    boundary_name,
    cacheable,
    check_type,
    for_each_axis,
    listed_axes,
    make_output,
    one_axis,
    placed_window,
    safe_target,
)
from fastconv.ndimage._inexact import sum_quickly
from fastconv.runtime import thread_count

_COMPLEX128 = np.dtype(np.complex128)


def _as_weights(weights: ArrayLike, convolve: bool) -> np.ndarray:
    """The weights as a correlation multiplies by them, though not yet reversed."""
    array = operand(weights)
    if array.dtype.kind != "c":
        return array if is_real(array.dtype) else array.astype(FLOAT64)
    return (array if convolve else array.conj()).astype(_COMPLEX128, copy=False)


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
    boundary = boundary_name(mode)
    check_type(types[0], "input")
    windows, index = [Window()] * max(rank, 1), [None] * max(rank, 1)
    for axis, k in zip(sorted(axes), kernel, strict=True):
        origin = origins[axis if len(axes) == rank else axes.index(axis)]
        windows[axis] = placed_window(k, origin, convolve)
        index[axis] = slice(None, None, -1 if convolve else 1)  # type: ignore[call-overload]
    is_complex = "c" in (types[0].kind, types[1].kind)
    sum_type = _COMPLEX128 if is_complex else FLOAT64
    correlation = Correlation(on, (), *types, sum_type, boundary, summation=summation)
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
    exact: bool,
) -> np.ndarray:
    """`placing` is the mode, the origin, and the axis or axes."""
    x, weight = operand(input), _as_weights(weights, convolve)
    if type(cval) is not float and x.dtype.kind != "c" and np.iscomplexobj(cval):
        error = ValueError if weight.dtype.kind == "c" else TypeError
        raise error("Cannot provide a complex-valued cval when the input is real")
    describe, placing = cacheable(describe, placing)
    own = describe(weight.shape, x.ndim, (x.dtype, weight.dtype), convolve, machine.active, *placing)
    is_complex, fill = own.is_complex, None
    if type(cval) is not float or cval:
        value = complex(cval) if is_complex else float(cval)
        fill = np.array([value]) if value and own.correlation.boundary == "constant" else None
    sums = target = out = make_output(output, x, is_complex)
    if output is not None:
        sums = target = safe_target(out, x, weight)
        if not is_complex and target.dtype.kind == "c":
            target.imag, sums = 0, target.real
    if x.ndim == 0:
        x, sums = x[None], sums[None]
    weight, threads = weight[own.index], thread_count(workers)
    if exact or not sum_quickly(own.correlation, own.windows, x, weight, sums, threads, fill):
        own[broad_class(x.shape, own.least), fill is not None](x, weight, sums, threads, fill)
    if target is not out:
        out[...] = target
    return out


@functools.lru_cache(maxsize=128, typed=True)
def _describe_nd(
    kernel: Shape, rank: int, types: Any, convolve: bool, on: Machine, mode: Any, origin: Any, axes: Any
) -> _Routes:
    listed = listed_axes(axes, rank)
    if len(kernel) != len(listed):
        raise RuntimeError(f"weights.ndim ({len(kernel)}) must match len(axes) ({len(listed)})")
    if 0 in kernel:
        raise RuntimeError(f"no filter weights given: their shape is {kernel}")
    origins = for_each_axis(origin, len(listed), "origin")
    return _describe(kernel, listed, origins, rank, types, mode, convolve, Summation.nonzero_in_order, on)


@functools.lru_cache(maxsize=128, typed=True)
def _describe_1d(
    kernel: Shape, rank: int, types: Any, convolve: bool, on: Machine, mode: Any, origin: Any, axis: Any
) -> _Routes:
    if len(kernel) != 1 or 0 in kernel:
        raise RuntimeError(f"no filter weights given: they must be one row, not of shape {kernel}")
    axes = [one_axis(axis, rank)]
    return _describe(kernel, axes, (origin,), rank, types, mode, convolve, Summation.along_line, on)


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
    exact: bool = True,
) -> np.ndarray:
    """Correlate an array with `weights`, which has one dimension for each of `axes` (all by default).

    The result has the shape of the input, and its type unless `output` gives a type or an array to fill.
    `mode` extends the input: "reflect", "mirror", "nearest", "wrap", or "constant" with `cval`. `origin`
    shifts the window. Weights that are exactly zero are skipped, and complex ones are conjugated.
    `exact=False` gives up SciPy's last bits, and the skipping, for float32 sums and FFT tiles.
    """
    return _filter(_describe_nd, False, input, weights, output, cval, (mode, origin, axes), workers, exact)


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
    exact: bool = True,
) -> np.ndarray:
    """Convolve an array with `weights`. The arguments are those of `correlate`."""
    return _filter(_describe_nd, True, input, weights, output, cval, (mode, origin, axes), workers, exact)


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
    exact: bool = True,
) -> np.ndarray:
    """Correlate each line along `axis` with one row of weights. Other arguments are those of `correlate`."""
    tiny = _tiny.filter_tiny(
        _tiny.CORRELATE,
        machine.active,
        input,
        weights,
        axis,
        output,
        mode,
        cval,
        origin,
        workers,
        _tiny.ONE_AXIS,
    )
    if tiny is not None:
        return tiny
    return _filter(_describe_1d, False, input, weights, output, cval, (mode, origin, axis), workers, exact)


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
    exact: bool = True,
) -> np.ndarray:
    """Convolve each line along `axis` with one row of weights. Other arguments are those of `correlate`."""
    tiny = _tiny.filter_tiny(
        _tiny.CONVOLVE,
        machine.active,
        input,
        weights,
        axis,
        output,
        mode,
        cval,
        origin,
        workers,
        _tiny.ONE_AXIS,
    )
    if tiny is not None:
        return tiny
    return _filter(_describe_1d, True, input, weights, output, cval, (mode, origin, axis), workers, exact)
