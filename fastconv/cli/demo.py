"""fastconv demo: the whole pipeline on the bundled sample, and its speed beside scipy.signal."""

import os
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import signal

import fastconv as fc
from fastconv import datasets, learn
from fastconv._io.pixels import to_unit_floats
from fastconv.cli._common import ImageModel
from fastconv.cli._scores import evaluate
from fastconv.cli.train import fit

_FASTCONV_IMAGES, _SCIPY_IMAGES = 1000, 30


def run(args: Namespace) -> None:
    if args.report:
        os.makedirs(args.report, exist_ok=True)
    train, test = datasets.load_sample("train"), datasets.load_sample("test")
    print("A sample of Fashion-MNIST (Zalando Research, MIT licence)")
    pipeline = learn.make_classifier("fast", random_state=0)
    model = ImageModel(pipeline)
    fit(model, train, "fast")
    evaluate(model, train, test, args.report)
    _compare_speed(pipeline[0].bank_, to_unit_floats(np.asarray(test.images[:_FASTCONV_IMAGES])))


def _compare_speed(bank: fc.FilterBank, images: np.ndarray) -> None:
    count, _, height, width = bank.weight.shape
    print(f"\nThe same features ({count} {height}x{width} filters, rectified and pooled), on one thread:")
    ours, features = _time_per_image(partial(bank, workers=1), images)
    print(f"  {'fastconv':<26}{1e3 * ours:7.3f} ms an image")
    fastest, difference = np.inf, 0.0
    for name, correlate in (("correlate2d", _by_correlate2d), ("fftconvolve", _by_fftconvolve)):
        theirs, expected = _time_per_image(partial(_scipy_features, bank, correlate), images[:_SCIPY_IMAGES])
        print(f"  {'scipy.signal.' + name:<26}{1e3 * theirs:7.3f} ms an image")
        fastest = min(fastest, theirs)
        difference = max(difference, np.abs(features[:_SCIPY_IMAGES] - expected).max())
    print(
        f"Speed-up over scipy.signal at its best: {fastest / ours:.0f}x (largest difference {difference:.0e})"
    )


def _time_per_image(
    extract: Callable[[np.ndarray], np.ndarray], images: np.ndarray
) -> tuple[float, np.ndarray]:
    best = np.inf
    for _ in range(3):
        started = time.perf_counter()
        features = extract(images)
        best = min(best, time.perf_counter() - started)
    return best / len(images), features


def _by_correlate2d(image: np.ndarray, kernels: np.ndarray) -> np.ndarray:
    return np.stack([signal.correlate2d(image, kernel, "valid") for kernel in kernels])


def _by_fftconvolve(image: np.ndarray, kernels: np.ndarray) -> np.ndarray:
    return signal.fftconvolve(image[None], kernels[:, ::-1, ::-1], "valid", axes=(1, 2))


def _scipy_features(
    bank: fc.FilterBank, correlate: Callable[..., np.ndarray], images: np.ndarray
) -> np.ndarray:
    """What `bank` computes for grey NHWC images."""
    kernels, options = bank.weight[:, 0], bank.options
    kernels = kernels - kernels.mean(axis=(1, 2), keepdims=True)  # the same as taking each patch's mean off
    box = np.full_like(kernels[:1], 1 / kernels[0].size)
    features = []
    for image in images[..., 0]:
        variance = correlate(image * image, box) - correlate(image, box) ** 2
        z = correlate(image, kernels) / np.sqrt(variance + options["normalize"])
        z += np.asarray(bank.bias)[:, None, None]
        maps = np.maximum(np.concatenate([z, -z]) - options["threshold"], 0)
        bands = np.array_split(maps, 3, axis=1)
        features.append(
            [[cell.mean(axis=(1, 2)) for cell in np.array_split(band, 3, axis=2)] for band in bands]
        )
    return np.array(features)
