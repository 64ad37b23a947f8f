"""Drop-in replacements for the convolutions of `scipy.ndimage`.

They take SciPy's arguments and add the same float64 terms in the same order, so results that are truncated
to integers agree too. Each also takes `workers`, the number of threads for the call: None is the library's
setting, and -1 is every usable core.
"""

from __future__ import annotations

import functools
import operator
import warnings
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._arrays import empty_result
from fastconv._dropin import routes
from fastconv._dropin.job import LARGE_RESULT, Job, Run, Span, operand
from fastconv._extension import kernels
from fastconv._rows import Summation
from fastconv.runtime import thread_count

__all__ = ["convolve", "convolve1d", "correlate", "correlate1d"]

Shape = tuple[int, ...]

_FLOAT64, _COMPLEX128 = np.dtype(np.float64), np.dtype(np.complex128)
_BOUNDARIES = {
    **{name: name for name in ("reflect", "constant", "nearest", "mirror", "wrap")},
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
        return array.astype(_FLOAT64, copy=False)
    return (array if convolve else array.conj()).astype(_COMPLEX128, copy=False)


def _check_cval(cval: Any, x: np.ndarray, weight: np.ndarray) -> None:
    if type(cval) is not float and x.dtype.kind != "c" and np.iscomplexobj(cval):
        error = ValueError if weight.dtype.kind == "c" else TypeError
        raise error("Cannot provide a complex-valued cval when the input is real")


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


@functools.lru_cache(maxsize=128)
def _plan(
    shape: Shape,
    kernel: Shape,
    x_type: np.dtype,
    weight_type: np.dtype,
    origins: Shape,
    boundary: str,
    filled: bool,
    convolve: bool,
    summation: Summation,
    isa: int,
) -> Run:
    spans = []
    for n, k, origin in zip(shape, kernel, origins, strict=True):
        before = (k - 1) // 2 - origin if convolve else k // 2 + origin
        if not 0 <= before < k:
            raise ValueError(f"Invalid origin {origin}: {k} weights allow {-(k // 2)} to {(k - 1) // 2}")
        spans.append(Span(n, k, n, before))
    sum_type = _COMPLEX128 if "c" in (x_type.kind, weight_type.kind) else _FLOAT64
    job = Job(tuple(spans), x_type, weight_type, sum_type, boundary, filled, summation=summation)
    return routes.plan(job).run


def _filter(
    x: np.ndarray,
    weight: np.ndarray,
    output: Any,
    mode: Any,
    cval: Any,
    origins: Shape,
    convolve: bool,
    summation: Summation,
    workers: int | None,
) -> np.ndarray:
    """`weight` has the rank of `x`, and is already reversed for a convolution."""
    if not isinstance(mode, str) or mode not in _BOUNDARIES:
        raise RuntimeError(f"boundary mode not supported: {mode!r} is none of {', '.join(_BOUNDARIES)}")
    _check_type(x.dtype, "input")
    boundary, is_complex = _BOUNDARIES[mode], x.dtype.kind == "c" or weight.dtype.kind == "c"
    value = complex(cval) if is_complex else float(cval)
    fill = np.array([value]) if value and boundary == "constant" else None
    out = _make_output(output, x, is_complex)
    target = out
    if output is not None and (
        not out.dtype.isnative or np.may_share_memory(x, out) or np.may_share_memory(weight, out)
    ):
        target = np.empty(out.shape, out.dtype.char)
    sums = target
    if not is_complex and output is not None and target.dtype.kind == "c":
        target.imag, sums = 0, target.real
    if x.ndim == 0:
        x, weight, sums, origins = x[None], weight[None], sums[None], (0,)
    run = _plan(
        x.shape,
        weight.shape,
        x.dtype,
        weight.dtype,
        origins,
        boundary,
        fill is not None,
        convolve,
        summation,
        kernels.get_isa(),
    )
    run(x, weight, sums, thread_count(workers), fill)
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


def _spread(values: Shape, axes: list[int], rank: int, elsewhere: int) -> Shape:
    return tuple(values[axes.index(a)] if a in axes else elsewhere for a in range(rank))


def _filter_nd(
    input: ArrayLike,
    weights: ArrayLike,
    output: Any,
    mode: Any,
    cval: Any,
    origin: Any,
    axes: Any,
    convolve: bool,
    workers: int | None,
) -> np.ndarray:
    x, weight = operand(input), _as_weights(weights, convolve)
    _check_cval(cval, x, weight)
    listed = None if axes is None else _listed_axes(axes, x.ndim)
    count = x.ndim if listed is None else len(listed)
    if weight.ndim != count:
        raise RuntimeError(f"weights.ndim ({weight.ndim}) must match len(axes) ({count})")
    if weight.size == 0:
        raise RuntimeError(f"no filter weights given: their shape is {weight.shape}")
    if type(origin) is not int and np.iterable(origin):
        origins = tuple(map(operator.index, origin))
    else:
        origins = (operator.index(origin),) * count
    if len(origins) != count:
        raise RuntimeError(f"sequence argument must have length equal to input rank: origin is {origin!r}")
    if convolve and count:
        weight = weight[(slice(None, None, -1),) * count]
    if listed is not None and count < x.ndim:
        # As in SciPy, the weights follow the axes of the array, and the origins follow the list.
        weight = weight.reshape(_spread(weight.shape, sorted(listed), x.ndim, 1))
        origins = _spread(origins, listed, x.ndim, 0)
    return _filter(x, weight, output, mode, cval, origins, convolve, Summation.NONZERO_IN_ORDER, workers)


def _filter_1d(
    input: ArrayLike,
    weights: ArrayLike,
    axis: int,
    output: Any,
    mode: Any,
    cval: Any,
    origin: int,
    convolve: bool,
    workers: int | None,
) -> np.ndarray:
    x, weight = operand(input), _as_weights(weights, convolve)
    _check_cval(cval, x, weight)
    if weight.ndim != 1 or weight.size == 0:
        raise RuntimeError(f"no filter weights given: they must be one row, not of shape {weight.shape}")
    if not -x.ndim <= operator.index(axis) < x.ndim:
        raise np.exceptions.AxisError(axis, x.ndim)
    axes = [axis % x.ndim]
    weight = (weight[::-1] if convolve else weight).reshape(_spread(weight.shape, axes, x.ndim, 1))
    origins = _spread((operator.index(origin),), axes, x.ndim, 0)
    return _filter(x, weight, output, mode, cval, origins, convolve, Summation.ALONG_LINE, workers)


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
    return _filter_nd(input, weights, output, mode, cval, origin, axes, False, workers)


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
    return _filter_nd(input, weights, output, mode, cval, origin, axes, True, workers)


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
    return _filter_1d(input, weights, axis, output, mode, cval, origin, False, workers)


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
    return _filter_1d(input, weights, axis, output, mode, cval, origin, True, workers)
