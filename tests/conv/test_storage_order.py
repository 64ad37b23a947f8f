"""The way that an array is stored changes no bit of a convolution."""

import numpy as np
import pytest

import fastconv as fc


@pytest.mark.parametrize("store", [np.asfortranarray, lambda weight: weight.astype(">f8")[::-1].copy()[::-1]])
def test_the_filters_of_a_normalised_layer(store):
    rng = np.random.default_rng(0)
    x, weight = rng.random((2, 12, 9, 9)), rng.standard_normal((16, 12, 3, 3))
    np.testing.assert_array_equal(fc.conv2d(x, store(weight), normalize=1), fc.conv2d(x, weight, normalize=1))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("shape", "weight_shape", "options"),
    [
        ((17, 48, 11, 3), (48, 1, 2, 2), {"stride": 2, "groups": 16}),
        ((40, 8, 1, 7), (8, 48, 7, 4), {"stride": (2, 1), "dilation": (3, 1), "padding": (9, 1)}),
        ((3, 8, 8, 7), (8, 1, 3, 3), {"stride": (3, 1), "padding": 2, "groups": 8}),
        ((1, 64, 20, 20), (64, 3, 2, 2), {"stride": 2, "activation": "relu"}),
        ((5, 300, 1, 1), (300, 16, 5, 5), {}),
    ],
)
def test_the_result_of_a_transposed_layer(layout, shape, weight_shape, options):
    rng = np.random.default_rng(1)
    x = rng.random(shape, np.float32)
    x = np.moveaxis(x, 1, -1) if layout == "NHWC" else x
    bank = fc.TransposedBank(rng.standard_normal(weight_shape, np.float32), layout=layout, **options)
    expected = bank(x)
    misaligned = np.zeros(expected.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(expected.shape)
    for out in np.zeros_like(expected, order="F"), np.zeros_like(expected)[..., ::-1], misaligned:
        np.testing.assert_array_equal(bank(x, out), expected)
