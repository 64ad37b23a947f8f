"""Inputs that break other libraries' convolutions, each with its right answer."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastconv import ndimage, signal
from fastconv._conv.rows import Problem, plan_direct, plan_spectral
from fastconv._core import machine
from fastconv._core.window import Window

METHODS = ["auto", "direct", "fft"]
FASTEST = [signal.convolve, signal.correlate, signal.fftconvolve, signal.oaconvolve]


@pytest.mark.parametrize("function", [*FASTEST, signal.convolve2d])
@pytest.mark.parametrize("taps", [3, 13, 40])
@pytest.mark.parametrize("dtype", ["f", "d", "F"])
def test_a_nan_reaches_only_its_windows(function, taps, dtype):
    image, kernel = np.ones((101, 101), dtype), np.ones((taps, taps), dtype)
    image[50, 50] = np.nan
    assert np.isnan(function(image, kernel)).sum() == taps**2
    assert np.isnan(function(kernel, image)).sum() == taps**2


@pytest.mark.parametrize("function", [signal.convolve, signal.fftconvolve, signal.oaconvolve])
def test_a_large_value_leaves_small_ones_alone(function):
    assert_array_equal(function([1e18, 0, 0, 1, 1], [1, 1]), [1e18, 1e18, 0, 1, 2, 1])


@pytest.mark.parametrize("value", [1e18, -3.4e38])
@pytest.mark.parametrize("region", [np.s_[200, 200], np.s_[100:330, :250], np.s_[::37, ::41]])
@pytest.mark.parametrize("dtype", ["f", "d"])
def test_outliers_in_a_big_image_reach_only_their_windows(value, region, dtype):
    rng = np.random.default_rng(0)
    image, kernel = rng.random((500, 500), dtype), rng.random((25, 25), dtype) / 625
    assert signal.choose_conv_method(image, kernel, "same") == "fft"
    image[region] = value
    expected = signal.convolve2d(image.astype(float), kernel.astype(float), "same")
    assert_allclose(signal.convolve(image, kernel, "same"), expected, rtol=2e-5 if dtype == "f" else 1e-10)


@pytest.mark.parametrize("scale", [1e-36, 1e33])
def test_weights_of_any_size_keep_their_accuracy(scale):
    image, kernel = np.ones((200, 200), "f"), np.full((30, 30), scale, "f")
    assert_allclose(signal.convolve(image, kernel, "valid"), 900 * scale, rtol=4e-6)


@pytest.mark.parametrize(
    "function",
    [
        partial(signal.convolve2d, mode="same"),
        partial(signal.convolve, mode="same", method="direct"),
        partial(ndimage.convolve, mode="constant"),
    ],
)
def test_direct_sums_keep_zeros_and_counts_exact(function):
    mask = np.random.default_rng(0).random((200, 200)) < 0.002
    totals = np.pad(mask, (16, 15)).cumsum(0).cumsum(1)
    counts = totals[31:, 31:] - totals[:-31, 31:] - totals[31:, :-31] + totals[:-31, :-31]
    assert_array_equal(function(mask.astype(np.float32), np.ones((31, 31), np.float32)), counts)


@pytest.mark.parametrize("method", METHODS)
def test_integers_never_pass_through_inexact_floats(method):
    a = [314159265, 1]
    assert signal.convolve(a, a, method=method).tolist() == [98696043785340225, 628318530, 1]
    for dtype, bits in [("b", 7), ("H", 16), ("i", 15), ("i8", 16), ("i8", 24), ("u8", 64)]:
        a = np.random.default_rng(0).integers(0, 2**bits, 3000, dtype)
        assert_array_equal(signal.convolve(a, a, method=method), np.convolve(a, a), strict=True)


@pytest.mark.parametrize("method", METHODS)
def test_booleans_mean_the_same_in_every_method(method):
    a, b = np.array([1, 0, 0, 0, 0, 1, 0], bool), np.array([1, 0, 1], bool)
    assert_array_equal(
        signal.convolve(a, b, method=method), np.array([1, 0, 1, 0, 0, 1, 0, 1, 0], bool), strict=True
    )
    a, b = np.arange(9000) % 3000 < 256, np.ones(1024, bool)
    assert_array_equal(signal.convolve(a, b, method=method), np.convolve(a, b), strict=True)


def test_nan_data_with_an_integer_kernel():
    assert_array_equal(signal.convolve([1, np.nan, 2, 3], [1, 2]), [1, np.nan, np.nan, 7, 6])


def test_even_kernels_are_centred_as_each_original_does():
    x, kernel = [[1, 2, 3, 4]], [[1, 10]]
    assert signal.correlate2d(x, kernel, "same").tolist() == [[21, 32, 43, 4]]
    assert signal.correlate(x, kernel, "same").tolist() == [[10, 21, 32, 43]]
    assert signal.convolve2d(x, kernel, "same").tolist() == [[1, 12, 23, 34]]
    assert ndimage.convolve(x, kernel, mode="constant").tolist() == [[12, 23, 34, 40]]


def test_swapped_operands():
    assert signal.correlate2d([[1, 10]], [[1, 2, 3, 4]], "valid").tolist() == [[43, 32, 21]]
    assert signal.correlate2d([[1j]], [[1, 2]], "valid").tolist() == [[2j, 1j]]


def test_tiny_weights_count():
    assert_allclose(ndimage.correlate([1e20, 1e20], [1e-20]), [1, 1], rtol=1e-15)
    assert_allclose(ndimage.correlate1d([0, 1e20, 0], [1e-20, 2e-20, 3e-20]), [3, 2, 1], rtol=1e-15)


def test_an_ignored_mask_is_named():
    with pytest.warns(UserWarning, match="mask"):
        assert signal.convolve(np.ma.array([1, 9], mask=[0, 1]), [1]).tolist() == [1, 9]


def test_an_absurd_result_is_refused():
    with pytest.raises(ValueError, match="too large"):
        signal.convolve(np.broadcast_to(1.0, (2**40, 1)), np.broadcast_to(1.0, (1, 2**40)))


@pytest.mark.parametrize("planner", [plan_direct, plan_spectral])
@pytest.mark.parametrize("size", [64, 4096, 40960])
def test_scratch_follows_the_kernel_and_not_the_image(planner, size):
    problem = Problem(
        machine.active, np.dtype(float), (Window(63, before=62),) * 2, (size,) * 2, (size + 62,) * 2
    )
    assert planner(problem).scratch_bytes < 5 * 2**20


@pytest.mark.parametrize("function", [signal.convolve, signal.convolve2d, ndimage.convolve])
def test_no_copy_of_the_image_is_made(function):
    image, kernel = np.ones((1000, 1000), ">u2").T, np.ones((15, 15))
    function(image, kernel)
    tracemalloc.start()
    result = function(image, kernel)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < result.nbytes + 2**17
