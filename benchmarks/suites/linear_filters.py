"""The Gaussian family, derivatives and means of fastconv.ndimage beside SciPy and OpenCV."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from itertools import product
from typing import Any

import numpy as np

from benchmarks.case import Case, Suite, Trial, Way, error_against, installed, ready
from benchmarks.suites.rank_filters import noise

Shape = tuple[int, ...]
IMAGE, SMALL_IMAGE, VOLUME = (1100, 1500), (150, 203), (100, 110, 130)
ROWS = 4  # that are checked: they depend on few rows of the input


def opencvs(name: str, argument: Any, threads: int) -> Callable[[np.ndarray], np.ndarray]:
    import cv2

    cv2.setNumThreads(threads)
    border = cv2.BORDER_REFLECT
    if name == "uniform_filter":
        return lambda x: cv2.blur(x, (argument, argument), borderType=border)
    if name == "convolve":
        flipped = argument[::-1, ::-1].copy()
        return lambda x: cv2.filter2D(x, -1, flipped, borderType=border)
    width = 2 * int(4 * argument + 0.5) + 1  # as SciPy's
    return lambda x: cv2.GaussianBlur(x, (width, width), argument, borderType=border)


def trial(peer: str, name: str, shape: Shape, dtype: str, size: Any, exact: bool, threads: int) -> Trial:
    x, arguments = noise(shape, dtype), [] if size is None else [size]
    if name == "convolve":
        arguments = [noise((size, size), "float32") / size**2]
    ours, scipys = (getattr(import_module(f"{library}.ndimage"), name) for library in ("fastconv", "scipy"))
    peers = [("SciPy", ready(scipys, x, *arguments))]
    if peer == "OpenCV" and installed("cv2"):
        peers = [("OpenCV", ready(opencvs(name, arguments[0], threads), x))]
    truth = scipys(x[: ROWS + (size or 1) * (4 if "gaussian" in name else 1) + 1], *arguments)[:ROWS].astype(
        float
    )
    # OpenCV rounds integers once, where SciPy truncates them after each axis.
    tolerance = 2.5 / truth.max() if x.dtype.kind == "u" else 1e-5
    way = Way(ready(ours, x, *arguments, exact=exact))
    return Trial({name: way}, peers, error_against(truth, slice(ROWS)), tolerance)


def case(
    peer: str,
    name: str,
    shape: Shape,
    dtype: str,
    size: Any = None,
    exact: bool = True,
    target: float | None = None,
) -> Case:
    label = f"{name}{'' if size is None else f' {size}'}, {'x'.join(map(str, shape))}, {dtype}"
    return Case(label, partial(trial, peer, name, shape, dtype, size, exact), target=target)


def same_bits(seed: int) -> Iterator[Case]:
    for shape in IMAGE, VOLUME, SMALL_IMAGE:
        yield from (case("SciPy", "gaussian_filter", shape, "float32", sigma, target=1) for sigma in (1, 4))
        yield from (case("SciPy", name, shape, "float32", target=1) for name in ("sobel", "laplace"))
    yield case("SciPy", "gaussian_filter", IMAGE, "float32", 16, target=1)
    yield from (case("SciPy", "gaussian_filter", IMAGE, dtype, 2, target=1) for dtype in ("float64", "uint8"))
    for name in "gaussian_laplace", "gaussian_gradient_magnitude":
        yield case("SciPy", name, IMAGE, "float32", 2, target=1)
    yield from (case("SciPy", name, (9, 11), "float64", 1, target=1) for name in ("gaussian_filter", "sobel"))


def gaussians(sigmas: tuple[int, ...], exact: bool, seed: int) -> Iterator[Case]:
    for shape, sigma in [*product([IMAGE], sigmas), (SMALL_IMAGE, 2)]:
        yield case("OpenCV", "gaussian_filter", shape, "float32", sigma, exact, target=1)


def convolutions(seed: int) -> Iterator[Case]:
    for shape, size in (IMAGE, 15), (IMAGE, 31), (IMAGE, 51), (SMALL_IMAGE, 21):
        yield case("OpenCV", "convolve", shape, "float32", size, exact=False)


def means(peer: str, dtypes: tuple[str, ...], seed: int) -> Iterator[Case]:
    shape, sizes = (IMAGE, (3, 7, 15, 31)) if peer == "OpenCV" else (VOLUME, (3, 7, 15))
    yield from (case(peer, "uniform_filter", shape, dtype, size) for dtype, size in product(dtypes, sizes))
    if peer == "OpenCV":
        yield case(peer, "uniform_filter", SMALL_IMAGE, dtypes[0], 7)


def tiny_trial(name: str, argument: Any, length: int, threads: int) -> Trial:
    x = noise((length,), "float64")
    ours, scipys = (
        partial(getattr(import_module(f"{library}.ndimage"), name), x, argument, output=np.empty_like(x))
        for library in ("fastconv", "scipy")
    )
    return Trial({name: Way(ready(ours))}, [("SciPy", ready(scipys))], error_against(scipys().copy()))


def tiny_lines(seed: int) -> Iterator[Case]:
    calls = {"correlate1d": np.array([1.0, 2, 4]), "uniform_filter1d": 3, "maximum_filter1d": 3}
    for (name, argument), length in product(calls.items(), (12, 500, 2900)):
        yield Case(f"{name}, {length} values", partial(tiny_trial, name, argument, length), target=1)


SUITES = [
    Suite("separable", "Gaussians and derivatives against SciPy, to the bit", same_bits, mean_target=8),
    Suite("gaussian", "gaussian_filter against OpenCV", partial(gaussians, (1, 2, 4, 16), True)),
    Suite(
        "gaussian-fast",
        "gaussian_filter with exact=False against OpenCV",
        partial(gaussians, (1, 2, 4, 8, 16, 25), False),
        mean_target=4,
    ),
    Suite("ndimage-fast", "ndimage.convolve with exact=False against OpenCV", convolutions, mean_target=3),
    Suite("uniform", "uniform_filter against OpenCV", partial(means, "OpenCV", ("float32",)), mean_target=2),
    Suite(
        "uniform-int",
        "uniform_filter of integers against OpenCV",
        partial(means, "OpenCV", ("uint8", "uint16")),
        mean_target=1,
    ),
    Suite(
        "uniform-3d",
        "uniform_filter of volumes against SciPy",
        partial(means, "SciPy", ("float32", "uint16")),
        mean_target=15,
    ),
    Suite("lines-tiny", "Filters of short lines into an output, against SciPy", tiny_lines, (1,)),
]
