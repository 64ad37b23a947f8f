"""Unchanged scikit-image and SciPy programs, under `patch_scipy` and without it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import fastconv as fc
from benchmarks.case import Call, Case, Suite, Trial, Way, error_against, installed

Program = Callable[[], Call]  # loads the data, and returns the work to time


def photograph(dtype: str = "float32") -> np.ndarray:
    """The 660x550 micrograph that comes with scikit-image."""
    from skimage import data, util

    return {"float32": util.img_as_float32, "float64": util.img_as_float64, "uint16": util.img_as_uint}[
        dtype
    ](data.cell())


def deconvolution() -> Call:
    from skimage import restoration

    blur = np.exp(-(np.arange(-7, 8, dtype="float32") ** 2) / 12)
    return partial(
        restoration.richardson_lucy, photograph() + 0.01, np.outer(blur, blur) / blur.sum() ** 2, 10
    )


def frangi() -> Call:
    from skimage import filters

    return partial(filters.frangi, photograph()[:330], sigmas=(1, 3, 5))


def gabor() -> Call:
    from skimage import filters

    return partial(filters.gabor, photograph(), frequency=0.2, theta=0.6)


def blobs() -> Call:
    from skimage import color, data, feature

    sky = color.rgb2gray(data.hubble_deep_field()[:400, :500])
    return partial(feature.blob_log, sky, max_sigma=15, num_sigma=8, threshold=0.15)


def similarity() -> Call:
    from skimage import metrics

    image = photograph()
    noisy = image + np.random.default_rng(0).normal(0, 0.05, image.shape).astype(image.dtype)
    return partial(metrics.structural_similarity, image, noisy, data_range=1, gaussian_weights=True)


def top_hat() -> Call:
    from skimage import morphology

    return partial(morphology.white_tophat, photograph("uint16"), morphology.disk(9))


def median() -> Call:
    from skimage import filters, morphology

    return partial(filters.median, photograph("uint16"), morphology.disk(3))


def eeg() -> Call:
    from scipy import signal

    recording = np.random.default_rng(0).standard_normal((32, 30_000))

    def chain() -> np.ndarray:
        band = signal.filtfilt(signal.firwin(413, (1, 40), pass_zero=False, fs=500), 1, recording)
        slower = signal.resample_poly(band, 1, 4, axis=1)
        return signal.savgol_filter(slower**2, 31, 2)

    return chain


PROGRAMS: dict[str, tuple[Program, str]] = {
    "Deconvolution": (deconvolution, "richardson_lucy, 660x550 float32 by 15x15, 10 steps"),
    "Frangi": (frangi, "frangi, 330x550 float32, sigmas 1, 3 and 5"),
    "Gabor": (gabor, "gabor, 660x550 float32, frequency 0.2"),
    "Blob detection": (blobs, "blob_log, 400x500 float64, 8 sigmas up to 15"),
    "SSIM": (similarity, "structural_similarity, 660x550 float32, Gaussian weights"),
    "Top-hat": (top_hat, "white_tophat, 660x550 uint16, a disk of radius 9"),
    "Median": (median, "median, 660x550 uint16, a disk of radius 3"),
    "EEG chain": (eeg, "filtfilt, resample_poly and savgol_filter, 32x30,000 float64"),
}


def trial(program: Program, threads: int) -> Trial:
    work = program()

    def patched() -> Any:  # switching the patch on and off is timed too
        with fc.patch_scipy():
            return work()

    return Trial({"patch_scipy": Way(lambda: patched)}, [("SciPy", lambda: work)], error_against(work()))


def cases(seed: int) -> Iterator[Case]:
    if installed("skimage"):
        for name, (program, shape) in PROGRAMS.items():
            yield Case(name, partial(trial, program), shape, target=1.2)


SUITES = [Suite("programs", "Unchanged programs, with the patch and without", cases, mean_target=5)]
