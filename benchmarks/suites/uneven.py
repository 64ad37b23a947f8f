"""Data that is not evenly scaled, beside the call that it replaces. The floor is clean data of its shape."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

import fastconv as fc
from benchmarks.case import Case, Suite, Trial, Way, installed, ready
from benchmarks.layer import Layer
from benchmarks.peers.layers import torch_layer
from benchmarks.suites.layers import HEADLINE

Spoil = Callable[[np.ndarray], np.ndarray]


def radii(x: np.ndarray) -> np.ndarray:
    """From the middle of the picture, as a share of its side."""
    axes = np.ix_(*(np.linspace(-0.5, 0.5, n) for n in x.shape[-2:]))
    return np.sqrt(sum(axis**2 for axis in axes))


def stars(x: np.ndarray) -> np.ndarray:
    """One in 4,000 pixels, up to 1e7 times the sky, with wings."""
    rng, sky = np.random.default_rng(0), 1 + x / 10
    wings = (1 + np.add.outer(*[np.arange(-15, 16) ** 2] * 2) / 4) ** -3.0
    for picture in sky.reshape(-1, *x.shape[-2:]):
        for top, left in rng.integers(0, np.subtract(picture.shape, 31), (1 + picture.size // 4000, 2)):
            picture[top : top + 31, left : left + 31] += 10 ** rng.uniform(1, 7) * wings
    return sky


def sparse(share: float, value: float, x: np.ndarray) -> np.ndarray:
    return np.where(np.random.default_rng(0).random(x.shape) < share, value, x)


SPOILS: dict[str, Spoil] = {
    "stars": stars,
    "a decay of 1e-12": lambda x: x * 1e-12 ** (radii(x) / radii(x).max()),
    "probability tails": lambda x: x * 0 + np.exp(-120 * radii(x) ** 2),
    "a mask": lambda x: x * 0 + (radii(x) < 0.3),
    "silence": lambda x: x * np.where(radii(x) % 0.2 < 0.1, 1, 1e-12),
    "no data": lambda x: np.where(radii(x) > 0.4, -999999, x),
    "a black border": lambda x: x * (radii(x) < 0.45),
    "an offset": lambda x: x + 6.371e6,
    "counts above 1e-12": lambda x: np.random.default_rng(0).poisson(0.1, x.shape) + 1e-12,
    "values near 1e31": lambda x: (1 + x) * 1e31,
    "hot pixels": partial(sparse, 3e-4, 1e9),
    "30 % NaN": partial(sparse, 0.3, np.nan),
    "a few NaN": partial(sparse, 3e-4, np.nan),
    "a region of -inf": lambda x: np.where(radii(x) < 0.3, -np.inf, x),
    "weights near 1e-35": lambda x: x,
}
LAYERS = {
    "Headline": replace(HEADLINE, batch=(4, 3, 64, 64)),
    "16 9x9": Layer((1, 1, 500, 500), 16, 9),
    "64 3x3": Layer((2, 64, 56, 56), 64, 3, "relu", padding=1),
}
KERNELS = {
    "1000x1000 by 127x127": ((1000, 1000), (127, 127), "f"),
    "500x500 by 15x15": ((500, 500), (15, 15), "d"),
    "1,000,000 by 2001": ((10**6,), (2001,), "f"),
}


def scale(kind: str) -> float:
    return 1e-35 if kind.startswith("weights") else 1


def layer_trial(layer: Layer, kind: str, threads: int) -> Trial:
    clean, weight, bias = layer.data()
    x, scaled = SPOILS[kind](clean).astype(clean.dtype), weight * np.float32(scale(kind))
    bank, ordinary = (fc.FilterBank(filters, bias, **layer.options) for filters in (scaled, weight))
    setups = (partial(torch_layer, layer, (x, scaled, bias), len(x), last) for last in (False, True))
    peers = [("torch", setup) for setup in setups] if installed("torch") else []
    return Trial({"FilterBank": Way(ready(bank, x))}, peers, floor=partial(ordinary, clean))


def signal_trial(
    shape: tuple[int, ...], kernel_shape: tuple[int, ...], dtype: str, kind: str, threads: int
) -> Trial:
    from scipy import signal

    rng = np.random.default_rng(0)
    clean, kernel = (
        rng.random(shape, dtype),
        rng.random(kernel_shape, dtype) / np.prod(kernel_shape, dtype=dtype),
    )
    x = SPOILS[kind](clean.reshape(1000, -1) if kind == "stars" and len(shape) == 1 else clean)
    arguments = x.reshape(shape).astype(dtype), (kernel * scale(kind)).astype(dtype), "same"
    ours, floor = (
        Way(ready(fc.signal.fftconvolve, *arguments)),
        partial(fc.signal.fftconvolve, clean, kernel, "same"),
    )
    return Trial(
        {"fftconvolve": ours},
        [("SciPy", ready(np.errstate(all="ignore")(signal.fftconvolve), *arguments))],
        floor=floor,
    )


def sound_trial(bits: int, threads: int) -> Trial:
    from scipy import signal

    sound = np.random.default_rng(0).integers(-(2 ** (bits - 1)), 2 ** (bits - 1), 480_000)
    return Trial(
        {"correlate": Way(ready(fc.signal.correlate, sound, sound))},
        [("SciPy", ready(signal.correlate, sound, sound))],
    )


def pair_trial(make: Callable[[], tuple[np.ndarray, np.ndarray]], threads: int) -> Trial:
    from scipy import signal

    with np.errstate(divide="ignore"):
        operands = make()
    clean = [np.random.default_rng(0).random(operand.shape) for operand in operands]
    return Trial(
        {"fftconvolve": Way(ready(fc.signal.fftconvolve, *operands))},
        [("SciPy", ready(np.errstate(all="ignore")(signal.fftconvolve), *operands))],
        floor=partial(fc.signal.fftconvolve, *clean),
    )


def log_counts(least_weight: float) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return np.log(rng.poisson(3, (512, 512))), rng.uniform(least_weight, 1, (127, 127))


def gaussians(image_sigma: float, kernel_sigma: float) -> tuple[np.ndarray, np.ndarray]:
    def bell(side: int, sigma: float) -> np.ndarray:
        return np.exp(-np.add.outer(*[np.linspace(-side / 2, side / 2, side) ** 2] * 2) / (2 * sigma**2))

    return bell(1024, image_sigma), bell(255, kernel_sigma)


PAIRS: dict[str, Callable[[], tuple[np.ndarray, np.ndarray]]] = {
    "200,000 with themselves, a decay of 1e-290": lambda: (np.exp(-np.arange(200_000) / 300),) * 2,
    "1024x1024 by 255x255, wide Gaussians": partial(gaussians, 100, 30),
    "1024x1024 by 255x255, narrow Gaussians": partial(gaussians, 20, 10),
    "512x512 by 127x127, logs of counts": partial(log_counts, 0.1),
    "512x512 by 127x127, logs of counts, weights of both signs": partial(log_counts, -1),
}


def cases(seed: int) -> Iterator[Case]:
    for kind in SPOILS:
        for name, layer in LAYERS.items():
            yield Case(f"{name}, {kind}", partial(layer_trial, layer, kind), target=1)
        for name, shapes in KERNELS.items():
            yield Case(f"{name}, {kind}", partial(signal_trial, *shapes, kind), target=1)
    for name, make in PAIRS.items():
        yield Case(name, partial(pair_trial, make), target=1)
    yield Case("480,000 16-bit samples in int64, with themselves", partial(sound_trial, 16), target=1)


SUITES = [Suite("uneven", "Stars, masks, no-data and extremes", cases, (1,))]
