"""fastconv.signal and fastconv.ndimage beside SciPy, NumPy and OpenCV."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from itertools import product
from typing import Any

import numpy as np

from benchmarks.case import Case, Setup, Suite, Trial, Way, error_against, installed, ready

Shape = tuple[int, ...]
Peers = Iterator[tuple[str, Setup]]
FLOATS = ("float32", "float64")


def operands(shape: Shape, kernel: Shape, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.random(shape, dtype), rng.standard_normal(kernel, dtype)


def label(shape: Shape, kernel: Shape, dtype: str) -> str:
    return f"{'x'.join(map(str, shape))} by {'x'.join(map(str, kernel))}, {dtype}"


def function(library: str, name: str) -> Callable[..., np.ndarray]:
    module, _, attribute = name.partition(".")
    return getattr(import_module(f"{library}.{module}"), attribute)


def leading_rows_error(call: Callable[..., Any], x: np.ndarray, kernel: np.ndarray) -> Callable[[Any], float]:
    """Check the first rows against float64: they depend on few rows of a large input."""
    rows = min(len(x), 16 if x.ndim > 1 else 4096)
    truth = call(x[: rows + len(kernel)].astype(float), kernel.astype(float))
    return error_against(truth[:rows], slice(rows))


def same_call_trial(name: str, shape: Shape, kernel_shape: Shape, dtype: str, threads: int) -> Trial:
    x, kernel = operands(shape, kernel_shape, dtype)
    options = {"mode": "same"} if name.startswith("signal") else {}
    ours, theirs = (partial(function(library, name), **options) for library in ("fastconv", "scipy"))
    peers = [("SciPy", ready(theirs, x, kernel))]
    return Trial({name: Way(ready(ours, x, kernel))}, peers, leading_rows_error(theirs, x, kernel))


def same_calls(names: tuple[str, ...], seed: int) -> Iterator[Case]:
    grid = product((64, 256, 1024, 4096), (3, 7, 15), FLOATS)
    for index, (size, taps, dtype) in enumerate(grid):
        name = names[(index + index // 2) % len(names)]  # each name meets both types
        shapes = (size, size), (taps, taps), dtype
        yield Case(f"{name}, {label(*shapes)}", partial(same_call_trial, name, *shapes))


def fastest_peers(x: np.ndarray, kernel: np.ndarray, **axes: int) -> Peers:
    """Every way that OpenCV, NumPy and SciPy offer to convolve in mode "same"."""
    from scipy import ndimage, signal

    if x.ndim == 2 and not axes and installed("cv2"):
        import cv2

        cv2.setNumThreads(1)
        flipped, border = kernel[::-1, ::-1].copy(), {"borderType": cv2.BORDER_CONSTANT}
        yield "OpenCV", ready(cv2.filter2D, x, -1, flipped, **border)
        left, values, right = np.linalg.svd(flipped)
        if values[1] < 1e-6 * values[0]:
            yield "OpenCV", ready(cv2.sepFilter2D, x, -1, right[0] * values[0], left[:, 0].copy(), **border)
    yield "SciPy", ready(signal.fftconvolve, x, kernel, "same", **axes)
    if x.size <= 2**22 or axes:  # on a large image, overlap-add is the slower of the two
        yield "SciPy", ready(signal.oaconvolve, x, kernel, "same", **axes)
    if x.ndim == 1:
        yield "NumPy", ready(np.convolve, x, kernel, "same")
    elif axes:
        yield "NumPy", ready(lambda: np.stack([np.convolve(row, kernel[0], "same") for row in x]))
    if kernel.size <= 27 and all(size % 2 for size in kernel.shape) and (x.ndim != 2 or axes):
        yield "SciPy", ready(ndimage.convolve, x, kernel, mode="constant")


def fastest_trial(x: np.ndarray, kernel: np.ndarray, **axes: int) -> Trial:
    name = "fftconvolve" if axes else "convolve"
    ours = ready(function("fastconv", f"signal.{name}"), x, kernel, "same", **axes)
    exact = partial(function("scipy", "signal.fftconvolve"), mode="same", **axes)
    return Trial({name: Way(ours)}, fastest_peers(x, kernel, **axes), leading_rows_error(exact, x, kernel))


def fastest_case(shape: Shape, kernel: Shape, dtype: str, target: float | None = None, **axes: int) -> Case:
    name = label(shape, kernel, dtype) + (", along the last axis" if axes else "")
    return Case(name, lambda threads: fastest_trial(*operands(shape, kernel, dtype), **axes), target=target)


def images(seed: int) -> Iterator[Case]:
    kernels = {64: (3, 8, 31), 256: (5, 15, 63), 1024: (3, 7, 11, 31, 255), 2048: (63,), 4096: (3, 21)}
    for size, dtype in product(kernels, FLOATS):
        yield from (fastest_case((size, size), (taps, taps), dtype, 1) for taps in kernels[size])


def signals_and_volumes(seed: int) -> Iterator[Case]:
    yield from (fastest_case((1_000_000,), (taps,), "float64") for taps in (15, 127, 4095))
    yield from (fastest_case((232_523,), (5,), dtype) for dtype in FLOATS)
    yield fastest_case((10_000,), (1001,), "float32")
    yield fastest_case((1000, 20_000), (1, 150), "float64", axes=1)
    yield fastest_case((256, 4096), (1, 15), "float32", axes=1)
    yield from (fastest_case((128,) * 3, (taps,) * 3, "float32") for taps in (5, 21))
    yield fastest_case((51, 52, 55), (11, 9, 13), "float64")


def astronomy_trial(threads: int) -> Trial:
    """A transform would smear the NaNs, so SciPy's fast way is to zero them and put them back."""
    from scipy import ndimage, signal

    x, kernel = operands((256, 256), (51, 49), "float64")
    x[(40, 200, 210), (30, 100, 220)] = np.nan
    x = x.astype(">f8")

    def patched() -> np.ndarray:
        missing = np.isnan(x)
        result = signal.fftconvolve(np.where(missing, 0, x), kernel, "same")
        result[ndimage.maximum_filter(missing, kernel.shape, mode="constant")] = np.nan
        return result

    ours = Way(ready(function("fastconv", "signal.convolve"), x, kernel, "same"))
    error = leading_rows_error(partial(signal.convolve2d, mode="same"), x, kernel)
    return Trial({"convolve": ours}, [("SciPy", ready(patched))], error)


def raster_trial(threads: int) -> Trial:
    x, taps = operands((2048, 8192), (2, 25), "float32")
    return fastest_trial(x, np.outer(*taps))


def awkward(seed: int) -> Iterator[Case]:
    yield Case("Astronomy", astronomy_trial, "256x256 big-endian with NaNs by 51x49", 1)
    yield Case("Raster", raster_trial, "2048x8192 float32 by a rank-one 25x25", 1)
    for name in ("signal.convolve2d", "signal.convolve", "ndimage.convolve"):
        yield Case(f"Tiny {name}", partial(same_call_trial, name, (3, 3), (3, 3), "float64"), "3x3 by 3x3", 1)


SUITES = [
    Suite(
        "convolve2d",
        "convolve2d and correlate2d against the same SciPy call",
        partial(same_calls, ("signal.convolve2d", "signal.correlate2d")),
        (1,),
        mean_target=50,
    ),
    Suite(
        "ndimage",
        "ndimage.convolve against the same SciPy call",
        partial(same_calls, ("ndimage.convolve",)),
        (1,),
        mean_target=20,
    ),
    Suite("convolve", "convolve against OpenCV and SciPy's FFT", images, (1,), mean_target=2),
    Suite(
        "signals", "1-D, 3-D and batches against NumPy and SciPy", signals_and_volumes, (1,), mean_target=3
    ),
    Suite("awkward", "NaNs, a separable kernel and tiny arrays", awkward, (1,)),
]
