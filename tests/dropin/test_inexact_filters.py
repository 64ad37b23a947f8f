"""`exact=False` keeps the accuracy contract: each output's error follows its own window."""

import numpy as np
import pytest

from fastconv import ndimage
from fastconv.ndimage import _inexact

scipy_ndimage = pytest.importorskip("scipy.ndimage")

MODES = [("reflect", 0), ("mirror", 0), ("nearest", 0), ("wrap", 0), ("constant", 0), ("constant", 2.5)]
BOUNDS = {"f": (4e-6, 1e-4), "d": (1e-14, 1e-10)}  # of the largest value anywhere, and in the window


def uneven(shape, dtype):
    """Noise, with a corner of zeros and a slope through many magnitudes."""
    x = np.random.default_rng(0).random(shape) * np.logspace(0, -9, shape[-1])
    x[tuple(slice(n // 2) for n in shape)] = 0
    return x.astype(dtype)


def assert_within_contract(result, truth, x, gain, size, **placing):
    overall, local = BOUNDS[result.dtype.char.lower()]
    peaks = scipy_ndimage.maximum_filter(np.abs(x).astype(float), size, **placing)
    assert (np.abs(result - truth) <= gain * np.minimum(local * peaks, overall * peaks.max())).all()


@pytest.mark.parametrize(("mode", "cval"), MODES)
@pytest.mark.parametrize(
    ("shape", "kernel", "dtype"),
    [
        ((130, 150), (3, 4), "f"),
        ((130, 150), (25, 22), "f"),
        ((100, 90), (24, 31), "d"),
        ((20, 170), (31, 20), "F"),
        ((26, 30, 33), (7, 6, 9), "f"),
        ((9000,), (600,), "f"),
    ],
)
def test_correlations(shape, kernel, dtype, mode, cval):
    x, weights = uneven(shape, dtype), np.random.default_rng(1).random(kernel)
    placing = {"mode": mode, "cval": cval, "origin": [-(k // 3) for k in kernel]}
    result = ndimage.correlate(x, weights, exact=False, **placing)
    truth = ndimage.correlate(x.astype(np.result_type(x, float)), weights, **placing)
    assert result.dtype == x.dtype
    assert_within_contract(result, truth, x, weights.sum(), kernel, **placing)
    assert result.real.min() >= 0
    assert not np.array_equal(result, truth.astype(dtype))


@pytest.mark.parametrize("shape", [(1, 2, 3), (4, 9, 5), (12, 3, 20)])
def test_the_fill_value_can_be_added_afterwards(shape):
    weights, out = np.random.default_rng(0).standard_normal((5, 4, 7)), np.zeros(shape)
    windows = tuple(_inexact.Window(k, before=b, after=k - 1 - b) for k, b in [(5, 1), (4, 3), (7, 3)])
    truth = scipy_ndimage.correlate(out, weights, mode="constant", cval=3, origin=(-1, 1, 0))
    _inexact._add_fill(windows, weights, out, np.array([3.0]))
    np.testing.assert_allclose(out, truth, atol=1e-13)


@pytest.mark.parametrize(("mode", "cval"), MODES)
@pytest.mark.parametrize("sigma", [0.8, 2, 5, 40])
def test_gaussians_and_means(isa, sigma, mode, cval):
    x, size, placing = uneven((190, 415), "f"), 2 * int(4 * sigma + 0.5) + 1, {"mode": mode, "cval": cval}
    for name, argument in ("gaussian_filter", sigma), ("uniform_filter", size):
        result = getattr(ndimage, name)(x, argument, exact=False, **placing)
        truth = getattr(ndimage, name)(x.astype(float), argument, **placing)
        assert_within_contract(result, truth, x, 1, size, **placing)
        assert result.min() >= 0


def test_marks_for_missing_data_stay_in_their_windows(isa):
    x = np.ones((150, 170), np.float32)
    x[:40, :60], x[100, 100] = -3.4e38, np.nan
    for name, argument in (
        ("gaussian_filter", 3),
        ("uniform_filter", 9),
        ("convolve", np.full((21, 21), 1 / 500)),
    ):
        result, truth = (getattr(ndimage, name)(x, argument, exact=exact) for exact in (False, True))
        np.testing.assert_allclose(result, truth, rtol=1e-5)
    np.testing.assert_array_equal(ndimage.laplace(x, exact=False), ndimage.laplace(x))


def test_what_float32_cannot_do_stays_exact():
    image = np.random.default_rng(0).integers(0, 256, (90, 110), np.uint8)
    weights = np.ones((15, 15))
    for name, x, argument, options in [
        ("gaussian_filter", image, 2, {}),
        ("gaussian_filter1d", image * 1e37, 2, {"output": np.float32, "order": 3}),
        ("convolve", image, weights / 225, {}),
        ("convolve", image * np.float32(1e30), weights * 1e-50, {}),
        ("convolve", image.astype("f"), weights * np.inf, {"mode": "constant"}),
        ("convolve1d", image.astype("f"), weights[0], {"mode": "constant", "cval": np.nan}),
    ]:
        np.testing.assert_array_equal(
            *[getattr(ndimage, name)(x, argument, exact=e, **options) for e in (False, True)]
        )
