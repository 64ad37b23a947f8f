"""Arrays of more than 2**31 elements. Pages that are only read take no memory, so these are cheap."""

import numpy as np
import pytest

import fastconv as fc

SIDE = 47_000  # squared, 2.2e9


def zeros(dtype):
    try:
        return np.zeros((1, 1, SIDE, SIDE), dtype)
    except MemoryError:
        pytest.skip("this system does not lend that much address space")


@pytest.fixture(scope="module")
def image():
    """Zeros, but for a corner that lies wholly past 2**31 elements."""
    image = zeros(np.uint8)
    image[..., -1000:, -1000:] = np.random.default_rng(0).integers(1, 256, (1000, 1000))
    return image


def assert_only_the_corner(result, corner):
    where = (..., *(slice(-length, None) for length in corner.shape[2:]))
    np.testing.assert_allclose(result[where], corner, rtol=1e-6)
    assert np.count_nonzero(result) == corner.size


def test_convolving_an_image(image):
    def convolve(x):
        return fc.conv2d(x, np.ones((2, 1, 3, 3), np.float32), stride=100)

    assert_only_the_corner(convolve(image), convolve(image[..., -1000:, -1000:].copy()))


def test_convolving_one_long_signal(image):
    signal = image.reshape(1, 1, -1)
    result = fc.conv1d(signal[..., SIDE - 5 :], np.ones((1, 1, 5), np.float32), stride=SIDE)
    np.testing.assert_array_equal(result[..., -1000:], image[..., -1000:, -5:].sum(-1))


def test_pooling_an_image(image):
    corner = image[..., -1000:, -1000:].reshape(1, 1, 10, 100, 10, 100)
    assert_only_the_corner(fc.max_pool2d(image, 100), corner.max((3, 5)))
    assert fc.block_reduce(image.ravel(), image.size // 2).tolist() == [0, corner.sum()]


def test_the_index_of_a_maximum():
    image = zeros(np.float64)
    image[0, 0, -999, -1000] = 7
    values, indices = fc.max_pool2d(image, 2, 1000, return_indices=True)
    assert values[0, 0, -1, -1] == 7
    assert indices[0, 0, -1, -1] == (SIDE - 999) * SIDE + SIDE - 1000 > 2**31


@pytest.mark.parametrize("algorithm", ["direct", "fft", "winograd"])
def test_offsets_into_the_input_and_the_result(image, algorithm):
    x, weight = image[..., 499::500, -40:], np.ones((1, 1, 3, 3), np.float32)
    out = zeros(np.float32)[..., 499::500, -40:]
    fc.conv2d(x, weight, padding=1, algorithm=algorithm, out=out)
    np.testing.assert_allclose(out, fc.conv2d(x.copy(), weight, padding=1, algorithm="direct"), atol=0.01)
    assert out[0, 0, -1].all()


def test_offsets_in_the_drop_ins(image):
    from fastconv import ndimage, signal

    x, kernel = image[0, 0, 499::500, -300:], np.ones((3, 3))
    for convolve in (signal.convolve2d, signal.fftconvolve, ndimage.convolve):
        np.testing.assert_array_equal(convolve(x, kernel), convolve(x.copy(), kernel))
