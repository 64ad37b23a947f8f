"""The Gaussian filter, and the derivatives that are built on it."""

from __future__ import annotations

import functools
import numbers
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core import machine
from fastconv.ndimage import _tiny
from fastconv.ndimage._arguments import for_each_axis, listed_axes, one_axis
from fastconv.ndimage._separable import Chain, Separable, Taps, along, apply, weighted

_LEAST_SIGMA = 1e-15  # an axis with no more is left alone


@functools.lru_cache(maxsize=128, typed=True)
def _sampled(sigma: Any, order: int, radius: int) -> Taps:
    """Each operation rounds as SciPy's does, so `sigma` keeps its own type."""
    if order < 0:
        raise ValueError(f"order must be non-negative, not {order}")
    variance, places = sigma * sigma, np.arange(-radius, radius + 1)
    bell = np.exp(-0.5 / variance * (places * places))
    bell /= bell.sum()
    if order:
        # A derivative is the bell times a polynomial p, and the next one has p' - p x / variance.
        powers = np.arange(order + 1)
        derive, factors = np.zeros((order + 1, order + 1)), np.zeros(order + 1)
        derive[powers[:-1], powers[1:]] = powers[1:]
        derive[powers[1:], powers[:-1]] = np.float64(1) / -variance
        factors[0] = 1
        for _ in range(order):
            factors = derive.dot(factors)
        bell = bell * np.power(places[:, None], powers).dot(factors)
    return weighted(bell[::-1])


def _taps(sigma: Any, order: Any, truncate: Any, radius: Any) -> Taps:
    reach = int(truncate * float(sigma) + 0.5)
    radius = reach if radius is None else radius
    if not isinstance(radius, (int, numbers.Integral)) or radius < 0:
        raise ValueError(f"Radius must be a nonnegative integer, not {radius!r}")
    hashable = isinstance(sigma, (float, int, np.generic)) and isinstance(order, (int, np.generic))
    return (_sampled if hashable else _sampled.__wrapped__)(sigma, order, int(radius))


def _chain(
    axes: list[int], sigma: Any, order: Any, mode: Any, truncate: Any = 4.0, radius: Any = None
) -> Chain:
    given = {"sigma": sigma, "order": order, "radius": radius, "mode": mode}
    rows = zip(axes, *[for_each_axis(value, len(axes), name) for name, value in given.items()], strict=True)
    return tuple([along(a, _taps(s, o, truncate, r), m) for a, s, o, r, m in rows if s > _LEAST_SIGMA])


@functools.lru_cache(maxsize=128, typed=True)
def _describe_1d(
    rank: int, axis: Any, sigma: Any, order: Any, mode: Any, truncate: Any, radius: Any
) -> Separable:
    taps = _taps(sigma, order, truncate, radius)
    return Separable((along(one_axis(axis, rank), taps, mode),))


@functools.lru_cache(maxsize=128, typed=True)
def _describe_nd(rank: int, axes: Any, *arguments: Any) -> Separable:
    return Separable(_chain(listed_axes(axes, rank), *arguments))


@functools.lru_cache(maxsize=128, typed=True)
def _describe_derivatives(
    rank: int, order: int, axes: Any, sigma: Any, mode: Any, truncate: Any, radius: Any
) -> Separable:
    """As in SciPy, each of `axes` gives its mode to a whole chain, and only a Laplacian skips the others."""
    listed, every = listed_axes(axes, rank), list(range(rank))
    if order == 2:
        sigma = for_each_axis(sigma, len(listed), "sigma")
        if len(listed) < rank:
            sigma = [sigma[listed.index(a)] if a in listed else 0 for a in every]
    chains = [
        _chain(every, sigma, [order * (a == axis) for a in every], own_mode, truncate, radius)
        for axis, own_mode in zip(listed, for_each_axis(mode, len(listed), "mode"), strict=True)
    ]
    return Separable(*chains, norm=order == 1)


def _extent(truncate: Any = 4.0, radius: Any = None) -> tuple[Any, Any]:
    return truncate, radius


def gaussian_filter(
    input: ArrayLike,
    sigma: Any,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: Any = None,
    axes: Any = None,
    workers: int | None = None,
    exact: bool = True,
) -> np.ndarray:
    """Blur along each of `axes` (all by default) with a Gaussian, or with its derivative of some `order`.

    The weights reach `truncate` times `sigma` to each side, unless `radius` says how far. `sigma`, `order`,
    `mode` and `radius` are one value, or one for each axis. Other arguments are those of `correlate`.
    """
    arguments = axes, sigma, order, mode, truncate, radius
    return apply(_describe_nd, arguments, input, output, cval, workers, exact)


def gaussian_filter1d(
    input: ArrayLike,
    sigma: float,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
    workers: int | None = None,
    exact: bool = True,
) -> np.ndarray:
    """`gaussian_filter` along one axis."""
    if type(input) is np.ndarray and input.size <= _tiny.ONE_AXIS:
        tiny = _tiny.filter_tiny(
            _tiny.CORRELATE,
            machine.active,
            input,
            _taps(sigma, order, truncate, radius).weights,
            axis,
            output,
            mode,
            cval,
            0,
            workers,
            _tiny.ONE_AXIS,
        )
        if tiny is not None:
            return tiny
    arguments = axis, sigma, order, mode, truncate, radius
    return apply(_describe_1d, arguments, input, output, cval, workers, exact, True)


def gaussian_laplace(
    input: ArrayLike,
    sigma: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: complex = 0.0,
    *,
    axes: Any = None,
    workers: int | None = None,
    exact: bool = True,
    **kwargs: Any,
) -> np.ndarray:
    """The sum of the Gaussian second derivatives along `axes`. It also takes `truncate` and `radius`."""
    arguments = 2, axes, sigma, mode, *_extent(**kwargs)
    return apply(_describe_derivatives, arguments, input, output, cval, workers, exact)


def gaussian_gradient_magnitude(
    input: ArrayLike,
    sigma: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: complex = 0.0,
    *,
    axes: Any = None,
    workers: int | None = None,
    exact: bool = True,
    **kwargs: Any,
) -> np.ndarray:
    """The norm of the Gaussian first derivatives along `axes`. It also takes `truncate` and `radius`."""
    arguments = 1, axes, sigma, mode, *_extent(**kwargs)
    return apply(_describe_derivatives, arguments, input, output, cval, workers, exact)
