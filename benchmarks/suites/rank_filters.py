"""Extremes, morphology and medians beside SciPy and OpenCV."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from itertools import product
from typing import Any

import numpy as np

import fastconv
from benchmarks.case import Case, Suite, Trial, Way, error_against, installed, ready

Shape = tuple[int, ...]
IMAGE, SMALL_IMAGE, VOLUME = (1500, 2000), (150, 203), (100, 110, 130)


def noise(shape: Shape, dtype: str) -> np.ndarray:
    values = np.random.default_rng(0).random(shape, np.float32)
    if dtype == "bool":
        return values < 0.7
    return (values * (1 if dtype.startswith("float") else np.iinfo(dtype).max)).astype(dtype)


def window(name: str, rank: int) -> np.ndarray:
    """Such as "box 5" or "disk 7", by its width."""
    kind, width = name.split()
    squares = np.square(np.indices((int(width),) * rank) - int(width) // 2).sum(axis=0)
    return squares <= (np.inf if kind == "box" else (int(width) // 2) ** 2)


def ours_and_scipys(name: str, footprint: np.ndarray) -> list[Callable[..., np.ndarray]]:
    options: dict[str, Any] = {"footprint": footprint, "mode": "nearest"}
    if name.startswith("binary"):
        options = {"structure": footprint}
    return [
        partial(getattr(import_module(f"{lib}.ndimage"), name), **options) for lib in ("fastconv", "scipy")
    ]


def trial(peer: str, name: str, shape: Shape, shaped: str, dtype: str, threads: int) -> Trial:
    x, footprint = noise(shape, dtype), window(shaped, len(shape))
    ours, scipys = ours_and_scipys(name, footprint)
    peers = [("SciPy", ready(scipys, x))]
    if peer == "OpenCV" and installed("cv2"):
        import cv2

        cv2.setNumThreads(threads)
        if name == "median_filter":
            peers = [("OpenCV", ready(cv2.medianBlur, x, len(footprint)))]
        else:
            call = cv2.dilate if name == "maximum_filter" else cv2.erode
            peers = [("OpenCV", ready(call, x, footprint.astype(np.uint8)))]
    rows = min(len(x), 4)  # they depend on few rows of the input
    truth = scipys(x[: rows + len(footprint)])[:rows]
    return Trial({name: Way(ready(ours, x))}, peers, error_against(truth.astype(float), slice(rows)), 1e-12)


def case(peer: str, name: str, shape: Shape, shaped: str, dtype: str, target: float | None = None) -> Case:
    label = f"{name}, {'x'.join(map(str, shape))} by {shaped}, {dtype}"
    return Case(label, partial(trial, peer, name, shape, shaped, dtype), target=target)


def extremes(dtypes: tuple[str, ...], seed: int) -> Iterator[Case]:
    windows = "box 3", "box 7", "box 15", "box 31", "disk 3", "disk 7", "disk 15"
    for index, (dtype, shaped) in enumerate(product(dtypes, windows)):
        yield case("OpenCV", ("maximum_filter", "minimum_filter")[index % 2], IMAGE, shaped, dtype)
    for dtype, shaped in product(dtypes, ("box 7", "disk 11")):
        yield case("OpenCV", "maximum_filter", SMALL_IMAGE, shaped, dtype)


def volumes(seed: int) -> Iterator[Case]:
    yield case("SciPy", "maximum_filter", VOLUME, "box 3", "float32")
    yield case("SciPy", "minimum_filter", VOLUME, "box 15", "float32")
    yield case("SciPy", "grey_opening", VOLUME, "box 3", "uint16")
    yield case("SciPy", "grey_dilation", VOLUME, "disk 5", "float32")
    yield case("SciPy", "binary_dilation", VOLUME, "disk 3", "bool")
    yield case("SciPy", "binary_erosion", VOLUME, "disk 7", "bool")
    yield case("SciPy", "maximum_filter", (20, 21, 22), "box 5", "float64")


def medians(seed: int) -> Iterator[Case]:
    for dtype in "float32", "uint16":
        for width in 3, 5, 7, 9, 15:
            shape = (500, 700) if width < 7 else SMALL_IMAGE
            yield case("SciPy", "median_filter", shape, f"box {width}", dtype, 50)
        yield case("SciPy", "median_filter", SMALL_IMAGE, "disk 11", dtype, 50)
        yield case("SciPy", "median_filter", (40, 50, 130), "box 3", dtype, 50)


def small_medians(seed: int) -> Iterator[Case]:
    for dtype, (width, target) in product(("float32", "uint16"), ((3, 1), (5, 2))):
        yield case("OpenCV", "median_filter", IMAGE, f"box {width}", dtype, target)


def block_trial(size: int, threads: int) -> Trial:
    x = noise((600, 840), "float32")
    blocks = x.reshape(len(x) // size, size, -1, size)
    ours = Way(ready(fastconv.block_reduce, x, size, np.median))
    return Trial(
        {"block_reduce": ours},
        [("NumPy", ready(np.median, blocks, (1, 3)))],
        error_against(np.median(blocks, (1, 3))),
    )


def others(seed: int) -> Iterator[Case]:
    for name in "maximum_filter", "median_filter":
        yield case("SciPy", name, (5, 7), "box 3", "float64", 1)
    for width in 9, 101:
        yield case("SciPy", "median_filter", (100_000,), f"box {width}", "float64", 1)
    for size in 3, 8:
        yield Case(f"Medians of {size}x{size} blocks, 600x840", partial(block_trial, size), target=1)


SUITES = [
    Suite(
        "extremes",
        "Maxima and minima of float32 against OpenCV",
        partial(extremes, ("float32",)),
        mean_target=2,
    ),
    Suite(
        "extremes-int",
        "Maxima and minima of 8 and 16 bits against OpenCV",
        partial(extremes, ("uint8", "uint16")),
        mean_target=1,
    ),
    Suite("extremes-3d", "Extremes and morphology of volumes against SciPy", volumes, mean_target=15),
    Suite("medians", "median_filter against SciPy", medians, mean_target=200),
    Suite("medians-small", "3x3 and 5x5 medians against OpenCV", small_medians),
    Suite("ranks-other", "Extremes and medians of tiny arrays, signals and blocks", others, (1,)),
]
